"""The elementwise functions: one line each, with its Triton form and its NumPy twin for constants."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.plan import sizes
from tensorkiln.plan.images import TABLE_FIELDS
from tensorkiln.plan.sizes import Size


@dataclass(frozen=True)
class Function:
    triton: str  # operands are {0}, {1}, ...; {type} is the result's; `maths` is kernels.device.maths
    numpy: Callable[..., Any]
    on_sizes: Callable[..., Size | None] | None = None  # None from it: not known before run time
    cost: int = 1
    compares: bool = False
    gives: str | None = None  # the type of its result, where its operands are tensors of several


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _unless_negative(operator: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size | None]:
    """Sizes round down and tensors toward zero, which agree only here."""
    return lambda a, b: operator(a, b) if sizes.lowest(a) >= 0 and sizes.lowest(b) >= 0 and b != 0 else None


def _less(a: Size, b: Size) -> int | None:
    return 1 if sizes.known_le(a + 1, b) else 0 if sizes.known_le(b, a) else None


def _equal(a: Size, b: Size) -> int | None:
    return 1 if a == b else 0 if _less(a, b) or _less(b, a) else None


def _library(name: str, twin: Callable[..., Any], operands: str = "{0}") -> Function:
    return Function(f"maths.{name}({operands})", twin, cost=8)


_erf = np.vectorize(math.erf, otypes=[float])


def _never(*_: Any) -> Any:
    raise AssertionError("this function is never folded")


_IMAGE_OPERANDS = ", ".join(f"{{{place}}}" for place in range(len(TABLE_FIELDS) + 7))

FUNCTIONS: dict[str, Function] = {
    "add": Function("{0} + {1}", np.add, lambda a, b: a + b),
    "sub": Function("{0} - {1}", np.subtract, lambda a, b: a - b),
    "mul": Function("{0} * {1}", np.multiply, lambda a, b: a * b),
    # Integers divide toward zero, and a remainder has the dividend's sign, as in C.
    "div": Function("maths.divide({0}, {1})", _divide, _unless_negative(lambda a, b: a // b), cost=3),
    "fast_div": Function("{0} / {1}", np.divide, cost=2),  # of floats, to within two units in the last place
    "rem": Function("maths.remainder({0}, {1})", np.fmod, _unless_negative(lambda a, b: a % b), cost=8),
    "max": Function("maths.maximum({0}, {1})", np.maximum, sizes.maximum),
    "min": Function("maths.minimum({0}, {1})", np.minimum, sizes.minimum),
    "abs": Function("tl.abs({0})", np.abs, lambda a: sizes.maximum(a, -a)),
    "less": Function("{0} < {1}", np.less, _less, compares=True),
    "less_equal": Function("{0} <= {1}", np.less_equal, lambda a, b: _less(a, b + 1), compares=True),
    "equal": Function("{0} == {1}", np.equal, _equal, compares=True),
    "and": Function("{0} & {1}", np.bitwise_and),
    "or": Function("{0} | {1}", np.bitwise_or),
    "xor": Function("{0} ^ {1}", np.bitwise_xor),
    "shift_left": Function("{0} << {1}", np.left_shift),
    "shift_right": Function("{0} >> {1}", np.right_shift),
    "where": Function("tl.where({0}, {1}, {2})", np.where, lambda c, a, b: a if c else b),
    "cast": Function("maths.cast({0}, {type})", lambda a: a, lambda a: a),
    # See `levels`, which makes these. They are never folded.
    "quantize": Function("maths.nearest_int8({0} * {1} + {2})", _never, cost=2),
    "dequantize": Function("maths.dequantize({0}, {1}, {2})", _never),
    "rebase": Function("({0}.to(tl.uint8) ^ 128).to({type})", _never),
    # Of folded norms, whose results have a small range: by a row's factor, and less its mean in one instruction.
    "normalize": Function("{0} * {1}", _never),
    "standardize": Function("{0} * {1} - {2} * {1}", _never),
    "floor": Function("tl.floor({0})", np.floor),
    "ceil": Function("tl.ceil({0})", np.ceil),
    "round": Function("maths.rint({0})", np.rint),  # halves go to the even neighbour
    "sqrt": Function("maths.sqrt({0})", np.sqrt, cost=4),
    "exp": Function("maths.exp({0})", np.exp, cost=4),
    "sigmoid": Function("maths.sigmoid({0})", lambda a: 1 / (1 + np.exp(-a)), cost=6),
    # For results that are rounded to 16 bits.
    "fast_silu": Function("maths.fast_silu({0}, 1.0)", lambda a: a / (1 + np.exp(-a)), cost=4),
    "fast_quick_gelu": Function("maths.fast_silu({0}, 1.702)", lambda a: a / (1 + np.exp(-1.702 * a)), cost=4),
    "fast_gelu": Function("maths.fast_gelu({0})", lambda a: a / 2 * (1 + _erf(a / math.sqrt(2))), cost=8),
    "fast_tanh_gelu": Function(
        "maths.fast_tanh_gelu({0})",
        lambda a: a / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))),
        cost=6,
    ),
    "pow": _library("pow", np.power, "{0}, {1}"),  # of floats
    "erf": _library("erf", _erf),
    **{name: _library(name, getattr(np, name)) for name in ("log", "log1p", "expm1")},
    **{name: _library(name, getattr(np, name)) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{
        f"a{name}": _library(f"a{name}", getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    # See compiler.images. It counts as cheap, so that the copy for the first layer takes it in.
    **{
        f"sample {method} {order}": Function(
            f"maths.sample_image({_IMAGE_OPERANDS}, {method!r}, {order!r})", _never, gives="float32"
        )
        for method in ("opencv", "bilinear", "bicubic")
        for order in ("rgb", "bgr", "gray")
    },
}
