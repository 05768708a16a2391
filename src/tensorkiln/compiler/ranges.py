"""What a graph tells of the magnitudes of its tensors, and so of which ones FP16 may not hold."""

from __future__ import annotations

import numpy as np

from tensorkiln.compiler.graph import constants, dtypes
from tensorkiln.compiler.graph.primitives import (
    Attention,
    Constant,
    Conv,
    Elementwise,
    Gather,
    Input,
    MatMul,
    Reduce,
    RowStatistic,
    RunMoment,
    Scatter,
    View,
)
from tensorkiln.compiler.graph.tensor import Graph, Tensor

_FP16 = np.finfo(np.float16)

BOUNDED = {"sigmoid", "tanh", "erf", "sin", "cos", "atan"}
_UNBOUNDED = {"exp", "expm1", "pow", "sinh", "cosh", "tan"}
_FLATTENING = {"sqrt", "log", "log1p"}
QUOTIENTS = ("div", "fast_div")
_NORM_STEPS = ("add", "mul", "max", "cast", "sqrt", *QUOTIENTS)
_LARGEST_HARMLESS_FACTOR = 64
_LONGEST_NORM = 32  # steps; without a bound, a long chain would be walked again from each of its links


def fits_fp16(weights: np.ndarray) -> bool:
    """Whether they neither overflow nor all fall below the normal range."""
    largest = _magnitude(weights)
    return largest == 0 or float(_FP16.smallest_normal) * 16 <= largest <= float(_FP16.max)


def extreme_tensors(graph: Graph) -> set[Tensor]:
    """Those that FP16 tensor cores should not read: powers, and what comes of weights far outside FP16's range."""
    huge: set[Tensor] = set()
    tiny: set[Tensor] = set()
    powers: set[Tensor] = set()
    for tensor in graph.tensors():
        function = function_of(tensor)
        if function in BOUNDED or not dtypes.is_float(tensor.dtype) or _is_normalized(tensor):
            continue
        operands = tensor.inputs[:1] if function in QUOTIENTS else tensor.inputs
        if isinstance(tensor.op, Attention):  # a weighted mean of its values, whatever the scores and masks
            operands = tensor.inputs[2:3]
        is_product = isinstance(tensor.op, Conv | MatMul)
        weights = [_magnitude(x.value) for x in operands if x.value is not None and is_product]
        if not huge.isdisjoint(operands) or any(largest > float(_FP16.max) for largest in weights):
            huge.add(tensor)
        # A tiny term is lost in any sum with an ordinary one.
        is_lost = function in ("add", "sub") and any(x not in tiny and not _is_tiny(x.value) for x in operands)
        if (not tiny.isdisjoint(operands) and not is_lost) or any(
            0 < x < float(_FP16.smallest_normal) for x in weights
        ):
            tiny.add(tensor)
        is_flattened = is_product or function in _FLATTENING or function == "pow"
        if _is_power(tensor) or not (is_flattened or powers.isdisjoint(operands)):
            powers.add(tensor)
    return huge | tiny | powers


def _is_tiny(values: np.ndarray | None) -> bool:
    return values is not None and _magnitude(values) < float(_FP16.smallest_normal)


def _is_power(tensor: Tensor) -> bool:
    match function_of(tensor), tensor.inputs:
        case "mul", (a, b):
            return a is b and function_of(a) not in BOUNDED
        case "pow", (_, exponent):
            number = constants.uniform_value(exponent)
            return number is None or number > 1
    return function_of(tensor) in ("exp", "sinh", "cosh")


def needs_range(tensor: Tensor, wide: set[Tensor]) -> bool:
    match tensor.op:
        case MatMul() | Attention():
            return tensor.op.precision in ("fp32", "tf32")
        case Input():
            return tensor.dtype not in dtypes.HALVES
        case Constant():
            return tensor.value is None or _magnitude(tensor.value) > float(_FP16.max)
        case Scatter():
            return True  # for atomics
        case Reduce("add" | "mul", window=False) | RunMoment() | RowStatistic():
            return True
        case Gather():
            return tensor.inputs[0] in wide
        case Elementwise(function) if function in BOUNDED or _is_normalized(tensor):
            return False
        case Elementwise("dequantize"):  # as a product's result; its offsets count steps, and may be large
            return False
        case Elementwise("cast") if tensor.dtype == dtypes.FLOAT16:
            return False
        case Elementwise(function) if function in _UNBOUNDED or is_cast_of_integer(tensor) or _magnifies(tensor):
            return True
    return any(operand in wide for operand in tensor.inputs)


def _is_normalized(tensor: Tensor) -> bool:
    """x / sqrt(sum(x * x)), give or take constants, or a softmax: its range is small, whatever that of x."""
    if function_of(tensor) in ("normalize", "standardize"):
        return True
    if function_of(tensor) == "mul":
        return any(_is_norm_of(x, factor, 1) for x, factor in (tensor.inputs, tensor.inputs[::-1]))
    return function_of(tensor) in QUOTIENTS and _is_norm_of(tensor.inputs[0], tensor.inputs[1], -1)


def _is_norm_of(x: Tensor, step: Tensor, power: float) -> bool:
    """Whether step ** power is one over a norm of x."""
    is_summed = False
    for _ in range(_LONGEST_NORM):
        if not isinstance(step.op, View | Reduce) and function_of(step) not in _NORM_STEPS:
            break
        varying = [operand for operand in step.inputs if not isinstance(_uncast(operand).op, Constant)]
        if len(varying) != 1:
            return (
                is_summed
                and power == -0.5
                and function_of(step) == "mul"
                and set(map(_uncast, varying)) == {_uncast(x)}
            )
        if function_of(step) in QUOTIENTS and varying[0] is step.inputs[1]:
            power = -power
        power /= 2 if function_of(step) == "sqrt" else 1
        is_summed |= isinstance(step.op, Reduce) and step.op.function == "add"
        step = varying[0]
    return is_summed and power == -1 and step is x and function_of(x) == "exp"


def _uncast(tensor: Tensor) -> Tensor:
    while function_of(tensor) == "cast" or (isinstance(tensor.op, View) and tensor.size == 1):
        tensor = tensor.inputs[0]
    return tensor


def _magnifies(tensor: Tensor) -> bool:
    """A square, a quotient, or a product with a number far from 1."""
    if function_of(tensor) not in ("mul", "div", "fast_div"):
        return False
    a, b = tensor.inputs
    factors = [_magnitude(x.value) for x in (a, b) if x.value is not None and x.value.size == 1]
    extreme = any(
        factor and not 1 / _LARGEST_HARMLESS_FACTOR**2 <= factor <= _LARGEST_HARMLESS_FACTOR for factor in factors
    )
    return extreme or a is b or (function_of(tensor) != "mul" and b.value is None)


def function_of(tensor: Tensor) -> str | None:
    return tensor.op.function if isinstance(tensor.op, Elementwise) else None


def is_cast_of_integer(tensor: Tensor) -> bool:
    return function_of(tensor) == "cast" and tensor.inputs[0].dtype.kind in "iu" and tensor.inputs[0].dtype.itemsize > 1


def _magnitude(values: np.ndarray) -> float:
    """Of the largest finite value."""
    if values.size == 0:
        return 0.0
    values = values.astype(dtypes.computed_as(values.dtype), copy=False)
    largest = max(float(values.max()), -float(values.min()))
    return largest if np.isfinite(largest) else float(np.abs(values[np.isfinite(values)]).max(initial=0))
