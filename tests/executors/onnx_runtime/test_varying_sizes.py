"""One session for all sizes."""

import logging

import pytest
import torch
from torch import nn, randint, randn
from torch.nn import functional as F

import structio
from structio import OnnxRuntime, Options
from structio.executors.onnx_runtime import executor as executor_module
from structio.executors.onnx_runtime import stage as stage_module
from tests.helpers import Fn, assert_matches_eager
from tests.models import MODELS, image_calls, text_calls
from tests.random_programs import assert_agrees, random_program, random_sizes

pytestmark = pytest.mark.filterwarnings("ignore")


def wrap(model, executor="onnxruntime", **options):
    return structio.inferenceModel(model, Options(executor, dynamic=True, **options))


@pytest.fixture
def sessions(monkeypatch):
    """Lists the settings of each session that is opened."""
    opened, open_session = [], stage_module.open_session
    monkeypatch.setattr(
        stage_module, "open_session", lambda *a: opened.append(a[2]) or open_session(*a)
    )
    return opened


def written(x, rows):
    x = x.clone()
    x[:, 1::2], x[-1, :, 1:], x[x > 1] = 2.0, x[0, :, :-1] * 2, -1.0
    return x.index_add(1, torch.arange(x.shape[1]) // 2, x).index_put((rows,), x[0])


WEIGHT, LSTM = randn(4, 4, 3, 3), nn.LSTM(4, 3, batch_first=True).eval()
#: Functions of an input of shape (a, 4, b, c), all of whose operations the session takes.
CASES = {
    "convolutions": lambda x: (
        F.conv2d(x, WEIGHT, stride=2, padding=1) + F.conv2d(x, WEIGHT[..., :1, :1], stride=2),
        F.conv_transpose2d(x, WEIGHT, stride=2, output_padding=1),
        F.conv1d(x.flatten(2), WEIGHT[:, :1, 0], padding="same", groups=4),
    ),
    "pools": lambda x: (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 2, 2, 1, ceil_mode=True, count_include_pad=False),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (3, 2)),
        F.adaptive_max_pool2d(x, (3, 2)),
    ),
    "resizes": lambda x: (
        F.interpolate(x, scale_factor=2.0),
        F.interpolate(x, (x.shape[3] + 3, 7)),
        F.interpolate(x, (1, x.shape[2]), mode="bilinear"),
        F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
        F.pixel_shuffle(x, 2),
    ),
    "pads": lambda x: [F.pad(x, (1, 0, 0, 1), mode) for mode in ("reflect", "circular")],
    "norms": lambda x: (
        F.group_norm(x, 2),
        F.instance_norm(x),
        F.layer_norm(x, x.shape[2:]),
        x.var(2),
        x.std(),
        x.logsumexp(-1),
        F.normalize(x, 1.0),
    ),
    "products": lambda x: (
        torch.einsum("bchw,bcgw->bhg", x, x),
        torch.einsum("...ij,...kj,k", x, x[:1], x[0, 0, :, 0]),
        torch.outer(x[0, 0, 0], x[0, 0, :, 0]),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
    ),
    "moves": lambda x: (
        x.roll(x.shape[0], 2).flip(3).tril(),
        x.repeat(1, 1, x.shape[0], 2),
        x.repeat_interleave(2, 2).unfold(2, 2, 3),
        x[..., -3 : x.shape[0] + 5],
    ),
    "writes": lambda x: written(x, torch.arange(x.shape[0])[::2]),
    "selections": lambda x: (x[x > 0], x[:, x[0, :, 0, 0] > 0], (x > 1).nonzero()),
    "numbers": lambda x: (
        x * x.shape[2] ** -0.5 + (-x.shape[3] // 2) % 3,
        torch.arange(x.shape[2], -1, -2),
        torch.arange(0.5, x.shape[3], 0.75),
        torch.eye(x.shape[0]),
    ),
    "powers": lambda x: (x * 2 ** -len(x), x.new_ones(len(x) ** len(x)), x * (-3) ** len(x)),
    "definitions": lambda x: (F.softplus(x), x.addcmul(x[0], x[:, :1]), x.lerp(x[0], 0.7)),
    "folds": lambda x: [F.fold(y.flatten(2), x.shape[2:], 1) for y in (x, x.double())],
    "recurrent": lambda x: LSTM(x.flatten(2).mT)[0],
}


@pytest.mark.parametrize("name", CASES)
def test_one_session_serves_every_size(name, sessions):
    compiled = wrap(CASES[name])
    for a, b, c in [(2, 5, 6), (3, 7, 9)]:
        assert_matches_eager(compiled, CASES[name], randn(a, 4, b, c))
    sessions.clear()
    for a, b, c in [(1, 8, 3), (4, 2, 2), (2, 13, 10)]:
        assert_matches_eager(compiled, CASES[name], randn(a, 4, b, c))
    assert not sessions


def test_a_power_that_a_float_would_round_is_exact(sessions):
    compiled = wrap(lambda x, a, b: x.long() + a**b)
    cases = [(3, 2), (3, 39), (-3, 35), (2, 61), (0, 0), (7, 0), (0, 64), (-1, 64), (-1, 2**53 + 1)]
    for a, b in cases:
        assert compiled(torch.zeros(2), a, b)[0] == a**b
    assert len(sessions) == 1


def test_a_view_of_a_bfloat16_argument_needs_one_session(sessions):
    def function(x):
        return x.unfold(0, 2, 1)

    compiled = wrap(function)
    for length in (3, 5, 6):
        assert_matches_eager(compiled, function, randn(length, 4).bfloat16())
    assert [settings.dynamic for settings in sessions] == [True]


def test_an_argument_of_minus_one_keeps_a_size_in_one_session(sessions):
    def function(x, rows):
        return x.expand(2, rows, 4) * 2

    compiled = wrap(function)
    for length in (3, 5, 6):
        assert_matches_eager(compiled, function, randn(length, 4), -1)
    assert [settings.dynamic for settings in sessions] == [True]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.conv1d(x, WEIGHT[:, :1, 0], stride=2, groups=4),
        lambda x: F.max_pool1d(x, 3),
        lambda x: x[..., 2:].amax(-1),
        lambda x: x[..., 2] + 1,
        lambda x: x.unfold(2, 3, 1) * 2,
        lambda x: F.pad(x, (2, 0), "reflect"),
        lambda x: x.index_select(2, torch.tensor([2])),
        lambda x: x[..., :3] + torch.ones(3),
        lambda x: x[0, :3, 0].expand(x[0, 0, :3].shape[0] * 2 - 3) * 2,
        lambda x: torch.cat([x[..., :3], torch.ones(1, 1, 3)], 1),
        lambda x: torch.cat([x[..., 2:3], torch.ones(1, 1, 1)], 1),
    ],
)
def test_sizes_that_eager_refuses_are_refused(function):
    compiled = wrap(function)
    for length in (5, 6):
        assert_matches_eager(compiled, function, randn(1, 4, length))
    for side in (function, compiled):
        with pytest.raises((RuntimeError, IndexError)):
            side(randn(1, 4, 2))


def test_tensors_with_no_elements_give_what_eager_gives():
    def function(x):
        tail = x[:, 3:]
        return tail.mean(1), tail.long().sum(1), F.layer_norm(tail, tail.shape[1:]), tail @ tail.T

    compiled = wrap(function)
    for shape in [(2, 5), (3, 7), (2, 3), (0, 6), (4, 0)]:
        assert_matches_eager(compiled, function, randn(shape))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_survives_an_empty_batch(layer):
    model = layer(4, 3).eval()
    compiled = wrap(model)
    for batch in (2, 3, 0):
        assert_matches_eager(compiled, model, randn(5, batch, 4))
    with pytest.raises(RuntimeError, match="sequence length"):
        compiled(randn(0, 2, 4))


def test_an_operation_that_needs_fixed_sizes_runs_between_two_sessions(sessions):
    def function(x):
        return x.sin().cumprod(1).cos()

    compiled = wrap(function)
    for length in (5, 6, 7, 11):
        assert_matches_eager(compiled, function, randn(1, length, 4))
    assert sum(settings.dynamic for settings in sessions) == 2


def test_a_decomposition_that_needs_fixed_sizes_logs_nothing(monkeypatch, caplog):
    def function(x):
        return x.diag_embed(), F.max_pool1d(x, 2, return_indices=True)

    logger = logging.getLogger("torch._subclasses.fake_tensor")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    compiled = wrap(function)
    for length in (5, 6, 7):
        assert_matches_eager(compiled, function, randn(2, length))
    assert not [record for record in caplog.records if record.name == logger.name]
    assert not logger.filters


def test_a_check_of_a_computed_size_leaves_the_model_whole(sessions):
    def function(x):
        x = F.conv1d(x, WEIGHT[:, :1, 0], stride=2, groups=4)
        return x.sin() if x.shape[2] % 2 else x.cos()

    compiled = wrap(function)
    for length in range(7, 20):
        assert_matches_eager(compiled, function, randn(2, 4, length))
    assert sum(settings.dynamic for settings in sessions) == 2


def test_the_disk_cache_serves_other_sizes(tmp_path, monkeypatch):
    def run(*lengths):
        model = Fn(lambda m, x: (m.mix(x) / x.shape[1] ** 0.5).cumprod(1), mix=nn.Linear(4, 4))
        compiled = wrap(model, cache_dir=tmp_path)
        for length in lengths:
            assert_matches_eager(compiled, model, randn(2, length, 4))

    run(5, 6)
    monkeypatch.delattr(stage_module, "_translate")
    monkeypatch.delattr(executor_module, "_untranslatable")
    run(9, 12)


def test_sessions_keep_one_packed_copy_of_large_matrices(sessions):
    model = nn.Linear(2048, 1024)
    compiled = structio.inferenceModel(model, Options("onnxruntime", max_signatures=None))
    for rows in (1, 2, 3, 1, 2, 3):
        assert_matches_eager(compiled, model, randn(rows, 2048))
    assert [settings.pack for settings in sessions] == [True, False, False]
    # The copy goes to the session that gets the calls.
    for rows in [3] * 20 + [1]:
        assert_matches_eager(compiled, model, randn(rows, 2048))
    assert [settings.pack for settings in sessions[3:]] == [True, False]


def test_each_session_may_have_its_own_copy(sessions):
    options = Options(OnnxRuntime(share_weights=False), max_signatures=None)
    compiled = structio.inferenceModel(nn.Linear(2048, 1024), options)
    for rows in (1, 2):
        compiled(randn(rows, 2048))
    assert [settings.pack for settings in sessions] == [True, True]


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_lower_precision_takes_new_sizes(precision, sessions):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    model.extend([nn.Flatten(), nn.Linear(8, 64), nn.Linear(64, 64)])
    compiled = wrap(model, precision=precision)
    for size in range(8, 14):
        assert_matches_eager(compiled, model, randn(size - 6, 4, size, 9), tolerance=0.05)
    assert len(sessions) <= 2


@pytest.mark.parametrize(
    "seeds",
    [range(8), pytest.param(range(1000, 1400), marks=pytest.mark.slow)],
    ids=["few", "many"],
)
def test_random_programs_at_random_sizes(seeds):
    for seed in seeds:
        program = random_program(seed)
        compiled = wrap(program.function)
        for values, sizes in enumerate([(3, 5, 2), (4, 6, 7), *random_sizes(seed, 8)]):
            assert_agrees(program, compiled, program.inputs(sizes, values))


def other_calls(name, call):
    """Return calls of one of `MODELS` at sizes that `call` does not have."""
    args, kwargs = call
    if name == "whisper":
        return [
            ((randn(n, *args[0].shape[1:]),), {"decoder_input_ids": randint(3, 90, (n, length))})
            for n, length in [(2, 6), (3, 2), (2, 9)]
        ]
    if "input_ids" in kwargs:
        calls = [text_calls(n, length)[2] for n, length in [(3, 9), (4, 5), (2, 12)]]
        if name == "t5":
            for _, each in calls:
                rows, length = each["input_ids"].shape
                each["decoder_input_ids"] = randint(3, 90, (rows, length - 1))
        return calls
    sizes = [(2, 72, 80), (3, 96, 67), (2, 65, 90)]
    return {
        "mobilenet_v2": [((randn(n, 3, h, w),), {}) for n, h, w in sizes],
        "vit": [image_calls(32, n)[0] for n in (2, 5, 3)],
        "detr": [
            ((randn(n, 3, h, w),), {"pixel_mask": (torch.arange(w) < 50).long().repeat(n, h, 1)})
            for n, h, w in sizes
        ],
        "faster_rcnn": [(([torch.rand(3, h, w), torch.rand(3, w, 60)],), {}) for _, h, w in sizes],
        "packed_rnn": [
            ((nn.utils.rnn.pack_sequence([randn(n, 4) for n in ns], enforce_sorted=False),), {})
            for ns in [(3, 6), (2, 7, 4, 4), (9, 1, 2)]
        ],
        "transformer": [
            (
                (randn(n, a, 16), randn(n, b, 16)),
                {
                    "tgt_mask": nn.Transformer.generate_square_subsequent_mask(b),
                    "src_key_padding_mask": torch.arange(a) > torch.arange(n)[:, None] + 1,
                },
            )
            for n, a, b in [(3, 7, 6), (4, 9, 2), (2, 6, 8)]
        ],
    }[name]


@pytest.mark.parametrize(
    "name", [n if n == "minilm" else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]
)
def test_architectures_at_sizes_that_they_were_not_traced_at(name):
    model, calls = MODELS[name]()
    compiled = wrap(model)
    for args, kwargs in [calls[-1], *other_calls(name, calls[-1])]:
        assert_matches_eager(compiled, model, *args, tolerance=1e-3, **kwargs)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layers_weights_are_cut_up_in_advance(kind):
    model = kind(5, 3)
    compiled = structio.inferenceModel(model, structio.Options("onnxruntime", dynamic=True))
    x = torch.randn(4, 2, 5)
    _, state = compiled(x)
    for arguments in ((x,), (x, state)):
        torch.testing.assert_close(compiled(*arguments), model(*arguments))
        slices = structio.measure(compiled, *arguments).by_operation().get("Slice")
        assert slices is None or slices.calls < 8


def _normed(x, weight):
    return torch.nn.functional.rms_norm(x, [8], weight)


def _attended(query, key, mask):
    return torch.nn.functional.scaled_dot_product_attention(query, key, key, mask)


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [
        (_normed, [(3, 8), (8,)], [(3, 8), (1,)]),
        (_attended, [(2, 3, 4), (2, 5, 4), (2, 3, 5)], [(2, 1, 4), (2, 5, 4), (2, 3, 5)]),
        (_attended, [(2, 3, 4), (2, 5, 4), (2, 3, 5)], [(1, 3, 4), (1, 5, 4), (2, 3, 5)]),
        (_attended, [(2, 3, 4), (2, 5, 4), (2, 3, 5)], [(2, 3, 4), (2, 1, 4), (2, 3, 5)]),
    ],
)
def test_operands_that_eager_does_not_broadcast_are_refused(model, good, bad):
    compiled = structio.inferenceModel(model, structio.Options("onnxruntime", dynamic=True))
    call = [*map(torch.randn, good)]
    torch.testing.assert_close(compiled(*call), model(*call))
    for run in (model, compiled):
        with pytest.raises(RuntimeError, match="shape"):
            run(*map(torch.randn, bad))
