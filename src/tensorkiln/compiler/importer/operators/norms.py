"""Normalizations. Kernels compute 16-bit floats in FP32 anyway, which is all that `stash_type` asks for."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    along,
    axes_of,
    axis_of,
    choice,
    dtype_of,
    replaced,
)
from tensorkiln.compiler.importer.operators.arithmetic import absolute, power
from tensorkiln.compiler.importer.operators.reductions import mean
from tensorkiln.compiler.importer.registry import operator
from tensorkiln.plan.sizes import Shape, Size


def _inverse_root(x: Tensor, epsilon: float) -> Tensor:
    return 1 / ops.apply("sqrt", x + epsilon)


def _standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1; its own mean; and 1 over its own standard deviation."""
    centre = mean(x, axes)
    centred = x - centre
    factor = _inverse_root(mean(centred * centred, axes), epsilon)
    return centred * factor, centre, factor


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    return ops.cast(x, dtypes.FLOAT64) if dtype_of(stash_type) == dtypes.FLOAT64 else x


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    exact = dtypes.computed_as(x.dtype)
    shape = (1, *(x.shape[1:] if not spatial else (*x.shape[1:2], *[1] * (x.rank - 2))))[: x.rank]
    running = []
    if training_mode:
        others, wide = [0, *range(2, x.rank)], ops.cast(x, exact)
        centred = wide - (own_centre := mean(wide, others))
        own = own_centre, mean(centred * centred, others)
        for old, new in zip((centre, variance), own, strict=True):
            running.append(old * momentum + ops.cast(ops.reshape(new, old.shape), old.dtype) * (1 - momentum))
        centre, variance = own
    scale, bias, centre, variance = (ops.reshape(ops.cast(v, exact), shape) for v in (scale, bias, centre, variance))
    factor = scale / ops.apply("sqrt", variance + epsilon)
    factor, shift = (ops.cast(v, x.dtype, rounding=False) for v in (factor, bias - centre * factor))
    return [x * factor + shift, *running]


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _standardized(x, range(2, x.rank), epsilon)[0] * along(scale, 1, x.rank) + along(bias, 1, x.rank)


@operator("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    grouped = ops.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = ops.cast(_standardized(_stashed(grouped, stash_type), range(2, grouped.rank), epsilon)[0], x.dtype)
    # Opset 18 has a scale and a bias per group, and later ones per channel.
    scale, bias = (ops.reshape(v, (num_groups, v.size // num_groups, *[1] * (x.rank - 2))) for v in (scale, bias))
    return ops.reshape(y * scale + bias, x.shape)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    y, *statistics = _standardized(_stashed(x, stash_type), range(axis_of(axis, x.rank), x.rank), epsilon)
    y = ops.cast(y, x.dtype) * scale
    return [y if bias is None else y + bias, *(ops.cast(each, dtype_of(stash_type)) for each in statistics)]


@operator("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    x = _stashed(x, stash_type)
    factor = _inverse_root(mean(x * x, range(axis_of(axis, x.rank), x.rank)), epsilon)
    return ops.cast(x * factor, scale.dtype) * scale


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    places = axes_of(axes or None, x.rank)
    centred = x - mean(x, places)
    return centred / (ops.apply("sqrt", mean(centred * centred, places)) + epsilon)


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    total = ops.reduce("add", absolute(x) if choice("p", p, (1, 2)) == 1 else x * x, [axis])
    norm = total if p == 1 else ops.apply("sqrt", total)
    return ops.apply("where", ops.apply("equal", norm, 0), 0, x / norm)


@operator("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    def neighbour(*index: Size) -> Shape:
        return replaced(index[:-1], 1, index[1] + index[-1] - (size - 1) // 2)

    nearby = ops.view(x, (*x.shape, size), neighbour, fill=0)
    total = ops.reshape(ops.reduce("add", nearby * nearby, [-1], window=True), x.shape)
    return x * power(total * (alpha / size) + bias, ops.constant(-beta, x.dtype))
