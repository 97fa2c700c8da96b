"""More architectures, from small configs, to find kinds of fault that the first set does not."""

import pytest
import timm
import torch
import torchvision

import structio
from tests.helpers import assert_archive_matches_eager, assert_matches_eager, seeded_slice
from tests.models import SMALL, hugging_face, image_calls, text_calls

TEXT = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **SMALL}
GROUPED = {**TEXT, "num_key_value_heads": 1, "head_dim": 16}
SEQUENCES = {"vocab_size": 99, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
VISION = {**SMALL, "image_size": 32, "patch_size": 8}


def text(cls, **config):
    return lambda: (hugging_face(cls, None, **config), text_calls(length=16))


def seen(cls, size, **config):
    return lambda: (hugging_face(cls, None, **config), image_calls(size))


def from_timm(name, size=64, **config):
    return lambda: (timm.create_model(name, **config), image_calls(size))


def from_torchvision(name, calls, **config):
    return lambda: (torchvision.models.get_model(name, **config), calls())


def clip():
    model = hugging_face("CLIPModel", None, text_config=TEXT, vision_config=VISION)
    return model, [((), {**k, "pixel_values": torch.randn(2, 3, 32, 32)}) for _, k in text_calls()]


def wav2vec2():
    layers = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    calls = [((torch.randn(2, 400), k["attention_mask"]), {}) for _, k in text_calls(length=400)]
    return hugging_face("Wav2Vec2ForCTC", None, **layers, **TEXT), calls


def tuples(*shapes):
    return lambda: [(tuple(map(torch.rand, shapes)), {}) for _ in range(2)]


def lists():
    return [(([torch.rand(3, 64, 80)],), {}) for _ in range(2)]


DETECTION = {"weights_backbone": None, "num_classes": 3, "min_size": 64, "max_size": 96}
ARCHITECTURES = {
    "Llama": text("LlamaForCausalLM", **GROUPED),
    "Gemma 2": text("Gemma2ForCausalLM", sliding_window=8, **GROUPED),
    "Qwen2-MoE": text(
        "Qwen2MoeForCausalLM",
        num_experts=4,
        moe_intermediate_size=8,
        shared_expert_intermediate_size=8,
        **GROUPED,
    ),
    "Mamba": text("MambaForCausalLM", **TEXT),
    "BART": text("BartModel", **SEQUENCES),
    "DeBERTa-v2": text(
        "DebertaV2Model", relative_attention=True, pos_att_type=["c2p", "p2c"], **TEXT
    ),
    "Longformer": text("LongformerModel", attention_window=4, **TEXT),
    "ModernBERT": text("ModernBertModel", cls_token_id=1, sep_token_id=2, **TEXT),
    "XLNet": text("XLNetModel", vocab_size=99, d_model=32, n_layer=1, n_head=2, d_inner=48),
    "FNet": lambda: (
        hugging_face("FNetModel", None, **TEXT),
        [((k["input_ids"],), {}) for _, k in text_calls()],
    ),
    "CLIP": clip,
    "Wav2Vec2": wav2vec2,
    "SegFormer": seen("SegformerForSemanticSegmentation", 64),
    "DINOv2": seen("Dinov2Model", 48, **VISION),
    "Swin": from_timm("swin_tiny_patch4_window7_224", img_size=64, depths=(2, 2, 1, 1)),
    "ConvNeXt V2": from_timm("convnextv2_atto"),
    "EfficientNet": from_timm("tf_efficientnet_b0"),
    "LeViT": from_timm("levit_128s", 224),
    "NFNet": from_timm("test_nfnet"),
    "DeepLabV3": from_torchvision(
        "deeplabv3_mobilenet_v3_large", tuples((1, 3, 64, 64)), weights_backbone=None
    ),
    "RAFT": from_torchvision("raft_small", tuples((1, 3, 128, 128), (1, 3, 128, 128))),
    "R3D": from_torchvision("r3d_18", tuples((1, 3, 4, 16, 16))),
    "RetinaNet": from_torchvision(
        "retinanet_resnet50_fpn", lists, score_thresh=0.0, topk_candidates=5, **DETECTION
    ),
    "Mask R-CNN": from_torchvision(
        "maskrcnn_resnet50_fpn", lists, rpn_post_nms_top_n_test=8, **DETECTION
    ),
}
#: These take ten seconds or more.
COSTLY = {"RAFT", "RetinaNet", "Mask R-CNN"}


@pytest.mark.parametrize("name", seeded_slice(ARCHITECTURES, 4, COSTLY))
def test_architecture_matches_eager(name):
    model, calls = ARCHITECTURES[name]()
    compiled = structio.inferenceModel(model.eval())
    for args, kwargs in calls * 2:
        traces = compiled.cache_info().traces
        assert_matches_eager(compiled, model, *args, tolerance=2e-3, **kwargs)
    assert compiled.cache_info().traces == traces
    # Longformer reads strides, so its archive keeps to those that were saved.
    assert_archive_matches_eager(compiled, model, calls, 2e-3, any_strides=name != "Longformer")
