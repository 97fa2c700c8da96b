"""The benchmarked models. Each takes and returns plain tensors, which every peer can handle."""

from functools import partial

import timm
import torch
import torchvision
import transformers
from torch import nn


class Flat(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *tensors):
        return self.call(self.model, *tensors)


def images(batch, size=224):
    return (torch.randn(batch, 3, size, size),)


def tokens(batch, length):
    """Token ids, and a mask that pads every row after the first."""
    lengths = torch.linspace(length, length // 2, batch).long()
    return torch.randint(1000, 20000, (batch, length)), (
        torch.arange(length) < lengths[:, None]
    ).long()


def mlp(batch):
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), (torch.randn(batch, 64),)


def from_timm(name, batch):
    return timm.create_model(name, pretrained=True), images(batch)


def encoder(name, batch):
    def call(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    return Flat(transformers.AutoModel.from_pretrained(name), call), tokens(batch, 32)


def vit(batch):
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Flat(model, lambda model, pixels: model(pixels).logits), images(batch)


def decode_step(batch):
    def call(model, ids, *past):
        cache = transformers.DynamicCache(config=model.config)
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(input_ids=ids, past_key_values=cache).logits
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    past = [torch.randn(batch, 12, 64, 64) for _ in range(12)]
    return Flat(model, call), (tokens(batch, 1)[0], *past)


def t5():
    def call(model, ids, mask, targets):
        return model(ids, mask, decoder_input_ids=targets, use_cache=False).logits

    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    return Flat(model, call), (*tokens(2, 48), tokens(2, 16)[0])


def whisper_encoder():
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return Flat(model, lambda model, x: model(x).last_hidden_state), (torch.randn(1, 80, 3000),)


def normed_mlp():
    def block():
        return nn.Linear(96, 192), nn.GELU(), nn.Linear(192, 96), nn.LayerNorm(96)

    return nn.Sequential(*block(), *block(), *block()), (torch.randn(1, 96),)


def streaming(kind, width):
    """One step of two recurrent layers."""

    def call(model, x, *state):
        y, state = model(x, state if kind is nn.LSTM else state[0])
        return (y, *state) if kind is nn.LSTM else (y, state)

    state = [torch.randn(2, 1, width) for _ in range(1 + (kind is nn.LSTM))]
    return Flat(kind(40, width, 2), call), (torch.randn(1, 1, 40), *state)


def small_bert():
    config = transformers.BertConfig(
        hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512
    )
    return Flat(transformers.BertModel(config), lambda model, ids: model(ids)[0]), tokens(1, 64)[:1]


def deit_tiny():
    return timm.create_model("deit_tiny_patch16_224"), images(1)


def from_torchvision(name):
    """Random weights, with batch norm's statistics taken from one batch."""
    model = torchvision.models.get_model(name)
    torch.optim.swa_utils.update_bn([images(2, 96)], model)
    return model, images(1)


MAIN = {
    f"{name}-{batch}": partial(build, batch)
    for name, build, larger in (
        ("mlp", mlp, 32),
        ("mobilenet_v2", partial(from_timm, "mobilenetv2_100.ra_in1k"), 8),
        ("resnet18", partial(from_timm, "resnet18.a1_in1k"), 8),
        ("minilm", partial(encoder, "sentence-transformers/all-MiniLM-L6-v2"), 8),
        ("vit", vit, 4),
        ("distilgpt2", decode_step, 8),
    )
    for batch in (1, larger)
}

OTHERS = {
    "t5_small-2": t5,
    "whisper_encoder-1": whisper_encoder,
    "efficientnet_b0-1": partial(from_torchvision, "efficientnet_b0"),
    "densenet121-1": partial(from_torchvision, "densenet121"),
    "swin_t-1": partial(from_torchvision, "swin_t"),
}

#: With random weights. Fixed costs decide these.
SMALL = {
    "normed_mlp-1": normed_mlp,
    "lstm_step-1": partial(streaming, nn.LSTM, 128),
    "gru_step-1": partial(streaming, nn.GRU, 128),
    "small_bert-1": small_bert,
    "mobilenet_v3-1": partial(from_torchvision, "mobilenet_v3_small"),
    "shufflenet-1": partial(from_torchvision, "shufflenet_v2_x1_0"),
    "deit_tiny-1": deit_tiny,
}
SETS = {"main": MAIN, "others": OTHERS, "small": SMALL}
