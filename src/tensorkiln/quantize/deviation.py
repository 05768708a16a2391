"""Which tensors the guard compares, and how far they are from FP32's."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from tensorkiln.network import graphs
from tensorkiln.quantize.editing import is_op, name_of

# A tiny change before one of these can reorder or resize all that follows, so only their inputs can be compared.
_CHOOSERS = ("ArgMax", "ArgMin", "Compress", "Hardmax", "NonMaxSuppression", "NonZero", "TopK", "Unique")
# Channels are apart if the largest values of one group are this many times those of the next.
_GAP = 8
# With fewer values in a channel, it may be small, or lie between 0 and 1, by chance.
_VALUES_FOR_A_GAP = 2
_VALUES_FOR_A_PROBABILITY = 32
_NOISE = 1e-6
# A classifier's answer survives while the order of its scores does. A map of scores is cut at a threshold, so each
# error near it loses a detection or a pixel.
_WEIGHT_OF_A_SCORE_MAP = 2


def watched_tensors(model: ir.Model, layers: Collection[str]) -> tuple[list[str], set[str]]:
    """The float tensors that the outputs are, or are chosen from. And the nodes after a choice, which go unchecked."""
    typed = model.clone()
    graphs.infer_shapes(typed)
    affected: set[ir.Value | None] = set()
    after_choice: set[ir.Value | None] = set()
    unchecked: set[str] = set()
    ends: list[ir.Value | None] = list(typed.graph.outputs)

    for node in typed.graph:
        inputs = _all_inputs(node)
        if not after_choice.isdisjoint(inputs) or (_chooses(node) and not affected.isdisjoint(inputs)):
            after_choice.update(node.outputs)
            unchecked.add(name_of(node))
            ends += inputs
        elif node.name in layers or (not affected.isdisjoint(inputs) and not is_op(node, "Shape", "Size")):
            affected.update(node.outputs)

    watched: dict[str, None] = {}
    while ends:
        value = ends.pop(0)
        if value in affected and value is not None and (producer := value.producer()) is not None:
            affected.remove(value)
            if value.dtype is None or (isinstance(value.type, ir.TensorType) and value.dtype.is_floating_point()):
                watched[name_of(value)] = None
            else:
                ends += _all_inputs(producer)
    return list(watched), unchecked


def _all_inputs(node: ir.Node) -> list[ir.Value | None]:
    return [value for inner in ir.traversal.RecursiveGraphIterator([node]) for value in inner.inputs]  # type: ignore[arg-type]


def _chooses(node: ir.Node) -> bool:
    """A custom operator counts if it gives more than floats, as one that suppresses boxes does."""
    if is_op(node, node.op_type):
        return node.op_type in _CHOOSERS
    return any(value.dtype is None or not value.dtype.is_floating_point() for value in node.outputs)


def deviation(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest relative error of one output or of any part of it, given both in batches."""
    if any(ours.shape != theirs.shape for ours, theirs in zip(actual, expected, strict=True)):
        return math.inf
    worst = _relative_error(*(np.concatenate([batch.reshape(-1) for batch in side]) for side in (actual, expected)))
    is_map = all(sum(size > 1 for size in batch.shape[1:]) > 1 for batch in expected)
    for axis in range(1, min(batch.ndim for batch in expected)):
        if len({batch.shape[axis] for batch in expected}) == 1 and all(batch.size for batch in expected):
            ours, theirs = _by_channel(actual, axis), _by_channel(expected, axis)
            for part, are_scores in _parts(theirs):
                weight = _WEIGHT_OF_A_SCORE_MAP if are_scores and is_map else 1
                worst = max(worst, weight * _relative_error(ours[part], theirs[part]))
    return worst


def _by_channel(batches: Sequence[np.ndarray], axis: int) -> np.ndarray:
    return np.concatenate([np.moveaxis(batch, axis, 0).reshape(batch.shape[axis], -1) for batch in batches], 1)


def _parts(channels: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """Groups of channels that differ in kind: probabilities (with True), and those far smaller than the rest."""
    if channels.shape[1] < _VALUES_FOR_A_GAP:
        return
    lows, highs = channels.min(1), channels.max(1)
    is_probability = (lows >= 0) & (highs <= 1)
    peaks = np.maximum(-lows, highs)
    is_left = peaks > _NOISE
    is_sure = is_probability.all() or channels.shape[1] >= _VALUES_FOR_A_PROBABILITY
    if is_sure and (is_probability & is_left).any():
        yield np.flatnonzero(is_probability), True
        is_left &= ~is_probability
    order = np.flatnonzero(is_left)[np.argsort(peaks[is_left])]
    parts = np.split(order, np.flatnonzero(peaks[order[1:]] > _GAP * peaks[order[:-1]]) + 1)
    yield from ((part, False) for part in parts if 0 < len(part) < len(channels))


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Over the spread of the values, and not their size: an offset that all logits share tells nothing."""
    finite = np.isfinite(expected)
    actual, expected = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    if not expected.size:
        return 0.0
    error = math.sqrt(np.mean((actual - expected) ** 2)) / max(expected.std(), abs(expected.mean()) / 10, _NOISE)
    return float(error) if math.isfinite(error) else math.inf
