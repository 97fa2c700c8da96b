"""The router of a mixture of experts: softmax, then each row's k best."""

import functools

import torch
from torch import Tensor

from structio.errors import Error
from structio.ops.hints import tracing
from structio.ops.library import define
from structio.torch_private.autograd import call_lean

aten = torch.ops.aten

Routing = tuple[Tensor, Tensor, Tensor]


def moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None = None, k: int = 1) -> Routing:
    """Route each row of `x` to `k` of the experts in its last dimension.

    Returns `(y, expert_idx, row_idx)`, each with `k` as its last size: the largest probabilities,
    their experts, and `column * rows + row`. Of equal probabilities the lowest expert comes first.
    A row marked in `finished` gets the number of experts as its `expert_idx`. Indices are int32.
    """
    if not isinstance(x, Tensor) or not (finished is None or isinstance(finished, Tensor)):
        raise Error("moe_gating_top_k_softmax takes a tensor x, and a tensor or None as finished.")
    if type(k) is not int:
        raise Error(f"moe_gating_top_k_softmax takes an integer k, not {k!r}.")
    if tracing.active:  # A file holds only the operation's parts, which would take more shapes.
        _check(x, finished, k)
    result: Routing = call_lean(_operation, x, finished, k)
    return result


def _check(x: Tensor, finished: Tensor | None, k: int) -> None:
    shape = x.shape
    if len(shape) < 2 or not x.is_floating_point():
        raise Error(
            "moe_gating_top_k_softmax takes floating-point x of shape [rows..., experts], but got "
            f"{x.dtype} of shape {list(shape)}."
        )
    if not 1 <= k <= shape[-1]:
        raise Error(f"moe_gating_top_k_softmax needs k from 1 to {shape[-1]}, but got {k}.")
    if finished is not None and (finished.dtype != torch.bool or finished.shape != shape[:-1]):
        raise Error(
            f"moe_gating_top_k_softmax takes finished as torch.bool of shape {list(shape[:-1])}, "
            f"but got {finished.dtype} of shape {list(finished.shape)}."
        )


def _decomposition(x: Tensor, finished: Tensor | None, k: int) -> Routing:
    _check(x, finished, k)
    probabilities = aten.softmax.int(x, -1, x.dtype)
    ranked = aten.sort.stable(probabilities, stable=True, dim=-1, descending=True)
    y, experts = (aten.slice.Tensor(part, -1, 0, k) for part in ranked)
    experts = aten.to.dtype(experts, torch.int32)
    if finished is not None:
        done = aten.unsqueeze.default(finished, -1)
        experts = aten.masked_fill.Scalar(experts, done, x.shape[-1])
    numbers = aten.arange.default(y.numel(), dtype=torch.int32, device=x.device)
    rows = aten.permute.default(aten.reshape.default(numbers, [k, y.numel() // k]), [1, 0])
    y, experts, rows = (
        aten.clone.default(part, memory_format=torch.contiguous_format)
        for part in (y, experts, aten.reshape.default(rows, list(y.shape)))
    )
    return y, experts, rows


def _best(probabilities: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each row's `k` best probabilities and experts. `topk` orders ties as it likes."""
    count = probabilities.shape[-1]
    if probabilities.itemsize == 2 and count <= 1 << 16:
        # Ties are common in 16 bits. Such floats order as their bits do, with room for an index.
        keys = torch.arange(0, -count, -1, dtype=torch.int32, device=probabilities.device)
        experts = keys.add(probabilities.view(torch.int16), alpha=1 << 16).topk(k).indices
        return probabilities.gather(-1, experts), experts
    values, experts = probabilities.topk(min(k + 1, count))
    gaps = values.diff()
    if gaps.numel() and not gaps.max().item() < 0:
        tied = ~(gaps < 0).all(-1)
        ranked = probabilities[tied].argsort(stable=True, dim=-1, descending=True)
        experts[tied] = ranked[:, : k + 1]
    return values[..., :k].contiguous(), experts[..., :k]


@functools.lru_cache(maxsize=8)
def _row_numbers(shape: torch.Size, device: torch.device) -> Tensor:
    numbers = torch.arange(shape.numel(), dtype=torch.int32, device=device)
    return numbers.view(shape[-1], *shape[:-1]).movedim(0, -1).contiguous()


def _kernel(x: Tensor, finished: Tensor | None, k: int) -> Routing:
    _check(x, finished, k)
    y, best = _best(x.softmax(-1, x.dtype), k)
    experts = best.int()
    if finished is not None:
        experts.masked_fill_(finished.unsqueeze(-1), x.shape[-1])
    return y, experts, _row_numbers(y.shape, x.device).clone()


def _gradients(gradient: Tensor, x: Tensor, _: object, k: int) -> tuple[Tensor, None, None]:
    y, experts, _rows = _operation(x, None, k)
    weighted = gradient * y
    spread = x.softmax(-1) * -weighted.sum(-1, keepdim=True)
    return spread.scatter_add(-1, experts.long(), weighted), None, None


_operation = define("moe_gating_top_k_softmax", _decomposition, _kernel, _gradients)
