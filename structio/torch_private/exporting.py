"""What `torch.export` needs beyond its public interface."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from structio.torch_private.names import private

_torch = private(torch)
aten = _torch.ops.aten

ASSERT_NUMBER = aten._assert_scalar.default
ASSERT_TENSOR = aten._assert_async.msg
COND = _torch.ops.higher_order.cond
#: These raise unless their tensor of one element is true.
ASSERTIONS = (ASSERT_TENSOR, aten._assert_async.default)


def assume(truth: Any, message: str) -> None:
    """Have the graph that is being exported assert `truth`, and reason from it."""
    if truth is not True:
        ASSERT_NUMBER(truth, message)
        _torch._check(truth, lambda: message)


@contextlib.contextmanager
def sizes_stay_symbolic() -> Iterator[None]:
    """In this block, an export does not fix a size because its example is 0 or 1."""
    with _torch.fx.experimental._config.patch(backed_size_oblivious=True):
        yield


def attend(*args: Any, **kwargs: Any) -> Any:
    """Export attention. Choosing its kernel tests for sizes of 1, which must add no guard."""
    with _torch._guards.detect_fake_mode(args).shape_env.suppress_guards():
        return aten.scaled_dot_product_attention.default(*args, **kwargs)


def add_call(graph: fx.Graph, mode: Any, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call to an exported graph, with the fake tensor that describes its result."""
    node = graph.call_function(target, args, kwargs)
    with mode:
        node.meta["val"] = target(*fx.node.map_arg(args, lambda x: x.meta["val"]), **kwargs)
    return node


def fake_mode_of(placeholders: Sequence[fx.Node]) -> Any:
    return _torch._guards.detect_fake_mode([node.meta["val"] for node in placeholders])


class FakeValues:
    """Makes the fake tensors and symbols by which an exported graph describes its values.

    Nothing is ever assumed of a symbol beyond the bounds that it is made with.
    """

    def __init__(self) -> None:
        self._shapes = _torch.fx.experimental.symbolic_shapes.ShapeEnv()
        self._mode = _torch._subclasses.FakeTensorMode(shape_env=self._shapes, export=True)

    @property
    def ranges(self) -> dict[Any, Any]:
        """The bounds of each integer symbol, without which `torch.export.load` cannot read it."""
        return {symbol: each for symbol, each in self._shapes.var_to_range.items() if each.is_int}

    def _symbol(self, example: float, is_size: bool) -> Any:
        return self._shapes.create_symbol(
            example,
            _torch._dynamo.source.ConstantSource(f"size{len(self._shapes.var_to_range)}"),
            _torch.fx.experimental.symbolic_shapes.DimDynamic.DYNAMIC,
            positive=is_size or None,
            do_not_specialize_zero_one=True,
        )

    def number(self, example: float) -> Any:
        """Return a new symbol for any bool, int or float, as `example` is."""
        if isinstance(example, bool):
            return self.number(int(example)) == 1
        hint = example if math.isfinite(example) else 0.0
        symbol = self._symbol(hint, is_size=False)
        if isinstance(example, int):
            return self._shapes.create_symintnode(symbol, hint=hint)
        return self._shapes.create_symfloatnode(symbol, hint=hint)

    def size(self, example: int, low: int = 0, high: int | None = None) -> Any:
        symbol = self._symbol(example, is_size=True)
        unbounded = _torch.utils._sympy.numbers.int_oo
        self._shapes.constrain_symbol_range(symbol, low, unbounded if high is None else high)
        return self._shapes.create_symintnode(symbol, hint=example)

    @contextlib.contextmanager
    def _without_guards(self) -> Iterator[None]:
        with self._mode, self._shapes.suppress_guards(), sizes_stay_symbolic():
            yield

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
        with self._without_guards():
            return torch.empty(shape, dtype=dtype, device=device)

    def either(self, a: Any, b: Any) -> Any:
        """Return a new tensor that may have the shape of `a` or that of `b`."""
        pairs = zip(a.shape, b.shape if a.dim() == b.dim() else [None] * a.dim(), strict=True)
        shape = [m if str(m) == str(n) else self.size(2) for m, n in pairs]
        return self.tensor(shape, a.dtype, a.device)

    def trace(self, function: Callable[..., object], values: Sequence[Any]) -> fx.Graph:
        """Record the operations that a function calls on these values."""
        make_fx = _torch.fx.experimental.proxy_tensor.make_fx
        with self._without_guards():
            graph: fx.Graph = make_fx(function, pre_dispatch=True)(*values).graph
        return graph


def flat_call(input_names: list[str], output_count: int) -> list[torch.export.ModuleCallEntry]:
    """Return the call graph of a program that takes tensors by position and gives a tuple."""
    structure = _torch.utils._pytree.tree_structure
    takes, gives = structure(((0,) * len(input_names), {})), structure((0,) * output_count)
    signature = torch.export.ModuleCallSignature([], [], takes, gives, input_names)
    return [torch.export.ModuleCallEntry("", signature)]
