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
    Input,
    MatMul,
    Result,
    Scatter,
    View,
)
from tensorkiln.compiler.graph.tensor import Graph, Tensor
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.ranges import BOUNDED, extreme_tensors, fits_fp16, function_of, is_cast_of_integer, needs_range
from tensorkiln.plan import sizes

STORED_AS = {"fp32": dtypes.FLOAT32, "tf32": dtypes.FLOAT32, "fp16": dtypes.FLOAT16, "bf16": dtypes.BFLOAT16}
EIGHT_BITS = {dtypes.INT8: "int8", dtypes.FLOAT8: "fp8"}
_OWN_PRECISION = {dtypes.FLOAT16: "fp16", dtypes.BFLOAT16: "bf16"}
_DISCONTINUOUS = {"floor", "ceil", "round", "rem", "equal"}
_NARROW_CHANNELS = 32
_LARGE_BIAS = 4  # as a root mean square; what a norm gives is about 1


def precision_of(tensor: Tensor, options: Options) -> str:
    """Of a float tensor. Where pinned nodes were fused, the most exact pin wins."""
    pins = {options.node_precisions.get(name) for name in tensor.origins}
    return next(
        (name for name in STORED_AS if name in pins), options.precision or _OWN_PRECISION.get(tensor.dtype, "fp32")
    )


def product_precisions(graph: Graph, options: Options) -> dict[Tensor, str]:
    """For each convolution and matrix product: FP32 where an operand is out of 16 bits' reach, else as asked."""
    counting: set[Tensor] = set()  # floats made from sizes and other integers alone, such as positions
    chosen, extreme, cancelling = {}, extreme_tensors(graph), _cancelling_convs(graph, options)
    for tensor in graph.tensors():
        varying = [x for x in tensor.inputs if not isinstance(x.op, Constant)]
        if isinstance(tensor.op, Conv | MatMul) and tensor.inputs[0].dtype.itemsize < tensor.dtype.itemsize // 2:
            chosen[tensor] = EIGHT_BITS[tensor.inputs[0].dtype]
        elif isinstance(tensor.op, Conv | MatMul):
            precision = getattr(tensor.op, "precision", None) or precision_of(tensor, options)
            unfit = precision == "fp16" and any(
                x in extreme if x.value is None else not fits_fp16(x.value) for x in tensor.inputs
            )
            inexact = STORED_AS[precision] in dtypes.HALVES and (
                tensor in cancelling or all(x in counting for x in varying)
            )
            chosen[tensor] = "fp32" if unfit or inexact else precision
        elif is_cast_of_integer(tensor) or (
            varying and function_of(tensor) not in BOUNDED and all(x in counting for x in varying)
        ):
            counting.add(tensor)
    return chosen


def _cancelling_convs(graph: Graph, options: Options) -> set[Tensor]:
    """Narrow 1x1 convolutions whose sums a large bias cancels, as a BatchNorm's does after channels that barely vary.

    The rounding errors of the sums are left whole. With so few channels, FP32 costs little.
    """
    found = set()
    for tensor in graph.tensors():
        for conv, bias in (tensor.inputs, tensor.inputs[::-1]) if function_of(tensor) == "add" else ():
            if not isinstance(conv.op, Conv) or bias.value is None or not bias.value.size or conv.op.groups > 1:
                continue
            _, depth, *taps = conv.inputs[-1].shape
            is_narrow = set(taps) == {1} and sizes.highest(depth) <= _NARROW_CHANNELS
            is_pinned = any(name in options.node_precisions for name in conv.origins)
            if is_narrow and not is_pinned and np.square(bias.value.astype(float)).mean() > _LARGE_BIAS**2:
                found.add(conv)
    return found


def exact_tensors(graph: Graph) -> set[Tensor]:
    """Those that reach a step function, such as floor, with no product between: their last digit can matter."""
    exact: set[Tensor] = set()
    for tensor in reversed(graph.tensors()):
        truncates = function_of(tensor) == "cast" and tensor.dtype.kind in "iu"
        if (
            truncates
            or function_of(tensor) in _DISCONTINUOUS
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
        elif tensor in exact or needs_range(tensor, wide):
            types[tensor] = dtypes.FLOAT32
        else:
            types[tensor] = STORED_AS[precision_of(tensor, options)]
        is_weight = isinstance(tensor.op, Arrange) and tensor.inputs[0].value is not None
        if needs_range(tensor.inputs[0], wide) if is_weight else types[tensor] == dtypes.FLOAT32:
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
