"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

from functools import partial, reduce

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import choice, full
from tensorkiln.compiler.importer.registry import operator

# Powers up to this one are products.
_MULTIPLIED_POWERS = 8


def of_reals(function: str, x: Tensor) -> Tensor:
    """A function that exists for floats only. Integers go through doubles, and are cut toward zero."""
    if dtypes.is_float(x.dtype):
        return ops.apply(function, x)
    return ops.cast(ops.apply(function, ops.cast(x, dtypes.FLOAT64)), x.dtype)


def _binary(function: str, a: Tensor, b: Tensor) -> Tensor:
    return ops.apply(function, a, b)


for _name in ("Floor", "Ceil", "Round", "Sqrt", "Exp", "Expm1", "Log1p", "Erf", "Sigmoid"):
    operator(_name)(partial(of_reals, _name.lower()))
for _name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh"):
    operator(_name)(partial(of_reals, _name.lower()))
    operator(f"A{_name.lower()}")(partial(of_reals, f"a{_name.lower()}"))
for _name in ("Add", "Sub", "Mul", "Div", "Less", "Equal"):
    operator(_name)(partial(_binary, _name.lower()))
for _name in ("And", "Or", "Xor"):
    operator(_name, f"Bitwise{_name}")(partial(_binary, _name.lower()))
operator("LessOrEqual")(partial(_binary, "less_equal"))


@operator("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@operator("Not")
def logical_not(x: Tensor) -> Tensor:
    return x ^ True


@operator("BitwiseNot")
def bitwise_not(x: Tensor) -> Tensor:
    return x ^ ~x.dtype.type(0)


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    chosen = ops.apply("where", condition, x, y)
    # A guard that never acts, as after a softmax whose mask is constant, would hide the pattern around it.
    always = ops.uniform_value(condition)
    return chosen if always is None or chosen.value is not None else ops.broadcast_to(x if always else y, chosen.shape)


@operator("Neg")
def negative(x: Tensor) -> Tensor:
    return -x


@operator("Abs")
def absolute(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "u" else ops.apply("abs", x)


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    unless_positive = x if x.dtype.kind == "u" else ops.apply("where", x < 0, -1, x)
    return ops.apply("where", x > 0, 1, unless_positive)


@operator("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return logical_not(ops.apply("equal", x, x))


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return ops.apply("equal", absolute(x), float("inf"))
    if detect_negative or detect_positive:
        return ops.apply("equal", x, float("inf" if detect_positive else "-inf"))
    return full(x.shape, False, dtypes.BOOL)


@operator("Max")
def maximum(*operands: Tensor) -> Tensor:
    return reduce(partial(ops.apply, "max"), operands)


@operator("Min")
def minimum(*operands: Tensor) -> Tensor:
    return reduce(partial(ops.apply, "min"), operands)


@operator("Sum")
def total(*operands: Tensor) -> Tensor:
    return reduce(partial(ops.apply, "add"), operands)


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return total(*operands) / len(operands)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    dividend, divisor = ops.host_value(a), b.value
    if not fmod and dividend is not None and dividend.dtype == object and divisor is not None and divisor.all():
        return ops.constant(dividend % divisor.astype(object), a.dtype)  # sizes round down too
    rest = ops.apply("rem", a, b)
    if fmod or a.dtype.kind == "u":
        return rest
    wrong_sign = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return ops.apply("where", wrong_sign, rest + b, rest)


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    function = f"shift_{choice('direction', direction, ('LEFT', 'RIGHT')).lower()}"
    last = x.dtype.itemsize * 8 - 1
    # Hardware is free in what it gives for a shift by the whole width or more.
    in_range = (amount >= 0) & (amount <= last)
    shifted = ops.apply(function, x, ops.apply("where", in_range, amount, last))
    return shifted if direction == "RIGHT" and x.dtype.kind == "i" else ops.apply("where", in_range, shifted, 0)


@operator("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    exponent = ops.uniform_value(y)
    if exponent is not None and (result := constant_power(x, exponent)) is not None:
        return ops.broadcast_to(result, y.shape)
    if dtypes.is_float(x.dtype):
        exact = x.dtype if y.dtype == x.dtype else dtypes.computed_as(x.dtype)
        return ops.cast(ops.apply("pow", ops.cast(x, exact), ops.cast(y, exact)), x.dtype)
    if dtypes.is_float(y.dtype):
        return ops.cast(ops.apply("pow", ops.cast(x, dtypes.FLOAT64), ops.cast(y, dtypes.FLOAT64)), x.dtype)
    return _integer_power(x, ops.cast(y, dtypes.INT64))


def constant_power(x: Tensor, exponent: float) -> Tensor | None:
    """x ** exponent from products and a square root, where those will do."""
    if not 0 < abs(exponent) <= _MULTIPLIED_POWERS or not (dtypes.is_float(x.dtype) or exponent in range(1, 9)):
        return None
    if exponent < 0:
        inverse = constant_power(x, -exponent)
        return inverse and 1 / inverse
    if exponent in (0.5, 1):
        return x if exponent == 1 else ops.apply("sqrt", x)
    if exponent % 1:
        return None
    half = constant_power(x, exponent // 2)
    assert half is not None
    return half * half * x if exponent % 2 else half * half


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    """By squaring, which is exact. Only 0, 1 and -1 have a power past the 63rd, or a negative one, that fits."""
    result, square = ops.constant(1, x.dtype), x
    for bit in range(6):
        result = ops.apply("where", (exponent & (1 << bit)) > 0, result * square, result)
        square = square * square
    vanishes = ((exponent < 0) & (absolute(x) > 1)) | ((exponent > 0) & ops.apply("equal", x, 0))
    return ops.apply("where", vanishes, 0, result)
