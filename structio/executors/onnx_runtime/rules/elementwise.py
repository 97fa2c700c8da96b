"""Rules for pointwise operations. Their operands arrive as tensors of one dtype."""

import math
from collections.abc import Callable

import torch

from structio.executors.onnx_runtime.graph import Unsupported
from structio.executors.onnx_runtime.rules.table import RULES, OpCall, rule
from structio.executors.onnx_runtime.values import Value, apply, ints, op


def _scaled(call: OpCall, x: Value, alpha: float) -> Value:
    return x if alpha == 1 else x * call.scalar(alpha)


@rule("maximum clamp_min")
def _larger(call: OpCall, a: Value, b: Value) -> Value:
    # Some releases' Max, Min and Clip misjudge int64 values that need more than 31 bits.
    return op.Where(a > b, a, b) if call.dtype is torch.int64 else op.Max(a, b)


@rule("minimum clamp_max")
def _smaller(call: OpCall, a: Value, b: Value) -> Value:
    return op.Where(a < b, a, b) if call.dtype is torch.int64 else op.Min(a, b)


def _same(operator: str) -> Callable[..., Value]:
    return lambda _, *operands: apply(operator, *operands)


def _logical(operator: str) -> Callable[..., Value]:
    return lambda _, *operands: apply(operator, *(x.to(torch.bool) for x in operands))


def _rounding(function: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda call, x: function(x) if call.dtype.is_floating_point else x


def _trunc(x: Value) -> Value:
    return op.Where(x > 0, op.Floor(x), op.Ceil(x))


def _skipping_nan(pick: Callable[..., Value]) -> Callable[..., Value]:
    return lambda call, a, b: op.Where(
        op.Equal(a, a), op.Where(op.Equal(b, b), pick(call, a, b), a), b
    )


for _name in "Mul Abs Neg Reciprocal Sqrt Exp Log Sin Cos Atan Tanh Selu HardSwish Mish".split():
    RULES[_name.lower()] = _same(_name)
for _name in ("And", "Or", "Xor"):
    RULES[f"logical_{_name.lower()}"] = _logical(_name)
    RULES[f"bitwise_{_name.lower()}"] = _same(f"Bitwise{_name}")
RULES.update(
    {
        "add": lambda call, a, b, alpha: a + _scaled(call, b, alpha),
        "sub": lambda call, a, b, alpha: a - _scaled(call, b, alpha),
        "rsub": lambda call, a, b, alpha: b - _scaled(call, a, alpha),
        "eq": _same("Equal"),
        "ne": lambda _, a, b: ~op.Equal(a, b),
        "lt": _same("Less"),
        "le": _same("LessOrEqual"),
        "gt": _same("Greater"),
        "ge": _same("GreaterOrEqual"),
        "logical_not": _logical("Not"),
        "fmax": _skipping_nan(_larger),
        "fmin": _skipping_nan(_smaller),
        "floor": _rounding(op.Floor),
        "ceil": _rounding(op.Ceil),
        "round.default": _rounding(op.Round),
        "trunc": _rounding(_trunc),
        "rsqrt": lambda _, x: op.Reciprocal(op.Sqrt(x)),
        "silu": lambda _, x: x * op.Sigmoid(x),
        "leaky_relu": lambda _, x, slope: op.LeakyRelu(x, alpha=float(slope)),
        "hardsigmoid": lambda _, x: op.HardSigmoid(x, alpha=1 / 6, beta=0.5),
        # Some releases give 1 for NaN.
        "erf": lambda _, x: op.Where(op.IsNaN(x), x, op.Erf(x)),
        "angle": lambda call, x: op.Where(op.IsNaN(x), x, (x < 0).to(call.dtype) * math.pi),
        "isnan": lambda _, x: ~op.Equal(x, x),
        "isinf": lambda _, x: op.IsInf(x.to(torch.promote_types(x.dtype, torch.float32))),
        "isfinite": lambda _, x: op.Equal(x - x, 0),
    }
)


@rule("relu")
def _relu(call: OpCall, x: Value) -> Value:
    return op.Relu(x) if call.dtype.is_floating_point else _larger(call, x, call.scalar(0))


@rule("elu")
def _elu(call: OpCall, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale != 1:
        raise Unsupported
    return _scaled(call, op.Elu(x, alpha=float(alpha)), scale)


@rule("where.self")
def where(call: OpCall, mask: Value, a: Value, b: Value) -> Value:
    """Select elements, and keep the signs of zeros.

    The runtime's `Where` turns -0.0 into 0.0 in its first choice. So that choice is always a
    constant, and a selection between two tensors is the product of two such selections.
    """
    if not call.dtype.is_floating_point:
        return op.Where(mask, a, b)
    maker = mask.output.producer()
    while maker is not None and maker.op_type == "Cast" and maker.inputs[0]:
        maker = maker.inputs[0].producer()
    if maker is not None and maker.op_type == "Not" and maker.inputs[0]:
        mask = _negated(Value(maker.inputs[0], torch.bool, mask.known_shape))
    if _is_plain_number(a):
        return op.Where(mask, a, b)
    if _is_plain_number(b):
        return op.Where(_negated(mask), b, a)
    return op.Where(_negated(mask), 1, a) * op.Where(mask, 1, b)


rule("masked_fill")(lambda call, x, mask, value: where(call, mask, value, x))


def _negated(mask: Value) -> Value:
    """Negate without `Not`, which an optimizer would remove by swapping the choices of `Where`."""
    return op.Xor(mask, True)


def _number(x: Value) -> float | None:
    """Return the value of a scalar constant."""
    maker = x.output.producer()
    if maker is None or maker.op_type != "Constant" or x.shape:
        return None
    number: float = maker.attributes["value"].value.numpy().item()
    return number


def _is_plain_number(x: Value) -> bool:
    """Whether it is a constant, and not a negative zero."""
    number = _number(x)
    return number is not None and (number != 0 or math.copysign(1, number) > 0)


@rule("bitwise_not")
def _bitwise_not(call: OpCall, x: Value) -> Value:
    return ~x.to(torch.bool) if call.result is torch.bool else op.BitwiseNot(x)


@rule("sign sgn")
def _sign(call: OpCall, x: Value) -> Value:
    return (x > 0).to(call.dtype) - (x < 0).to(call.dtype)


def _quotient(a: Value, b: Value) -> Value:
    """Divide, so that `1 / b * c` is not made `c / b` if that rounds or broadcasts otherwise."""
    shape = a.known_shape or ()
    if any(size != 1 for size in shape) or (a.dtype.is_floating_point and not shape):
        return a / b
    return op.Neg(op.Neg(a / b))


@rule("fmod")
def _fmod(call: OpCall, a: Value, b: Value) -> Value:
    # For integers the runtime's `Mod` goes through float64, which cannot hold every int64.
    return op.Mod(a, b, fmod=1) if call.dtype.is_floating_point else a - _quotient(a, b) * b


def _overshoots(rest: Value, divisor: Value) -> Value:
    """Whether a quotient that was rounded towards zero, leaving `rest`, is above the floor."""
    return ~op.Equal(rest, 0) & op.Xor(rest < 0, divisor < 0)


@rule("remainder")
def _remainder(call: OpCall, a: Value, b: Value) -> Value:
    rest = _fmod(call, a, b)
    return op.Where(_overshoots(rest, b), rest + b, rest)


@rule("floor_divide")
def _floor_divide(call: OpCall, a: Value, b: Value) -> Value:
    rest = _fmod(call, a, b)
    quotient = (a - rest) / b - _overshoots(rest, b).to(call.dtype)
    if not call.dtype.is_floating_point:
        return quotient
    # Not the floor of `a / b`, which may round up to a whole number: 1 // 0.1 is 9.
    quotient, ratio = op.Round(quotient), a / b
    # A zero has the sign of the ratio.
    signed = op.Where(_negated(op.Equal(quotient, 0)), quotient, ratio * 0)
    return op.Where(op.Equal(b, 0), ratio, signed)


@rule("div")
def _div(call: OpCall, a: Value, b: Value, rounding: str | None = None) -> Value:
    if rounding == "floor":
        return _floor_divide(call, a, b)
    if rounding is None or not call.dtype.is_floating_point:
        return _quotient(a, b)
    return _trunc((a / b).to(call.result).to(call.dtype))


@rule("pow")
def _pow(call: OpCall, base: Value, exponent: Value) -> Value:
    known = _number(exponent)
    if call.dtype.is_floating_point:
        # Eager takes a square root here, which differs from a power at minus infinity.
        if known in (0.5, -0.5):
            return op.Sqrt(base) if known == 0.5 else op.Div(1, op.Sqrt(base))
        return op.Pow(base, exponent)
    # Integers are raised by repeated squaring, because the runtime's `Pow` goes through float64.
    bits = call.dtype.itemsize * 8 - 1 if known is None else max(int(known).bit_length(), 1)
    result, square, rest = call.scalar(1), base, abs(exponent)
    for _ in range(bits):
        result = result * op.Where(op.Equal(op.Mod(rest, 2), 1), square, 1)
        square, rest = square * square, rest / 2
    return op.Where((exponent < 0) & ~op.Equal(abs(base), 1), 0, result)


def _power_of_two(call: OpCall, count: Value) -> Value:
    known, widths = _number(count), range(call.dtype.itemsize * 8 - 1)
    if known is not None:
        if known not in widths:
            raise Unsupported("it shifts only by less than the width")
        return call.scalar(1 << int(known))
    call.refuse((count < 0) | (count > widths[-1]), "a shift that is negative or too large")
    places = op.Clip(count, 0, widths[-1]).to(torch.int64)
    return op.Gather(ints([1 << n for n in widths]), places).with_shape(count.shape).to(call.dtype)


rule("bitwise_left_shift __lshift__")(lambda call, x, count: x * _power_of_two(call, count))


@rule("bitwise_right_shift __rshift__")
def _right_shift(call: OpCall, x: Value, count: Value) -> Value:
    return _floor_divide(call, x, _power_of_two(call, count))


@rule("clamp")
def _clamp(call: OpCall, x: Value, low: Value | None, high: Value | None) -> Value:
    bounds = [None if bound is None else _number(bound) for bound in (low, high)]
    ordered = bounds[0] is not None and bounds[1] is not None and bounds[0] <= bounds[1]
    if ordered and call.dtype is not torch.int64:
        return op.Clip(x, low, high)
    x = x if low is None else _larger(call, x, low)
    return x if high is None else _smaller(call, x, high)


rule("hardtanh")(lambda call, x, low, high: _clamp(call, x, call.scalar(low), call.scalar(high)))


@rule("gelu")
def _gelu(_: OpCall, x: Value, approximate: str) -> Value:
    # The runtime fuses these steps only if they come in this order.
    if approximate == "tanh":
        curve = op.Tanh((x + op.Pow(x, 3) * 0.044715) * math.sqrt(2 / math.pi))
    else:
        curve = op.Erf(x / math.sqrt(2))
    return x * 0.5 * (curve + 1)


@rule("sigmoid")
def _sigmoid(_: OpCall, x: Value) -> Value:
    # The runtime's `Sigmoid` is exact only to 1e-7, so the logarithm of a small result is far off.
    return op.Reciprocal(op.Exp(-x) + 1)


@rule("log1p")
def _log1p(_: OpCall, x: Value) -> Value:
    # The ratio cancels the error of rounding 1 + x.
    total = x + 1
    kept = total - 1
    ratio = op.Where(op.Equal(kept, x), 1, x / kept)
    return op.Where(_negated(op.Equal(total, 1)), op.Log(total) * ratio, x)


@rule("expm1")
def _expm1(call: OpCall, x: Value) -> Value:
    series = call.scalar(1)
    for term in range(12 if call.dtype is torch.float64 else 7, 1, -1):
        series = series * (x / term) + 1
    return op.Where(abs(x) >= 0.25, op.Exp(x) - 1, x * series)


@rule("erfc")
def _erfc(call: OpCall, x: Value) -> Value:
    """From 2 on, `1 - erf(x)` would cancel, and Laplace's continued fraction converges quickly."""
    if call.dtype is torch.float64:
        raise Unsupported("it has no error function in float64")
    fraction = x
    for term in range(20, 0, -1):
        fraction = op.Div(term / 2, fraction) + x
    tail = op.Exp(-x * x) / (fraction * math.sqrt(math.pi))
    return op.Where(x < 2, op.Sub(1, op.Erf(x)), tail)


@rule("signbit")
def _signbit(_: OpCall, x: Value) -> Value:
    # Only its reciprocal shows the sign of a zero.
    return (x < 0) | (op.Reciprocal(x) < 0) if x.dtype.is_floating_point else x < 0


@rule("atan2")
def atan2(call: OpCall, y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    # Two zeros, or two infinities, have no ratio but do have an angle.
    angle = op.Atan(op.Where(op.Equal(rise, run), op.Sign(rise), rise / run))
    angle = op.Where(_signbit(call, x), op.Sub(math.pi, angle), angle)
    return angle * op.Where(_signbit(call, y), call.scalar(-1), 1)


@rule("hypot")
def hypot(_: OpCall, a: Value, b: Value) -> Value:
    large, small = op.Max(abs(a), abs(b)), op.Min(abs(a), abs(b))
    ratio = op.Where(op.Equal(large, small), 1, small / large)
    return op.Where(op.IsInf(a) | op.IsInf(b), math.inf, large * op.Sqrt(ratio * ratio + 1))
