"""The two loss functions."""

from __future__ import annotations

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import choice, replaced
from tensorkiln.compiler.importer.operators.reductions import log_softmax
from tensorkiln.compiler.importer.operators.running import checked
from tensorkiln.compiler.importer.registry import operator


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    choice("reduction", reduction, ["none", "sum", "mean"])
    dtype, shape = dtypes.computed_as(x.dtype), replaced(x.shape, 1)
    for actual, expected in zip(labels.shape, shape, strict=True):
        ops.require_equal(actual, expected, "the sizes of the labels and of the scores")
    labels = ops.cast(ops.assume_shape(labels, shape), dtypes.INT64)
    ignored = ops.constant(False) if ignore_index is None else ops.apply("equal", labels, ignore_index)
    labels = checked(ops.apply("where", ignored, 0, labels), x.shape[1])
    batch, *others = (ops.positions(shape, axis) for axis in range(len(shape)))
    likelihood = ops.cast(ops.gather(x, [batch, labels, *others], clamp=True), dtype)
    weight = ops.constant(1, dtype) if weights is None else ops.cast(ops.gather(weights, [labels]), dtype)
    losses = ops.apply("where", ignored, 0, -likelihood * weight)
    if reduction == "none":
        return ops.cast(losses, x.dtype)
    total = ops.reduce("add", losses, range(len(shape)))
    if reduction == "mean":
        counted = ops.broadcast_to(ops.apply("where", ignored, 0, weight), shape)
        total = total / ops.reduce("add", counted, range(len(shape)))
    return ops.cast(ops.reshape(total, ()), x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Tensor]:
    logs = log_softmax(scores, [1])
    return [negative_log_likelihood(logs, labels, weights, ignore_index=ignore_index, reduction=reduction), logs]
