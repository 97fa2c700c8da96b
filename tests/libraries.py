"""Jobs for real libraries, each called as its own documentation calls it.

A job is built in a small configuration with random weights, or with pretrained weights.
"""

import copy
import re
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn


class Job(NamedTuple):
    model: Any
    #: Makes the request of this number, of the model or of what stands in for it.
    request: Callable[[Any, int], Any]
    #: Gives what stands in for the model, from the model and a function that wraps a module.
    wrapped: Callable[[Any, Callable], Any] = lambda model, wrap: wrap(model)


JOBS = {}
NEW_TOKENS = 8
SENTENCES = [
    "The kettle is on.",
    "Rain is expected over the hills by the evening, and the river may rise.",
    "Tea?",
    "A compiler turns a program into instructions that a machine can run.",
    "Once upon a time, in a village by the sea, there lived an old woman who mended nets.",
    "Which train goes to the coast?",
    "The museum is closed on Mondays.",
    "She said that the bread would be ready by noon, but the oven had gone cold.",
    "Turn left at the bridge.",
]


def job(build):
    JOBS[build.__name__] = build
    return build


def sentences(number, count=None):
    count = count or (1, 3, 2, 5, 1, 4)[number % 6]
    return [SENTENCES[(number + 2 * i) % len(SENTENCES)] for i in range(count)]


def tokenizer(name, **settings):
    import tokenizers
    import transformers

    if name:
        found = transformers.AutoTokenizer.from_pretrained(name, **settings)
        found.pad_token = found.pad_token or found.eos_token
        return found
    words = dict.fromkeys(["<pad>", "<end>", "<unk>", *re.findall(r"\w+", " ".join(SENTENCES))])
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", model_max_length=64, **settings
    )


def transformer(cls, name, **config):
    import transformers

    cls = getattr(transformers, cls)
    if name:
        return cls.from_pretrained(name, dtype=torch.float32)
    return cls(cls.config_class(**{"vocab_size": 99, "pad_token_id": 0, **config})).eval()


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 1}
DECODER = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2}
STYLES = [{}, {}, {"do_sample": True, "top_p": 0.9}, {}, {"num_beams": 3}, {"num_beams": 2}]


def generating(name, tokens, styles=STYLES):
    words = tokenizer(name, padding_side="left")

    def request(model, number):
        prompt = words(sentences(number), padding=True, return_tensors="pt")
        length = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        style = styles[number % len(styles)]
        return model.generate(**prompt, **length, **style, pad_token_id=words.pad_token_id)

    return request


@job
def gpt2(pretrained):
    name = pretrained and "openai-community/gpt2"
    return Job(transformer("GPT2LMHeadModel", name, **SMALL), generating(name, NEW_TOKENS))


@job
def smollm2(pretrained):
    name = pretrained and "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Job(transformer("LlamaForCausalLM", name, **DECODER), generating(name, NEW_TOKENS))


@job
def continued_generation(pretrained):
    name = pretrained and "HuggingFaceTB/SmolLM2-135M-Instruct"
    words = tokenizer(name)

    def request(model, number):
        settings = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_scores": True}
        first, second = (words(s, return_tensors="pt").input_ids for s in sentences(number, 2))
        turn = model.generate(first, attention_mask=torch.ones_like(first), **settings)
        both = torch.cat([turn.sequences, second], 1)
        cache = turn.past_key_values
        mask = torch.ones_like(both)
        return model.generate(both, attention_mask=mask, past_key_values=cache, **settings)

    return Job(transformer("LlamaForCausalLM", name, **DECODER), request)


@job
def t5(pretrained):
    name = pretrained and "google-t5/t5-small"
    config = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    model = transformer("T5ForConditionalGeneration", name, **config, decoder_start_token_id=0)
    return Job(model, generating(name, NEW_TOKENS))


@job
def whisper(pretrained):
    config = {"d_model": 32, "max_source_positions": 20, "num_mel_bins": 8, "init_std": 0.3}
    config |= dict.fromkeys(("bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    for side in ("encoder", "decoder"):
        config |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
    name = pretrained and "openai/whisper-tiny"
    model = transformer("WhisperForConditionalGeneration", name, **config, begin_suppress_tokens=[])
    shape = model.config.num_mel_bins, 2 * model.config.max_source_positions

    def request(model, number):
        features = torch.randn(1 + number % 2, *shape)
        return model.generate(
            features, max_new_tokens=NEW_TOKENS + number, min_new_tokens=NEW_TOKENS
        )

    return Job(model, request)


@job
def generation_pipeline(pretrained):
    from transformers import pipeline

    name = pretrained and "distilbert/distilgpt2"
    words = tokenizer(name)

    def request(model, number):
        write = pipeline("text-generation", model=model, tokenizer=words)
        return write(sentences(number, 1), max_new_tokens=NEW_TOKENS, do_sample=False)

    return Job(transformer("GPT2LMHeadModel", name, **SMALL), request)


@job
def classification_pipeline(pretrained):
    from transformers import pipeline

    name = pretrained and "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    words = tokenizer(name)

    def request(model, number):
        classify = pipeline("text-classification", model=model, tokenizer=words)
        found = classify(sentences(number), batch_size=2)
        return [(each["label"], torch.tensor(each["score"])) for each in found]

    model = transformer("DistilBertForSequenceClassification", name, **SMALL, hidden_dim=48)
    return Job(model, request)


def _sentence_model(kind, cls, name, **config):
    import sentence_transformers

    if name:
        return getattr(sentence_transformers, kind)(name, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        transformer(cls, None, **SMALL, intermediate_size=48, **config).save_pretrained(folder)
        tokenizer(None).save_pretrained(folder)
        return copy.deepcopy(getattr(sentence_transformers, kind)(folder, device="cpu"))


def _with_inner_wrapped(model, wrap):
    model = copy.deepcopy(model)
    model[0].model = wrap(model[0].model)
    return model


@job
def sentence_transformer(pretrained):
    name = pretrained and "sentence-transformers/all-MiniLM-L6-v2"
    model = _sentence_model("SentenceTransformer", "BertModel", name)
    return Job(model, lambda model, number: model.encode(sentences(number)))


@job
def cross_encoder(pretrained):
    name = pretrained and "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = _sentence_model("CrossEncoder", "BertForSequenceClassification", name, num_labels=1)

    def request(model, number):
        return model.predict([(SENTENCES[5], text) for text in sentences(number)])

    return Job(model, request)


@job
def sentence_transformer_inside(pretrained):
    return sentence_transformer(pretrained)._replace(wrapped=_with_inner_wrapped)


@job
def cross_encoder_inside(pretrained):
    return cross_encoder(pretrained)._replace(wrapped=_with_inner_wrapped)


def _detect(model, number):
    return model([torch.rand(3, 90 + 7 * number % 50, 100 + 13 * number % 60)])


def _detector(builder, **settings):
    from torchvision.models import detection

    model = getattr(detection, builder)(weights_backbone=None, num_classes=4, **settings)
    # Untrained batch norms let the signal die out, and every box would get the same score.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.backbone(torch.randn(2, 3, 128, 128))
    return Job(model.eval(), _detect)


_SIDES = {"min_size": 128, "max_size": 192}


@job
def faster_rcnn(pretrained):
    sides = {} if pretrained else _SIDES
    return _detector("fasterrcnn_mobilenet_v3_large_320_fpn", box_score_thresh=0.27, **sides)


@job
def ssdlite(pretrained):
    return _detector("ssdlite320_mobilenet_v3_large", score_thresh=0.3)


@job
def retinanet(pretrained):
    return _detector("retinanet_resnet50_fpn", score_thresh=0.011, **_SIDES)


@job
def mask_rcnn(pretrained):
    few = {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 5}
    return _detector("maskrcnn_resnet50_fpn", **few, **_SIDES)


class Experts(nn.Module):
    def __init__(self, width, count=8):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(count)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        result = x.clone()
        for number, expert in enumerate(self.experts):
            mask = chosen == number
            if mask.any():
                rows, ranks = torch.where(mask)
                result[rows] += weights[rows, ranks, None] * expert(x[rows])
        return result


@job
def looping_experts(pretrained):
    width = 256 if pretrained else 16
    model = nn.Sequential(*(Experts(width) for _ in range(3))).eval()
    return Job(model, lambda model, number: model(torch.randn(1 + number % 7, width)))


@job
def mixtral(pretrained):
    config = DECODER | {"num_local_experts": 8, "experts_implementation": "eager"}
    return Job(transformer("MixtralForCausalLM", None, **config), generating(None, 4, [{}]))


@job
def mixtral_grouped(pretrained):
    config = DECODER | {"num_local_experts": 8}
    return Job(transformer("MixtralForCausalLM", None, **config), generating(None, 4, [{}]))


@job
def diffusion(pretrained):
    import diffusers

    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        norm_num_groups=4,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    )
    pipe = diffusers.StableDiffusionPipeline(
        vae=vae.eval(),
        text_encoder=transformer("CLIPTextModel", None, **SMALL, intermediate_size=48),
        tokenizer=tokenizer(None),
        unet=unet.eval(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)

    def request(pipe, number):
        size = {"height": 16 + 8 * (number % 3), "width": 16 + 8 * (number % 2)}
        return pipe(sentences(number), num_inference_steps=3, output_type="pt", **size).images

    def wrapped(pipe, wrap):
        pipe = copy.deepcopy(pipe)
        pipe.unet, pipe.vae = wrap(pipe.unet), wrap(pipe.vae)
        return pipe

    return Job(pipe, request, wrapped)


def with_adapters(name, count):
    import peft

    def config():
        return peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)

    model = peft.get_peft_model(transformer("LlamaForCausalLM", name, **DECODER), config(), "a0")
    for number in range(1, count):
        model.add_adapter(f"a{number}", config())
    return model.eval()


@job
def lora(pretrained):
    name = pretrained and "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Job(with_adapters(name, 1), generating(name, NEW_TOKENS))


@job
def torchao_int8(pretrained):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    made = smollm2(pretrained)
    quantize_(made.model, Int8WeightOnlyConfig())
    return made


def _streaming(model, width, state_passed):
    def request(model, number):
        state = None
        if not state_passed:
            model.state = None
        for frame in torch.randn(20, 1, 1 + number % 2, width):
            result, state = model(frame, state) if state_passed else (model(frame), model.state)
        return result, state

    return Job(model.eval(), request)


class Remembering(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.state = layer, None

    def forward(self, frame):
        result, self.state = self.layer(frame, self.state)
        return result


@job
def lstm(pretrained):
    return _streaming(nn.LSTM(40, 128, 2), 40, state_passed=True)


@job
def gru(pretrained):
    return _streaming(nn.GRU(40, 128, 2), 40, state_passed=True)


@job
def lstm_keeping_state(pretrained):
    return _streaming(Remembering(nn.LSTM(40, 128, 2)), 40, state_passed=False)


@job
def gru_keeping_state(pretrained):
    return _streaming(Remembering(nn.GRU(40, 128, 2)), 40, state_passed=False)


class Patches(nn.Module):
    def __init__(self):
        from einops.layers.torch import Rearrange

        super().__init__()
        self.cut = Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2)
        self.project = nn.Linear(12, 24)

    def forward(self, image):
        from einops import einsum, rearrange, reduce

        q, k, v = rearrange(self.project(self.cut(image)), "b n (t h d) -> t b h n d", t=3, h=2)
        weights = einsum(q, k, "b h i d, b h j d -> b h i j").softmax(-1)
        return reduce(weights @ v, "b h n d -> b (h d)", "mean")


def _images(step):
    def request(model, number):
        return model(torch.rand(1 + number % 3, 3, step * (2 + number), step * (2 + number % 2)))

    return request


@job
def einops_attention(pretrained):
    return Job(Patches().eval(), _images(2))


@job
def kornia_filters(pretrained):
    import kornia

    model = nn.Sequential(
        kornia.color.RgbToGrayscale(),
        kornia.filters.GaussianBlur2d((3, 3), (1.5, 1.5)),
        kornia.filters.Sobel(),
        kornia.geometry.Rotate(torch.tensor([30.0])),
        kornia.geometry.Resize((8, 8)),
    )
    return Job(model.eval(), _images(5))


@job
def segmentation(pretrained):
    import segmentation_models_pytorch as smp

    model = smp.Unet("resnet18", encoder_depth=3, encoder_weights=None, decoder_channels=(8, 8, 8))
    return Job(model.eval(), lambda model, number: _images(8)(model.predict, number))
