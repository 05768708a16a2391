"""Which type each product runs in and each tensor is stored in, so that 16 bits are safe by default.

Pointwise maths is FP32 whatever the precision. So only what is stored between kernels, and what tensor cores read,
can lose range or digits.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.compiler.graph import dtypes
from tensorkiln.compiler.graph.primitives import (
    Arrange,
    Attention,
    Concat,
    Constant,
    Conv,
    Custom,
    Elementwise,
    Gather,
    Input,
    MatMul,
    Reduce,
    Result,
    Scatter,
    View,
)
from tensorkiln.compiler.graph.tensor import Graph, Tensor
from tensorkiln.compiler.options import Options

STORED_AS = {"fp32": dtypes.FLOAT32, "tf32": dtypes.FLOAT32, "fp16": dtypes.FLOAT16, "bf16": dtypes.BFLOAT16}
_OWN_PRECISION = {dtypes.FLOAT16: "fp16", dtypes.BFLOAT16: "bf16"}
_FP16 = np.finfo(np.float16)

_BOUNDED = {"sigmoid", "tanh", "erf", "sin", "cos", "atan"}
_UNBOUNDED = {"exp", "expm1", "pow", "sinh", "cosh", "tan"}
_DISCONTINUOUS = {"floor", "ceil", "round", "rem", "equal"}
_QUOTIENTS = ("div", "fast_div")
_LARGEST_HARMLESS_FACTOR = 64


def precision_of(tensor: Tensor, options: Options) -> str:
    """Of a float tensor. Where pinned nodes were fused, the most exact pin wins."""
    pins = {options.node_precisions.get(name) for name in tensor.origins}
    return next(
        (name for name in STORED_AS if name in pins), options.precision or _OWN_PRECISION.get(tensor.dtype, "fp32")
    )


def fits_fp16(weights: np.ndarray) -> bool:
    """Whether they neither overflow nor all fall below the normal range."""
    largest = _magnitude(weights)
    return largest == 0 or float(_FP16.smallest_normal) * 16 <= largest <= float(_FP16.max)


def product_precisions(graph: Graph, options: Options) -> dict[Tensor, str]:
    """For each convolution and matrix product: FP32 where an operand is out of 16 bits' reach, else as asked."""
    counting: set[Tensor] = set()  # floats made from sizes and other integers alone, such as positions
    chosen = {}
    for tensor in graph.tensors():
        varying = [x for x in tensor.inputs if not isinstance(x.op, Constant)]
        if isinstance(tensor.op, Conv | MatMul):
            precision = getattr(tensor.op, "precision", None) or precision_of(tensor, options)
            unfit = precision == "fp16" and any(x.value is not None and not fits_fp16(x.value) for x in tensor.inputs)
            inexact = STORED_AS[precision] in dtypes.HALVES and all(x in counting for x in varying)
            chosen[tensor] = "fp32" if unfit or inexact else precision
        elif _is_cast_of_integer(tensor) or (
            varying and _function(tensor) not in _BOUNDED and all(x in counting for x in varying)
        ):
            counting.add(tensor)
    return chosen


def exact_tensors(graph: Graph) -> set[Tensor]:
    """Those that reach a step function, such as floor, with no product between: their last digit can matter."""
    exact: set[Tensor] = set()
    for tensor in reversed(graph.tensors()):
        truncates = _function(tensor) == "cast" and tensor.dtype.kind in "iu"
        if (
            truncates
            or _function(tensor) in _DISCONTINUOUS
            or isinstance(tensor.op, Custom)  # these sort, threshold and take coordinates
            or (tensor in exact and not isinstance(tensor.op, Conv | MatMul | Attention))
        ):
            exact.update(x for x in tensor.inputs if dtypes.is_float(x.dtype))
    return exact


def storage_types(graph: Graph, options: Options) -> dict[Tensor, np.dtype]:
    """The type of each tensor, should it be stored. An input's is left to the caller."""
    exact, asked = exact_tensors(graph), _operand_types(graph)
    wide: set[Tensor] = set()
    types = {}
    for tensor in graph.tensors():
        if isinstance(tensor.op, Arrange):
            types[tensor] = tensor.op.dtype
        elif isinstance(tensor.op, Result) or dtypes.computed_as(tensor.dtype) != dtypes.FLOAT32:
            types[tensor] = tensor.dtype
        elif tensor in asked and tensor not in exact and not isinstance(tensor.op, Input | Scatter):
            types[tensor] = asked[tensor]  # it has to fit there anyway
        elif tensor in exact or _needs_range(tensor, wide):
            types[tensor] = dtypes.FLOAT32
        else:
            types[tensor] = STORED_AS[precision_of(tensor, options)]
        is_weight = isinstance(tensor.op, Arrange) and tensor.inputs[0].value is not None
        if _needs_range(tensor.inputs[0], wide) if is_weight else types[tensor] == dtypes.FLOAT32:
            wide.add(tensor)
    return types


def _operand_types(graph: Graph) -> dict[Tensor, np.dtype]:
    """The types in which tensor cores will read tensors."""
    asked: dict[Tensor, np.dtype] = {}
    for tensor in reversed(graph.tensors()):
        if isinstance(tensor.op, Arrange) and tensor.op.vector_axes:
            wanted = tensor.op.dtype
        elif isinstance(tensor.op, View | Concat) and tensor in asked:
            wanted = asked[tensor]
        else:
            continue
        for operand in tensor.inputs:
            asked[operand] = wanted if asked.get(operand, wanted) == wanted else dtypes.FLOAT32
    return asked


def _needs_range(tensor: Tensor, wide: set[Tensor]) -> bool:
    match tensor.op:
        case MatMul() | Attention():
            return tensor.op.precision in ("fp32", "tf32")
        case Input():
            return tensor.dtype not in dtypes.HALVES
        case Constant():
            return tensor.value is None or _magnitude(tensor.value) > float(_FP16.max)
        case Scatter():
            return True  # for atomics
        case Reduce("add" | "mul", window=False):
            return True
        case Gather():
            return tensor.inputs[0] in wide
        case Elementwise(function) if function in _BOUNDED or _is_normalized(tensor):
            return False
        case Elementwise("cast") if tensor.dtype == dtypes.FLOAT16:
            return False
        case Elementwise(function) if function in _UNBOUNDED or _is_cast_of_integer(tensor) or _magnifies(tensor):
            return True
    return any(operand in wide for operand in tensor.inputs)


def _is_normalized(tensor: Tensor) -> bool:
    """x / sqrt(sum(x * x)), give or take constants, or a softmax: its range is small, whatever that of x."""
    if _function(tensor) == "mul":
        return any(_is_norm_of(x, factor, 1) for x, factor in (tensor.inputs, tensor.inputs[::-1]))
    return _function(tensor) in _QUOTIENTS and _is_norm_of(tensor.inputs[0], tensor.inputs[1], -1)


def _is_norm_of(x: Tensor, step: Tensor, power: float) -> bool:
    """Whether step ** power is one over a norm of x."""
    is_summed = False
    while isinstance(step.op, View | Reduce) or _function(step) in ("add", "mul", "max", "cast", "sqrt", *_QUOTIENTS):
        varying = [operand for operand in step.inputs if not isinstance(_uncast(operand).op, Constant)]
        if len(varying) != 1:
            return (
                is_summed and power == -0.5 and _function(step) == "mul" and set(map(_uncast, varying)) == {_uncast(x)}
            )
        if _function(step) in _QUOTIENTS and varying[0] is step.inputs[1]:
            power = -power
        power /= 2 if _function(step) == "sqrt" else 1
        is_summed |= isinstance(step.op, Reduce) and step.op.function == "add"
        step = varying[0]
    return is_summed and power == -1 and step is x and _function(x) == "exp"


def _uncast(tensor: Tensor) -> Tensor:
    while _function(tensor) == "cast" or (isinstance(tensor.op, View) and tensor.size == 1):
        tensor = tensor.inputs[0]
    return tensor


def _magnifies(tensor: Tensor) -> bool:
    """A square, a quotient, or a product with a number far from 1."""
    if _function(tensor) not in ("mul", "div", "fast_div"):
        return False
    a, b = tensor.inputs
    factors = [_magnitude(x.value) for x in (a, b) if x.value is not None and x.value.size == 1]
    extreme = any(
        factor and not 1 / _LARGEST_HARMLESS_FACTOR**2 <= factor <= _LARGEST_HARMLESS_FACTOR for factor in factors
    )
    return extreme or a is b or (_function(tensor) != "mul" and b.value is None)


def _function(tensor: Tensor) -> str | None:
    return tensor.op.function if isinstance(tensor.op, Elementwise) else None


def _is_cast_of_integer(tensor: Tensor) -> bool:
    return _function(tensor) == "cast" and tensor.inputs[0].dtype.kind in "iu" and tensor.inputs[0].dtype.itemsize > 1


def _magnitude(values: np.ndarray) -> float:
    """Of the largest finite value."""
    if values.size == 0:
        return 0.0
    values = values.astype(dtypes.computed_as(values.dtype), copy=False)
    largest = max(float(values.max()), -float(values.min()))
    return largest if np.isfinite(largest) else float(np.abs(values[np.isfinite(values)]).max(initial=0))
