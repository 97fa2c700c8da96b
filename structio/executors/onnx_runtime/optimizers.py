"""Which of ONNX Runtime's graph optimizers may run. Some match too many patterns.

A file cannot turn any off, so `exporting.onnx_barriers` hides those patterns from them.
"""

import torch

from structio.executors.onnx_runtime.session import runtime_release
from structio.program import Program, TensorSpec
from structio.program.sizes import varies

#: Never run, each with what it gets wrong. The rules write the fused forms that matter themselves.
UNSOUND = frozenset(
    {
        # Turns `1 / y * x` into `x / y`, for integers too.
        "DivMulFusion",
        # Compares constants in float32, and so drops `x * (1 + 1e-12)`.
        "NoopElimination",
        # Reads the bounds of a Clip as float32, whatever they are.
        "FuseReluClip",
        # Hands zero padding to pools, which pad with something else.
        "Pad_Fusion",
        # Read a size of 0 as "the same size as the input".
        "ExpandElimination",
        "ReshapeFusion",
        # Mistake similar formulas, with other exponents or axes, for a norm.
        "LayerNormFusion",
        "LayerNormFusionL1",
        "LayerNormFusionL2",
        "SimplifiedLayerNormFusion",
        # Its kernel loses the variance of values that are far from zero.
        "SkipLayerNormFusion",
        # Assume that masks and positions mean what they mean in BERT.
        "AttentionFusion",
        "EmbedLayerNormFusion",
        # Turn consecutive indices into a slice, which is wrong if some are negative.
        "GatherToSliceFusion",
        "GatherSliceToSplitFusion",
        # Assumes that the last dimension holds the channels.
        "MatMul_BatchNormalization_Fusion",
        # Drops the rounding of one of two quantizations in a row.
        "DoubleQDQPairsRemover",
    }
)
#: These keep a factor in a float32 attribute, or make a kernel that takes only float32.
FLOAT32_ONLY = frozenset(
    {
        "MatMulScaleFusion",
        "GemmActivationFusion",
        "GeluFusion",
        "GeluFusionL1",
        "GeluFusionL2",
        "FastGeluFusion",
        "QuickGeluFusion",
    }
)
#: These multiply a convolution's weights by a factor, which makes NaN of an infinite one.
SCALING = frozenset({"ConvMulFusion", "ConvBNFusion"})
#: In older releases, the kernel that these make gives garbage or crashes if a size is 0.
NONEMPTY_ONLY = frozenset({"MatmulTransposeFusion", "MatMulScaleFusion"})


def disabled_optimizers(program: Program, weights: list[torch.Tensor]) -> frozenset[str]:
    """Return the optimizers that would change what `program` computes with these weights."""
    results = (node.meta.get("spec") for node in program.graph.nodes)
    specs = [spec for spec in results if isinstance(spec, TensorSpec)]
    disabled = UNSOUND
    if any(spec.dtype is torch.float64 for spec in specs):
        disabled |= FLOAT32_ONLY
    if runtime_release() < (1, 32) and any(varies(n) for spec in specs for n in spec.shape):
        disabled |= NONEMPTY_ONLY
    factors = (w for w in weights if w.is_floating_point() and w.numel() == max(w.shape, default=1))
    if not all(factor.isfinite().all() for factor in factors):
        disabled |= SCALING
    return disabled
