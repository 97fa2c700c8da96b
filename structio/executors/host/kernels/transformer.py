"""Attention and RMS norms, in fewer steps than models write them in."""

import math

import torch
from torch import Tensor

from structio.executors.host.kernels.bounds import magnitude
from structio.executors.host.kernels.operators import allocates

#: torch's fused attention wins by never storing the scores, so only when they outgrow the caches.
SMALLEST_SCORES_BYTES = 1 << 22
#: Added to float32's lowest number, as in many masks, such a score does not overflow.
_LARGEST_SCORE = 1e30


@allocates
def attention(
    query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Compute `softmax(query @ keys * scale + mask) @ value`. A boolean mask is true to hide.

    The fused kernel gives zeros for some rows that softmax makes NaN, so it runs only if every
    score is finite and every row has one that is not masked.
    """
    hides = mask is not None and mask.dtype == torch.bool
    *rows, width = query.shape
    fuse = math.prod(rows) * keys.size(-1) * query.itemsize >= SMALLEST_SCORES_BYTES and (
        0 < magnitude(query) * magnitude(keys) * width * max(scale, 1) < _LARGEST_SCORE
    )
    if fuse and mask is not None:
        fuse = not mask.all(-1).any() if hides else bool(mask.amax(-1).isfinite().all())
    if fuse:
        mask = ~mask if mask is not None and hides else mask
        fused = torch.nn.functional.scaled_dot_product_attention
        return fused(query, keys.mT, value, mask, scale=scale)
    scores = (query @ keys).mul_(scale)
    if mask is not None:
        scores = scores.masked_fill_(mask, -math.inf) if hides else scores.add_(mask)
    return scores.softmax(-1) @ value


@allocates
def rms_norm(x: Tensor, weight: Tensor | None, epsilon: Tensor) -> Tensor:
    """Normalise in float32, round to the dtype of `x`, and then multiply by the weight."""
    width = x.size(-1)
    if x.numel() == width:
        # For one row, Python's arithmetic is quicker than torch's.
        norm = torch.linalg.vector_norm(x, dtype=torch.float32).item()
        result: Tensor = x * (norm * norm / width + epsilon.item()) ** -0.5
    else:
        wide = x.float()
        norms = torch.linalg.vector_norm(wide, 2, -1, True)
        scales = torch.addcmul(epsilon, norms, norms, value=1 / width).rsqrt_()
        result = x * scales if wide is x else wide.mul_(scales).to(x.dtype)
    return result if weight is None else result.mul_(weight)
