"""Turns Q/DQ into 8-bit tensors and products. Whatever is not recognised keeps its meaning, in floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensorkiln.compiler import precision
from tensorkiln.compiler.graph import dtypes, levels, ops
from tensorkiln.compiler.graph.primitives import Arrange, Concat, Conv, Elementwise, MatMul, Reduce, View
from tensorkiln.compiler.graph.tensor import Graph, Tensor, ancestors, origins_of, scope
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.passes.folding import Linear
from tensorkiln.compiler.passes.patterns import operands_of, scaled, uncast, with_number
from tensorkiln.compiler.passes.simplify import share_repeats, simplify
from tensorkiln.compiler.passes.weight_levels import recover_levels
from tensorkiln.plan import sizes
from tensorkiln.plan.targets import FIRST_FP8_ARCH

Dequantized = tuple[Tensor, float, float]  # levels, zero point, scale
_LOWEST = -128
# Below this depth, or with rows that don't start on 8 bytes, a product is faster in 16 bits.
_SHALLOWEST, _ALIGNED_CHANNELS = 16, 8


def recognise_levels(graph: Graph, options: Options) -> Graph:
    """One function for each per-tensor Q and DQ, with each Q as early as it can be."""
    rounded: set[Tensor] = set()  # to 16 bits or in a product's sums, so that how a tie falls is chance anyway

    def rule(tensor: Tensor, original: Tensor) -> Tensor | None:
        is_narrowed = precision.STORED_AS[precision.precision_of(original, options)] in dtypes.HALVES
        if is_narrowed or isinstance(original.op, Conv | MatMul) or any(x in rounded for x in original.inputs):
            rounded.add(original)
        if original in rounded and (found := _as_quantize(tensor)):
            with scope(origins=_origins_between(tensor, found[0])):
                result = _quantized(*found)
                return levels.rebased(result) if tensor.dtype == dtypes.UINT8 else result
        return _as_dequantize(tensor)

    if not any(map(_is_narrow, graph.tensors())):
        return graph
    # Halves that are rounded alike are slices of one tensor again, and a concat can take it whole.
    return simplify(share_repeats(graph.rewritten(rule), options), options)


def _is_narrow(x: Tensor) -> bool:
    return x.dtype in (dtypes.INT8, dtypes.UINT8, dtypes.FLOAT8)


def _origins_between(last: Tensor, source: Tensor) -> tuple[str, ...]:
    return origins_of(x for x in ancestors([last], lambda x: x is source) if x is not source and x.inputs)


def _as_quantize(tensor: Tensor) -> Dequantized | None:
    """(x, factor, signed zero point), if `tensor` is cast(clip(round(x * factor) + zero))."""
    if tensor.dtype not in (dtypes.INT8, dtypes.UINT8) or not operands_of(tensor, "cast"):
        return None
    high = with_number(tensor.inputs[0], "min")
    low = high and with_number(high[0], "max")
    if not high or not low or (low[1], high[1]) != dtypes.limits(tensor.dtype):
        return None
    steps, zero = with_number(low[0], "add") or (low[0], 0)
    if not operands_of(steps, "round") or steps.dtype != dtypes.FLOAT32 or zero != round(zero):
        return None
    x, factor = scaled(steps.inputs[0]) or (steps.inputs[0], 1)
    return (uncast(x), factor, zero + _LOWEST - low[1]) if 0 < factor < 1e30 else None


def _as_dequantize(tensor: Tensor) -> Tensor | None:
    """If `tensor` is (cast(levels) - zero) * scale."""
    if tensor.dtype != dtypes.FLOAT32 or not (found := with_number(tensor, "mul")):
        return None
    real, zero = with_number(found[0], "sub") or (found[0], 0)
    if not operands_of(real, "cast") or not _is_narrow(source := real.inputs[0]) or abs(zero) > 255 or zero % 1:
        return None
    with scope(origins=_origins_between(tensor, source)):
        if source.dtype == dtypes.UINT8:
            source, zero = levels.rebased(source), zero - levels.UNSIGNED_OFFSET
        return levels.dequantize(source, zero, found[1], tensor.dtype)


def _quantized(x: Tensor, factor: float, zero: float) -> Tensor:
    """Rounding keeps order, so it can come before whatever only moves or picks elements."""
    found = _dequantized(x)
    if (
        found
        and found[0].dtype == dtypes.INT8
        and found[1] == zero
        and math.isclose(found[2] * factor, 1, rel_tol=1e-6)
    ):
        return found[0]
    with scope(origins=x.origins):
        if isinstance(x.op, Concat):
            return ops.concat([_quantized(uncast(part), factor, zero) for part in x.inputs], x.op.axis)
        # Also before a split in halves: in 8 bits the whole is no larger than a half in 16.
        if isinstance(x.op, View) and sizes.typical(x.inputs[0].size) <= 2 * sizes.typical(x.size):
            fill = np.clip(np.rint(x.op.fill * factor + zero), _LOWEST, -_LOWEST - 1).item()
            inner = _quantized(uncast(x.inputs[0]), factor, zero)
            return Tensor(replace(x.op, fill=fill if x.op.bounds else 0), (inner,), x.shape, dtypes.INT8)
        if isinstance(x.op, Reduce) and x.op.function == "max" and x.op.window:
            return Tensor(x.op, (_quantized(x.inputs[0], factor, zero),), x.shape, dtypes.INT8)
    if zero == _LOWEST and (relu := with_number(x, "max")) and relu[1] == 0:  # saturating does the same
        result = levels.quantize(relu[0], factor, zero)
        return replace(result, origins=origins_of([x, result]))
    return levels.quantize(x, factor, zero)


def _dequantized(x: Tensor) -> Dequantized | None:
    x = uncast(x)
    if isinstance(x.op, View) and not x.op.fill and (found := _dequantized(x.inputs[0])):
        source, zero, scale = found
        return (
            Tensor(replace(x.op, fill=zero if x.op.bounds else 0), (source,), x.shape, source.dtype, x.origins),
            zero,
            scale,
        )
    if operands := operands_of(x, "dequantize"):
        zero, scale = map(ops.uniform_value, operands[1:])
        return (operands[0], zero, scale) if _is_narrow(operands[0]) and None not in (zero, scale) else None
    return None


def multiply_levels(graph: Graph, options: Options) -> Graph:
    """Products of dequantized tensors, as products of their levels."""
    users = graph.users()
    with_bias: dict[Tensor, tuple[Tensor, Callable[[np.ndarray], Tensor]]] = {}

    def rule(tensor: Tensor, original: Tensor) -> Tensor | None:
        if isinstance(tensor.op, Conv | MatMul) and (make := _in_levels(tensor, options)):
            result = make(np.zeros(1))
            if len(users[original]) == 1:
                with_bias[result] = tensor, make
            return result
        for x, bias in (tensor.inputs, tensor.inputs[::-1]) if tensor.op == Elementwise("add") else ():
            if x in with_bias and bias.value is not None and Linear(with_bias[x][0]).is_per_channel(bias):
                with scope(origins=origins_of([x, tensor])):
                    return with_bias[x][1](bias.value.reshape(-1))
        return None

    return graph.rewritten(rule) if any(_is_narrow(x) for x in users) else graph


def load_scales(graph: Graph, options: Options) -> Graph:
    """Written into the source, each layer's own scales would make it a kernel of its own to compile and time."""

    def loaded(x: Tensor) -> Tensor:
        if ops.uniform_value(x) in (None, 0, _LOWEST):
            return x
        return Tensor(Arrange(tuple(range(x.rank)), x.dtype), (x,), x.shape, x.dtype)

    def rule(tensor: Tensor, _: Tensor) -> Tensor | None:
        operands = operands_of(tensor, "quantize") or operands_of(tensor, "dequantize")
        return replace(tensor, inputs=(operands[0], *map(loaded, operands[1:]))) if operands else None

    return graph.rewritten(rule) if any(map(_is_narrow, graph.tensors())) else graph


def _in_levels(like: Tensor, options: Options) -> Callable[[np.ndarray], Tensor] | None:
    """What makes the product in 8 bits, given its bias."""
    weights, found = like.inputs[-1], _dequantized(like.inputs[0])
    is_pinned = any(options.node_precisions.get(name) in precision.STORED_AS for name in like.origins)
    if not found or weights.value is None or is_pinned or not _pays(like):
        return None
    source, zero, scale = found
    if not _LOWEST <= zero < -_LOWEST:  # it could not stand in the padding
        return None
    if source.dtype == dtypes.FLOAT8 and (zero != 0 or 0 < options.target.arch < FIRST_FP8_ARCH):
        return None
    axis = 0 if isinstance(like.op, Conv) else weights.rank - 1
    if scale == 0 or not (recovered := recover_levels(weights.value, axis, source.dtype)):
        return None
    channels = [-1 if n == Linear(like).channel_axis else 1 for n in range(like.rank)]
    steps, scales = recovered[0], recovered[1].astype(np.float64).reshape(channels) * scale
    excess = zero * levels.weight_sums(like, steps) if zero else 0

    def make(bias: np.ndarray) -> Tensor:
        offsets = excess - bias.astype(np.float64).reshape(channels) / scales
        return levels.dequantize(levels.product(like, source, ops.constant(steps), zero), offsets, scales, like.dtype)

    return make


def _is_stem(like: Tensor) -> bool:
    return (
        isinstance(like.op, Conv) and like.op.groups == 1 and sizes.highest(like.inputs[1].shape[1]) < _ALIGNED_CHANNELS
    )


def _pays(like: Tensor) -> bool:
    weights = like.inputs[-1]
    if isinstance(like.op, MatMul):
        channels = depth = sizes.highest(weights.shape[-2])
    else:
        channels, depth = sizes.highest(weights.shape[1]), sizes.highest(sizes.product(weights.shape[1:]))
    return depth >= _SHALLOWEST and (channels % _ALIGNED_CHANNELS == 0 or _is_stem(like))
