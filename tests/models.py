"""Real architectures, each with calls that differ in value.

`MODELS[name](pretrained)` returns a module in eval mode and a list of `(args, kwargs)`. Without
`pretrained` it is built from a small config, with no download. Masks come unpadded, then padded.
"""

import torch
from torch import nn

MODELS = {}
#: The names that have pretrained weights.
PRETRAINED = []


def _model(pretrained=False):
    def register(build):
        def make(pretrained=False):
            torch.manual_seed(0)
            model, calls = build(pretrained)
            return model.eval(), calls

        MODELS[build.__name__] = make
        if pretrained:
            PRETRAINED.append(build.__name__)
        return make

    return register


def hugging_face(cls, name, **config):
    """Load `name`, or with None build `cls` from `config`."""
    import transformers

    cls = getattr(transformers, cls)
    return cls.from_pretrained(name) if name else cls(cls.config_class(**config))


def text_calls(batch=2, length=7, **extra):
    masks = [torch.ones(batch, length, dtype=torch.long) for _ in range(3)]
    masks[2][0, length - 3 :] = 0
    return [
        ((), {"input_ids": torch.randint(3, 90, mask.shape), "attention_mask": mask, **extra})
        for mask in masks
    ]


def image_calls(size, batch=1):
    return [((torch.randn(batch, 3, size, size),), {}) for _ in range(2)]


SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}


@_model()
def mobilenet_v2(pretrained):
    import torchvision

    model = torchvision.models.mobilenet_v2(num_classes=10)
    return with_statistics(model, 64), image_calls(64)


def with_statistics(model, size):
    """Give batch norms real statistics, without which a deep model's outputs all vanish."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, 3, size, size))
    return model


@_model(pretrained=True)
def minilm(pretrained):
    name = pretrained and "sentence-transformers/all-MiniLM-L6-v2"
    return hugging_face("BertModel", name, vocab_size=99, **SMALL), text_calls()


@_model(pretrained=True)
def distilbert(pretrained):
    name = pretrained and "distilbert/distilbert-base-uncased"
    config = {"vocab_size": 99, "dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48}
    return hugging_face("DistilBertModel", name, **config), text_calls()


@_model(pretrained=True)
def distilgpt2(pretrained):
    name = pretrained and "distilbert/distilgpt2"
    config = {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config |= {"bos_token_id": 1, "eos_token_id": 1}
    return hugging_face("GPT2LMHeadModel", name, **config), text_calls()


@_model(pretrained=True)
def t5(pretrained):
    name = pretrained and "google-t5/t5-small"
    config = {
        "vocab_size": 99,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 2,
    }
    model = hugging_face("T5ForConditionalGeneration", name, **config)
    return model, text_calls(decoder_input_ids=torch.randint(3, 90, (2, 3)))


@_model(pretrained=True)
def whisper(pretrained):
    config = {"vocab_size": 99, "d_model": 32, "max_source_positions": 20, "num_mel_bins": 8}
    config |= dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1
    )
    for side in ("encoder", "decoder"):
        config |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
    name = pretrained and "openai/whisper-tiny"
    model = hugging_face("WhisperForConditionalGeneration", name, **config)
    shape = (1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return model, [
        ((torch.randn(shape),), {"decoder_input_ids": torch.randint(3, 90, (1, 4))})
        for _ in range(2)
    ]


@_model(pretrained=True)
def vit(pretrained):
    name = pretrained and "google/vit-base-patch16-224"
    model = hugging_face("ViTForImageClassification", name, image_size=32, patch_size=8, **SMALL)
    return model, image_calls(model.config.image_size)


@_model(pretrained=True)
def detr(pretrained):
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    config = {"backbone_config": backbone, "d_model": 32, "num_queries": 5}
    # Early releases of transformers 5 default to a pretrained backbone from timm.
    config |= {"use_timm_backbone": False, "use_pretrained_backbone": False}
    for side in ("encoder", "decoder"):
        config |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
    model = hugging_face(
        "DetrForObjectDetection", pretrained and "facebook/detr-resnet-50", **config
    )
    masks = [torch.ones(2, 64, 64, dtype=torch.long) for _ in range(3)]
    masks[2][0, :, 30:] = 0
    return model, [((torch.randn(2, 3, 64, 64),), {"pixel_mask": mask}) for mask in masks]


@_model()
def mixture_of_experts(pretrained):
    config = {"vocab_size": 99, "num_key_value_heads": 1, "num_local_experts": 4, **SMALL}
    return hugging_face("MixtralForCausalLM", None, **config), text_calls()


@_model()
def faster_rcnn(pretrained):
    from torchvision.models.detection import FasterRCNN, rpn
    from torchvision.ops import MultiScaleRoIAlign

    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 8, 2, 2))
    backbone.out_channels = 8
    model = FasterRCNN(
        backbone,
        num_classes=3,
        min_size=64,
        max_size=96,
        rpn_anchor_generator=rpn.AnchorGenerator(((16, 32),), ((0.5, 1.0),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        rpn_post_nms_top_n_test=20,
    )
    # Random weights give scores so close together that rounding decides the order of the boxes.
    model.roi_heads.box_predictor.cls_score.weight.detach().mul_(30)
    return model, [(([torch.rand(3, 48, 64), torch.rand(3, 64, 56)],), {}) for _ in range(2)]


class _Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 6, num_layers=2, bidirectional=True)

    def forward(self, packed):
        output, state = self.rnn(packed)
        return output, nn.utils.rnn.pad_packed_sequence(output), state


@_model()
def packed_rnn(pretrained):
    def pack(*lengths):
        return nn.utils.rnn.pack_sequence(
            [torch.randn(n, 4) for n in lengths], enforce_sorted=False
        )

    return _Tagger(), [((pack(*lengths),), {}) for lengths in ((5, 2, 3), (1, 5, 4), (4, 1, 5))]


@_model()
def transformer(pretrained):
    model = nn.Transformer(16, 2, 2, 1, 24, batch_first=True)
    masks = [torch.zeros(2, 5, dtype=torch.bool) for _ in range(3)]
    masks[2][0, 3:] = True
    causal = nn.Transformer.generate_square_subsequent_mask(4)
    return model, [
        (
            (torch.randn(2, 5, 16), torch.randn(2, 4, 16)),
            {"tgt_mask": causal, "src_key_padding_mask": m},
        )
        for m in masks
    ]
