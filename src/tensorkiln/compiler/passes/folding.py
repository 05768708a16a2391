"""Rewrites that move work into the weights of convolutions and matrix products."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.compiler import precision, ranges
from tensorkiln.compiler.graph import indexing, ops
from tensorkiln.compiler.graph.primitives import Concat, Conv, Elementwise, MatMul, View
from tensorkiln.compiler.graph.tensor import Graph, Tensor, origins_of, scope
from tensorkiln.compiler.options import Options
from tensorkiln.plan import sizes

_MERGED_CHANNELS = 32  # no step of the kernel's loop may straddle two inputs


@dataclass(frozen=True)
class Linear:
    """`product + bias`, with constant weights and bias, where nothing else reads the steps between."""

    product: Tensor
    bias: Tensor | None = None

    @property
    def channel_axis(self) -> int:
        return 1 if isinstance(self.product.op, Conv) else self.product.rank - 1

    def is_per_channel(self, constant: Tensor) -> bool:
        channels = self.product.shape[self.channel_axis]
        allowed = [(1, channels) if axis == self.channel_axis else (1,) for axis in range(constant.rank)]
        return constant.value is not None and all(
            extent in each for extent, each in zip(constant.shape, allowed, strict=True)
        )


def as_linear(tensor: Tensor) -> Linear | None:
    if isinstance(tensor.op, Conv | MatMul) and tensor.inputs[-1].value is not None:
        return Linear(tensor)
    if tensor.op == Elementwise("add"):
        for product, bias in (tensor.inputs, tensor.inputs[::-1]):
            if isinstance(product.op, Conv | MatMul) and (linear := as_linear(product)) and linear.is_per_channel(bias):
                return Linear(product, bias)
    return None


class SoleReaders:
    """Finds the Linear behind an operand, if no other reader needs any of it."""

    def __init__(self, graph: Graph) -> None:
        self._users = graph.users()
        self._shared: set[Tensor] = set()

    def note(self, new: Tensor, original: Tensor) -> Tensor:
        if len(self._users[original]) > 1:
            self._shared.add(new)
        return new

    def linear(self, operand: Tensor) -> Linear | None:
        linear = as_linear(operand)
        return linear if linear and self._shared.isdisjoint((operand, linear.product)) else None


def fold_scales(graph: Graph, options: Options) -> Graph:
    """(w·x + b) * s + c = (w*s)·x + (b*s + c), for s and c per channel: BatchNorm, and Gemm's alpha."""
    readers = SoleReaders(graph)

    def fold(tensor: Tensor) -> Tensor | None:
        if tensor.op not in (Elementwise("add"), Elementwise("mul")):
            return None
        for operand, constant in (tensor.inputs, tensor.inputs[::-1]):
            linear = readers.linear(operand)
            if not linear or not linear.is_per_channel(constant) or not _alike(tensor, linear.product, options):
                continue
            with scope(origins=origins_of([linear.product, operand, tensor])):
                if tensor.op == Elementwise("mul"):
                    return _scaled(linear, constant, options)
                return linear.product + (linear.bias + constant) if linear.bias else None
        return None

    return graph.rewritten(lambda tensor, original: readers.note(fold(tensor) or tensor, original))


def _alike(a: Tensor, b: Tensor, options: Options) -> bool:
    return precision.precision_of(a, options) == precision.precision_of(b, options)


def _scaled(linear: Linear, scale: Tensor, options: Options) -> Tensor | None:
    product = linear.product
    x, weights = product.inputs
    if weights.dtype != product.dtype:  # 8-bit levels
        return None
    scaled = weights * (ops.move_axis(scale, 1, 0) if isinstance(product.op, Conv) else scale)
    if scaled.value is None or not np.isfinite(scale.value).all():  # type: ignore[arg-type]
        return None
    if precision.precision_of(product, options) == "fp16" and not ranges.fits_fp16(scaled.value):
        return None
    result = Tensor(product.op, (x, scaled), product.shape, product.dtype)
    return result + linear.bias * scale if linear.bias else result


def merge_summed_convs(graph: Graph, options: Options) -> Graph:
    """w·x + v·y = [w v]·[x; y]: a 1x1 shortcut becomes more depth in the block's last conv, and is never stored."""
    readers = SoleReaders(graph)

    def merge(tensor: Tensor) -> Tensor | None:
        if tensor.op != Elementwise("add") or tensor.inputs[0] is tensor.inputs[1]:
            return None
        sides = [side for x in tensor.inputs if (side := readers.linear(x)) and _is_pointwise(side.product, tensor)]
        if len(sides) < 2 or not _alike(sides[0].product, sides[1].product, options):
            return None
        convs = [side.product for side in sides]
        with scope(origins=origins_of([*convs, *tensor.inputs, tensor])):
            inputs = [_strided(x, conv) for conv in convs for x in conv.inputs[:-1]]
            weights = ops.concat([conv.inputs[-1] for conv in convs], 1)
            op = replace(convs[0].op, strides=(1,) * (tensor.rank - 2))  # type: ignore[type-var]
            result = Tensor(op, (*inputs, weights), tensor.shape, tensor.dtype)
            biases = [side.bias for side in sides if side.bias]
            return result + sum(biases[1:], biases[0]) if biases else result

    return graph.rewritten(lambda tensor, original: readers.note(merge(tensor) or tensor, original))


def read_parts_in_place(graph: Graph, options: Options) -> Graph:
    """A 1x1 conv reads a concat's parts where they are, if one would need a copy, as an upsampling does."""

    def rule(tensor: Tensor, _: Tensor) -> Tensor | None:
        if not isinstance(tensor.op, Conv) or len(tensor.inputs) != 2 or tensor.inputs[0].op != Concat(1):
            return None
        joined, weights = tensor.inputs
        is_enlarged = any(
            isinstance(x.op, View) and sizes.typical(x.size) > sizes.typical(x.inputs[0].size) for x in joined.inputs
        )
        parted = Tensor(tensor.op, (*joined.inputs, weights), tensor.shape, tensor.dtype, origins_of([joined, tensor]))
        return parted if is_enlarged and len(joined.inputs) == 2 and _is_pointwise(parted, tensor) else None

    return graph.rewritten(rule)


def _is_pointwise(conv: Tensor, total: Tensor) -> bool:
    """A 1x1 convolution that reads no padding."""
    if (
        not isinstance(conv.op, Conv)
        or conv.op.groups != 1
        or conv.shape != total.shape
        or conv.dtype != conv.inputs[0].dtype
    ):
        return False
    *inputs, weights = conv.inputs
    space = tuple(
        (extent - 1) // stride + 1 for extent, stride in zip(inputs[0].shape[2:], conv.op.strides, strict=True)
    )
    is_plain = set(weights.shape[2:]) == {1} and set(conv.op.pads) == {0} and space == conv.shape[2:]
    # A padded operand would need a mask of its own.
    return is_plain and all(x.shape[1] % _MERGED_CHANNELS == 0 and not _is_padded(x) for x in inputs)


def _is_padded(x: Tensor) -> bool:
    return bool(indexing.through_views(x, ops.axes(x.shape))[2])


def _strided(x: Tensor, conv: Tensor) -> Tensor:
    assert isinstance(conv.op, Conv)
    steps = (1, 1, *conv.op.strides)
    return ops.view(
        x, (*x.shape[:2], *conv.shape[2:]), lambda *index: [at * step for at, step in zip(index, steps, strict=True)]
    )
