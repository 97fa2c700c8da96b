"""torch's own samples for each operator: eager's answer, or an error, but never another answer."""

import itertools
import math
import re

import pytest
import torch
from torch.utils import _pytree as pytree

import structio
from structio.program import TensorSpec
from structio.program.sizes import Size
from tests.helpers import seeded_slice

pytestmark = pytest.mark.filterwarnings("ignore")

#: Results that hold arbitrary memory, and families that are refused whole.
SKIPPED = re.compile(r"empty|as_strided|resize|sparse|jiterator|fft|^_|^masked\.|^linalg|^special")
#: With operands that are not finite, the answer depends on how a kernel orders its arithmetic,
#: or the operands are no longer valid.
FINITE_ONLY = re.compile(
    "conv|interpolate|upsample|grid_sample|attention|margin_loss|prelu|gelu|_mean$|_norm$"
    "|searchsorted|bucketize|hist|bincount|one_hot|repeat_interleave|linspace|logspace|ctc|multinomial"
)
EDGES = {
    torch.float32: [[math.nan], [math.inf, -math.inf, 0.0, 100.0, -100.0, 1e-9, 1.0, -1.0]],
    torch.int64: [[2**62 + 1, -(2**53) - 1], [2**31 + 5, 2**32 + 1, 0, -1]],
    torch.uint8: [],
    torch.bool: [],
}
#: The operators that may be refused, for some or all of their samples.
REFUSED = """
    addbmm angle bitwise_left_shift bitwise_right_shift cdist cdouble cfloat chalf cholesky_inverse
    cholesky_solve combinations complex cummax cummin digamma erfc erfinv frexp gcd geqrf
    grid_sampler_3d hash_tensor histc histogram histogramdd i0 igamma igammac index_reduce lcm
    lgamma lu lu_solve lu_unpack matrix_exp median mode mvlgamma nanmedian nextafter
    nonzero_static norm.nuc ormqr pca_lowrank pinverse polar polygamma put signal.windows.kaiser
    stft svd_lowrank triangular_solve torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    bilinear conv_transpose3d embedding embedding_bag fractional_max_pool2d fractional_max_pool3d
    grid_sample linear_cross_entropy.chunked linear_cross_entropy.chunked_none pdist
""".split()
#: Those that may be refused only for tensors that are not floats.
REFUSED_FOR_INTEGERS = """
    avg_pool1d avg_pool2d avg_pool3d conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    interpolate.bicubic interpolate.bilinear local_response_norm scatter_reduce.mean
    upsample_bilinear
""".split()
#: The operators are swept in this many shares.
SHARES = 80


class KnowsNoSizes(structio.OnnxRuntime):
    """Translates as if every size of every input and result could vary."""

    def compile(self, program, context):
        program, serial = program.copy(), itertools.count()

        def unknown(spec):
            if not isinstance(spec, TensorSpec):
                return tuple(map(unknown, spec)) if isinstance(spec, tuple) else spec
            return spec._replace(shape=tuple(Size(n, (f"u{next(serial)}",)) for n in spec.shape))

        for node in (*program.inputs, *program.operations):
            node.meta["spec"] = unknown(node.meta["spec"])
        return super().compile(program, context)


def with_values(tensor, values):
    tensor = tensor.clone()
    for place, value in zip(torch.randperm(tensor.numel()), values, strict=False):
        tensor.put_(place, torch.tensor(value, dtype=tensor.dtype))
    return tensor


def outcome(function, arguments):
    torch.manual_seed(1)
    return function(pytree.tree_map_only(torch.Tensor, torch.clone, arguments))


def compare(executor, info, sample, edges):
    """Raise if the sample, or a variant with `edges`, is refused or differs from eager."""
    operation = info.op

    def function(arguments):
        first, rest, keywords = arguments
        return operation(first, *rest, **keywords)

    compiled = structio.inferenceModel(function, structio.Options(executor))
    firsts = [sample.input]
    if isinstance(sample.input, torch.Tensor):
        firsts += [with_values(sample.input, values) for values in edges]
    for first in firsts:
        arguments = first, sample.args, sample.kwargs
        try:
            expected = outcome(function, arguments)
        except (RuntimeError, IndexError):
            continue
        actual = outcome(compiled, arguments)
        for got, wanted in zip(*(pytree.tree_leaves(r) for r in (actual, expected)), strict=True):
            slack = 1e-4 if torch.as_tensor(wanted).is_floating_point() else 0
            torch.testing.assert_close(got, wanted, rtol=slack, atol=slack, equal_nan=True)


def may_be_refused(info, dtype):
    """A list may name an operator, or one of its variants."""
    names = {name.removeprefix("nn.functional.") for name in (info.name, info.full_name)}
    allowed = REFUSED if dtype.is_floating_point else REFUSED + REFUSED_FOR_INTEGERS
    return not names.isdisjoint(allowed)


def failures(info):
    """Yield the dtype, the executor and the error of each sample that is refused or wrong."""
    for dtype in EDGES:
        if dtype not in info.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", dtype))
        edges = [] if FINITE_ONLY.search(info.name) else EDGES[dtype]
        for executor in (structio.OnnxRuntime, KnowsNoSizes):
            for sample in samples[:: len(samples) // 4 + 1]:
                try:
                    compare(executor(), info, sample, edges)
                except Exception as error:
                    yield dtype, executor, error


@pytest.mark.parametrize("share", seeded_slice(range(SHARES), 1))
def test_samples_agree_with_eager_unless_the_operator_may_be_refused(share, monkeypatch):
    # The import would otherwise forbid all later tests to set the flags in `torch.backends`.
    monkeypatch.setattr(torch.backends, "disable_global_flags", lambda: None)
    from torch.testing._internal import common_methods_invocations as database

    # The samples of attention and of random operators would reseed inside the model.
    monkeypatch.setattr(database, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k))
    operators = [info for info in database.op_db if not SKIPPED.search(info.name)][share::SHARES]
    unexpected = [
        f"{info.full_name} in {dtype} on {executor.__name__}: {error!r}"
        for info in operators
        for dtype, executor, error in failures(info)
        if not (isinstance(error, structio.Error) and may_be_refused(info, dtype))
    ]
    assert operators
    assert not unexpected
