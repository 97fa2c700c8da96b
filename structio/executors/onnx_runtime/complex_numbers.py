"""Translate operations on complex tensors, which ONNX lacks, as operations on their two parts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from structio.executors.onnx_runtime import numbers, operands
from structio.executors.onnx_runtime.graph import Unsupported
from structio.executors.onnx_runtime.numbers import Number, Numeric, Shape
from structio.executors.onnx_runtime.rules import elementwise, layout
from structio.executors.onnx_runtime.rules.layout import expand, gathered, permuted, sliced
from structio.executors.onnx_runtime.rules.padding import constant_pad
from structio.executors.onnx_runtime.rules.table import OpCall
from structio.executors.onnx_runtime.values import Value, ints, op, positions, scalar
from structio.program import TensorSpec
from structio.torch_private.operators import Operator, named_arguments, schema_of

#: These apply to each part by itself.
_LINEAR = operands.ANY_DTYPE | frozenset(
    """add sub neg sum mean expand repeat roll flip pad constant_pad_nd index index_select gather
    copy slice_scatter select_scatter where zeros zeros_like new_zeros _to_copy to resolve_conj
    convert_element_type broadcast_in_dim view_of""".split()
)
#: These are linear in each of two operands.
_PRODUCTS = frozenset("mul matmul mm bmm einsum".split())
#: The parameters of those operations that may be complex, or be promoted to it.
_OPERANDS = frozenset("self a other mat2 src tensors value".split())


class Complex(Value):
    def __init__(self, real: Value, imag: Value) -> None:
        super().__init__(real.output, real.dtype.to_complex(), real.known_shape)
        self.real, self.imag = real, imag

    @classmethod
    def of(cls, x: Value) -> "Complex":
        return x if isinstance(x, Complex) else cls(x, expand(scalar(0, x.dtype), x.shape))

    @classmethod
    def of_pairs(cls, x: Value) -> "Complex":
        """Take the parts from the last axis."""
        return cls(gathered(x, -1, ints(0)), gathered(x, -1, ints(1)))

    def pairs(self) -> Value:
        both = op.Concat(self.real.unsqueeze(-1), self.imag.unsqueeze(-1), axis=-1)
        return both.with_shape([*self.shape, 2])

    def each(self, function: Callable[..., Value], *arguments: Any) -> "Complex":
        return Complex(function(self.real, *arguments), function(self.imag, *arguments))

    def with_shape(self, shape: Shape) -> "Complex":
        return self.each(Value.with_shape, self.real.with_shape(shape).shape)

    def reshape(self, shape: Shape) -> "Complex":
        return self.each(Value.reshape, shape)

    def to(self, dtype: torch.dtype) -> "Complex":
        if not dtype.is_complex:
            raise Unsupported(f"it does not convert complex numbers to {dtype}")
        return self.each(Value.to, dtype.to_real())


def involved(target: Operator, args: Any, kwargs: Any, specs: Sequence[TensorSpec | None]) -> bool:
    name, tensors = operands.name_of(target), (*operands.tensors_in((args, kwargs)), *specs)
    is_complex_inside = name.startswith(("stft", "fft_irfft", "fft_hfft"))
    return is_complex_inside or any(x and x.dtype.is_complex for x in tensors)


def translate_call(
    emit: Callable[..., Any], target: Operator, args: Any, kwargs: Any, specs: Sequence[TensorSpec]
) -> Any:
    """`emit(target, args, kwargs, spec)` translates an operation on real tensors."""
    name = operands.name_of(target).removeprefix("prims::")
    parts = [spec._replace(dtype=spec.dtype.to_real()) for spec in specs]
    first = parts[0]
    if first.dtype not in (torch.float32, torch.float64):
        raise Unsupported
    if name in _RULES:
        call = OpCall(first.shape, first.dtype, first.dtype, first.stride)
        return _RULES[name](call, *named_arguments(target, args, kwargs).values())
    if not specs[0].dtype.is_complex or name not in _LINEAR | _PRODUCTS | {"div"}:
        raise Unsupported

    if name in ("add", "sub") and isinstance(args[1], Value):
        other = Complex(*(_part(args[1], imaginary, first.dtype) for imaginary in (False, True)))
        args = args[0], _mixed(other), *args[2:]

    def on_parts(*imaginary: bool) -> Any:
        """Apply the operation to these parts of its operands. The last goes for any others."""
        wanted = list(imaginary)

        def part(parameter: str, item: Any) -> Any:
            if parameter in _OPERANDS and isinstance(item, Value | Number | int | float | complex):
                return _part(item, wanted.pop(0) if len(wanted) > 1 else wanted[0], first.dtype)
            if isinstance(item, Complex | complex):
                raise Unsupported
            return item.to_real() if isinstance(item, torch.dtype) else item

        def mapped(parameter: str, given: Any) -> Any:
            return fx.node.map_aggregate(given, functools.partial(part, parameter))

        names = (parameter.name for parameter in schema_of(target).arguments)
        listed = tuple(map(mapped, names, args))
        named = {key: mapped(key, given) for key, given in kwargs.items()}
        several = "List" in str(schema_of(target).returns[0].type)
        return (
            emit(target, listed, named, parts) if several else [emit(target, listed, named, first)]
        )

    if name in _LINEAR:
        results = list(map(Complex, on_parts(False), on_parts(True)))
        return _mixed(*results) if name == "mean" else results
    factors = args[1] if name == "einsum" else args[:2]
    if len(factors) != 2 or (name == "div" and isinstance(factors[1], Complex | complex)):
        raise Unsupported
    # Eager makes a real operand complex, so that a NaN in one part of the other reaches both.
    (ac,), (bc,) = on_parts(False, False), on_parts(True, False)
    if name == "div":
        return Complex(ac + bc * 0, bc - ac * 0)
    (ad,), (bd,) = on_parts(False, True), on_parts(True, True)
    return Complex(ac - bd, ad + bc)


def _mixed(z: Complex) -> Complex:
    """Multiply by a complex 1. Eager's factors are complex, so a NaN in one part reaches both."""
    return Complex(z.real - z.imag * 0, z.imag + z.real * 0)


def _part(item: Any, imaginary: bool, dtype: torch.dtype) -> Any:
    if isinstance(item, Value):
        z = Complex.of(item if isinstance(item, Complex) else item.to(dtype))
        return z.imag if imaginary else z.real
    if isinstance(item, Number):
        return 0.0 if imaginary else item
    return item.imag if imaginary else item.real


def _dft(call: OpCall, z: Complex, dim: int, inverse: bool) -> Complex:
    """Transform along one dimension. The inverse divides by its length."""
    order = [*range(z.rank)]
    order[dim], order[-1] = order[-1], order[dim]
    rows = z.each(permuted, order).pairs()
    numbers.require_at_least(1, *z.shape)
    call.refuse_unless_finite(rows)
    # With three dimensions, every opset has the same default axis. In float32, the kernel is far
    # less exact than eager's.
    flat = rows.reshape([math.prod(rows.shape[:-2]), z.shape[dim], 2]).to(torch.float64)
    result = op.DFT(flat, inverse=int(inverse)).to(rows.dtype).reshape(rows.shape)
    return Complex.of_pairs(result).each(permuted, order)


def _resized(call: OpCall, x: Value, dim: int, size: Numeric) -> Value:
    """Cut a dimension to a size, or fill it up with zeros."""
    if size == x.shape[dim]:
        return x
    pad = [0, 0] * (x.rank - 1 - dim % x.rank) + [0, size - x.shape[dim]]
    return constant_pad(call, x, pad, 0).with_shape(x.resized(dim, size))


def _transform(
    call: OpCall, x: Value, sizes: dict[int, Numeric], inverse: bool, half: bool, norm: int
) -> Value:
    """Transform each dimension in `sizes`, and divide by their product to the power `norm / 2`.

    With `half`, one side is real, and the other has only the first half of the last dimension.
    """
    z = Complex.of(x if isinstance(x, Complex) else x.to(call.dtype))
    if not sizes:
        return z
    *others, last = sizes
    for dim in sizes if inverse else [last, *others]:
        size = sizes[dim]
        halved = half and dim == last
        z = z.each(
            functools.partial(_resized, call), dim, size // 2 + 1 if halved and inverse else size
        )
        if halved and inverse:
            index = positions(size)
            mirror = op.Sub(size, index)
            sign = op.Where(index > mirror, call.scalar(-1), 1)
            z = z.each(gathered, dim, op.Min(index, mirror))
            z = Complex(z.real, z.imag * sign.reshape([size, *[1] * (z.rank - 1 - dim % z.rank)]))
        z = _dft(call, z, dim, inverse)
        if halved and not inverse:
            z = z.each(sliced, dim, 0, size // 2 + 1)
    if power := int(inverse) - norm / 2:
        z = z.each(op.Mul, math.prod(sizes.values()) ** power)
    return z.real if half and inverse else z


def _fft(
    inverse: bool, half: bool, call: OpCall, x: Value, given: Any, dims: Any, norm: str | None
) -> Value:
    """Any function of `torch.fft` whose name ends in `fft`, `fft2` or `fftn`."""
    if isinstance(dims, int):
        given, dims = given if given is None else [given], [dims]
    dims = range(-len(given or x.shape), 0) if dims is None else dims
    sizes = {dim: x.shape[dim] for dim in dims}
    if half and inverse:
        sizes[dims[-1]] = (x.shape[dims[-1]] - 1) * 2
    for dim, size in zip(dims, given or (), strict=False):
        if size != -1:
            numbers.require_at_least(1, size)
            sizes[dim] = size
    scaled = norm == "forward" if not inverse else norm in (None, "backward")
    return _transform(call, x, sizes, inverse, half, 1 if norm == "ortho" else 2 * scaled)


def _hermitian_fft(call: OpCall, x: Value, given: Any, dims: Any, norm: str | None) -> Value:
    z = Complex.of(x if isinstance(x, Complex) else x.to(call.dtype))
    opposite = {"forward": "backward", "ortho": "ortho"}.get(norm or "", "forward")
    return _fft(True, True, call, Complex(z.real, -z.imag), given, dims, opposite)


def _stft(
    call: OpCall, x: Value, size: int, hop: int | None, length: int | None, *rest: Any
) -> Value:
    if len(rest) != 5:
        raise Unsupported
    window, normalized, half, _, aligned = rest
    if aligned or isinstance(x, Complex) or isinstance(window, Complex):
        raise Unsupported
    window = window or expand(call.scalar(1), [length or size])
    numbers.require_equal(window.shape, [length or size])
    spare = size - window.shape[0]
    window = constant_pad(call, window.to(call.dtype), [spare // 2, spare - spare // 2], 0)
    frames = layout.unfold(call, x.to(call.dtype), -1, size, hop or size // 4) * window
    z = Complex.of(_transform(call, frames, {-1: size}, False, half is not False, int(normalized)))
    z = z.each(lambda part: layout.transpose(call, part, -2, -1))
    return z.pairs() if len(call.shape) > z.rank else z


def _polar(call: OpCall, radius: Value, angle: Value) -> Complex:
    return Complex(radius * op.Cos(angle), radius * op.Sin(angle))


def _exp(call: OpCall, z: Complex) -> Complex:
    """The radius may overflow where a part does not, so it is applied in two halves."""
    root = op.Exp(z.real / 2)
    # A radius of exactly zero needs no angle.
    angle = op.Where(op.Equal(z.real, -math.inf) & op.IsNaN(z.imag * 0), 0, z.imag)
    result = _polar(call, root, angle).each(op.Mul, root)
    return Complex(result.real, op.Where(op.Equal(z.imag, 0), 0, result.imag))


def _joined(call: OpCall, real: Value, imag: Value) -> Complex:
    return Complex(real, imag).each(expand, numbers.broadcast(real.shape, imag.shape))


def _sizes(x: Value, dims: Sequence[int]) -> dict[int, Numeric]:
    return {dim: x.shape[dim] for dim in dims}


#: As the rules for real tensors, but their operands are left as they are.
_RULES: dict[str, Callable[..., Any]] = {
    "view_as_real": lambda _, z: z.pairs(),
    "view_as_complex": lambda _, x: Complex.of_pairs(x),
    "complex": _joined,
    "polar": _polar,
    "real": lambda _, z: z.real,
    "imag": lambda _, z: z.imag,
    "abs": lambda call, z: elementwise.hypot(call, z.real, z.imag),
    "angle": lambda call, z: elementwise.atan2(call, z.imag, z.real),
    "exp": _exp,
    **dict.fromkeys(("conj", "_conj", "conj_physical"), lambda _, z: Complex(z.real, -z.imag)),
    "stft": _stft,
    **dict.fromkeys(("fft_hfft", "fft_hfft2", "fft_hfftn"), _hermitian_fft),
    "_fft_r2c": lambda c, x, dims, norm, half: _transform(c, x, _sizes(x, dims), False, half, norm),
    "_fft_c2c": lambda c, x, dims, norm, on: _transform(c, x, _sizes(x, dims), not on, False, norm),
    "_fft_c2r": lambda c, x, dims, norm, last: _transform(
        c, x, _sizes(x, dims) | {dims[-1]: last}, True, True, norm
    ),
    **{
        f"fft_{kind}fft{rank}": functools.partial(_fft, "i" in kind, "r" in kind)
        for kind in ("", "i", "r", "ir")
        for rank in ("", "2", "n")
    },
}
