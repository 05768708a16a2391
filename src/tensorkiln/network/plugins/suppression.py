"""TensorRT's two plugins for non-maximum suppression, in operators that ONNX has had since opset 11."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.network.network import Network
from tensorkiln.network.plugins.definition import plugin
from tensorkiln.network.tensor import Operand, Tensor

_ABSENT = np.float32(-np.inf)  # the score of a box that is out of the running
_MOST_CANDIDATES = 5000  # of an image, in EfficientNMS_TRT


@plugin("EfficientNMS_TRT")
def efficient_nms(
    net: Network,
    boxes: Tensor,
    scores: Tensor,
    anchors: Tensor | None = None,
    *,
    score_threshold: float = 0.5,
    iou_threshold: float = 0.5,
    max_output_boxes: int = 100,
    background_class: int = -1,
    score_activation: bool = False,
    class_agnostic: bool = False,
    box_coding: int = 0,
) -> tuple[Tensor, ...]:
    if box_coding not in (0, 1) or iou_threshold <= 0 or max_output_boxes < 1:
        raise ValueError("box_coding must be 0 or 1, and iou_threshold and max_output_boxes above 0")
    given = boxes
    least = _logit(score_threshold) if score_activation else score_threshold
    # Both thresholds include equality here, and neither does in ONNX.
    scores = _eligible(net, scores, _just_below(least), background_class)
    classes = _size(net, scores, 2)
    scores, places = _top(net, net.reshape(scores, [0, -1]), _MOST_CANDIDATES)
    rows = places / classes
    labels = places - rows * classes
    boxes = _boxes_at(net, boxes, rows, labels)
    if anchors is not None:
        anchors = net.op("Expand", anchors, net.concat([_size(net, scores, 0), [1, 1]], 0))
        boxes = _decode(net, boxes, _boxes_at(net, anchors, rows, labels), box_coding)
    if box_coding == 1:
        centre, extent = _halves(net, boxes)
        boxes = net.concat([centre - extent * 0.5, centre + extent * 0.5], 2)

    by_class = _new_axis(net, scores, 1)
    if not class_agnostic:  # shifting each class's boxes apart would be less work, but would round them
        is_own = net.op("Equal", _new_axis(net, labels, 1), net.reshape(_count_to(net, classes), [1, -1, 1]))
        by_class = net.op("Where", is_own, by_class, _ABSENT)
    kept = _survivors(net, boxes, by_class, scores, _just_below(iou_threshold), max_output_boxes)
    count, is_found, scores, places = _best(net, kept, max_output_boxes)
    boxes = net.op("Where", _new_axis(net, is_found, 2), _pick_boxes(net, boxes, places), 0)
    scores = net.op("Where", is_found, net.sigmoid(scores) if score_activation else scores, 0)
    labels = net.op("Where", is_found, net.op("GatherElements", labels, places, axis=1), 0)
    return _results(net, given, max_output_boxes, count, boxes, scores, net.cast(labels, np.int32))


@plugin("BatchedNMSDynamic_TRT")
def batched_nms(
    net: Network,
    boxes: Tensor,
    scores: Tensor,
    *,
    shareLocation: bool,  # the boxes' shape tells too
    backgroundLabelId: int,
    numClasses: int,
    topK: int,
    keepTopK: int,
    scoreThreshold: float,
    iouThreshold: float,
    isNormalized: bool = True,
    clipBoxes: bool = True,
    scoreBits: int = 16,  # lets TensorRT sort less exactly
    caffeSemantics: bool = True,
) -> tuple[Tensor, ...]:
    if min(numClasses, topK, keepTopK) < 1 or iouThreshold < 0:
        raise ValueError("numClasses, topK and keepTopK must be above 0, and iouThreshold at least 0")
    if scores.shape and isinstance(scores.shape[2], int) and scores.shape[2] != numClasses:
        raise ValueError(f"numClasses is {numClasses}, but the scores have {scores.shape[2]}")
    if not isNormalized and not caffeSemantics:
        raise ValueError(
            "isNormalized=0 with caffeSemantics=0, which adds a pixel to boxes but not to their intersection, is not "
            "supported. For the plain overlap, set isNormalized=1 and clipBoxes=0"
        )
    given = boxes
    scores = _eligible(net, scores, scoreThreshold, backgroundLabelId)
    scores, rows = _top(net, net.transpose(scores, [0, 2, 1]), topK, axis=2)
    each = _size(net, scores, 2)
    labels = net.op("Expand", np.arange(numClasses).reshape(-1, 1), net.op("Shape", rows))
    boxes = _boxes_at(net, boxes, net.reshape(rows, [0, -1]), net.reshape(labels, [0, -1]))

    # Each class of each image is a problem of its own.
    extents = boxes if isNormalized else _ordered(net, boxes) + np.array([0, 0, 1, 1])
    extents = net.op("Reshape", extents, net.concat([[-1], each, [4]], 0))
    groups = net.op("Reshape", scores, net.concat([[-1], each], 0))
    kept = _survivors(net, extents, _new_axis(net, groups, 1), groups, iouThreshold, keepTopK)
    kept = net.op("Reshape", kept, net.concat([[-1], each * numClasses], 0))
    count, is_found, scores, places = _best(net, kept, keepTopK)
    boxes = net.op("Where", _new_axis(net, is_found, 2), _pick_boxes(net, boxes, places), 0)
    boxes = net.op("Clip", boxes, 0.0, 1.0) if clipBoxes else boxes
    scores, labels = net.op("Where", is_found, scores, 0), net.op("Where", is_found, places / each, -1)
    return _results(net, given, keepTopK, count, boxes, scores, net.cast(labels, given.dtype or np.float32))


def _results(net: Network, given: Tensor, most: int, *results: Tensor) -> tuple[Tensor, ...]:
    """Scripts allocate by the outputs' shapes, which ONNX can't follow through the suppression, so they are stated."""
    count, boxes, scores, labels = results
    boxes, scores = (net.cast(x, given.dtype or np.float32) for x in (boxes, scores))
    images = given.shape[0] if given.shape else None

    def shaped(x: Tensor, *sizes: int) -> Tensor:
        if isinstance(images, int) and images > 0:
            return net.reshape(x, [images, *sizes])
        if net.opset >= 14:  # the first that follows a computed shape
            x = net.op("Reshape", x, net.concat([_size(net, given, 0), sizes], 0))
        return net.reshape(x, [0, *sizes])

    return shaped(count, 1), shaped(boxes, most, 4), shaped(scores, most), shaped(labels, most)


def _logit(probability: float) -> float:
    if 0 < probability < 1:
        return math.log(probability / (1 - probability))
    return -math.inf if probability <= 0 else math.inf


def _just_below(number: float) -> float:
    below = float(np.nextafter(np.float32(number), _ABSENT))
    return below if number else -float(np.finfo(np.float32).tiny)  # a subnormal may be flushed to 0


def _size(net: Network, x: Tensor, axis: int) -> Tensor:
    return net.op("Gather", net.op("Shape", x), [axis])


def _new_axis(net: Network, x: Tensor, axis: int) -> Tensor:
    return net.op("Unsqueeze", x, axes=[axis])


def _count_to(net: Network, size: Tensor) -> Tensor:
    return net.op("Range", 0, net.op("Gather", size, 0), 1)


def _eligible(net: Network, scores: Tensor, threshold: float, background: int) -> Tensor:
    """[image, box, class]."""
    scores = net.reshape(net.cast(scores, np.float32), [0, 0, -1])
    scores = net.op("Where", net.op("Greater", scores, threshold), scores, _ABSENT)
    if background < 0:
        return scores
    return net.op("Where", net.op("Equal", _count_to(net, _size(net, scores, 2)), background), _ABSENT, scores)


def _top(net: Network, scores: Tensor, most: int, axis: int = 1) -> tuple[Tensor, ...]:
    count = _size(net, net.op("Slice", scores, [0], [most], [axis]), axis)  # or all, if they are fewer
    return net.op("TopK", scores, count, axis=axis, outputs=2)


def _pick_boxes(net: Network, boxes: Tensor, places: Tensor) -> Tensor:
    return net.op("GatherElements", boxes, net.op("Expand", _new_axis(net, places, 2), [1, 1, 4]), axis=1)


def _boxes_at(net: Network, boxes: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """From [image, box, 4], or from [image, box, 1 or classes, 4]."""
    boxes = net.reshape(net.cast(boxes, np.float32), [0, 0, -1, 4])
    kinds = _size(net, boxes, 2)
    return _pick_boxes(net, net.reshape(boxes, [0, -1, 4]), rows * kinds + net.op("Mod", labels, kinds))


def _halves(net: Network, boxes: Tensor) -> list[Tensor]:
    return [net.op("Slice", boxes, [start], [start + 2], [2]) for start in (0, 2)]


def _ordered(net: Network, boxes: Tensor) -> Tensor:
    corners = _halves(net, boxes)
    return net.concat([net.op("Min", *corners), net.op("Max", *corners)], 2)


def _decode(net: Network, offsets: Tensor, anchors: Tensor, box_coding: int) -> Tensor:
    if box_coding == 0:
        return _ordered(net, offsets) + _ordered(net, anchors)
    (shift, growth), (centre, extent) = _halves(net, offsets), _halves(net, anchors)
    return net.concat([shift * extent + centre, extent * net.op("Exp", growth)], 2)


def _survivors(net: Network, boxes: Tensor, by_class: Tensor, scores: Tensor, overlap: float, most: int) -> Tensor:
    """`scores` [group, box], without the boxes that no class of `by_class` [group, class, box] keeps."""
    picks = net.op("NonMaxSuppression", boxes, by_class, [most], [min(overlap, 1.0)], [_ABSENT])
    places = net.op("Gather", picks, [0, 2], axis=1)
    absent = _filled(net, _ABSENT, net.op("Shape", scores))
    return net.op("ScatterND", absent, places, net.op("GatherND", scores, places))


def _filled(net: Network, number: np.generic, shape: Operand) -> Tensor:
    return net.op("ConstantOfShape", shape, value=np.array([number]))


def _best(net: Network, scores: Tensor, most: int) -> tuple[Tensor, ...]:
    """Each image's number of detections; and for `most` places, whether there is one, its score and its column."""
    padding = _filled(net, _ABSENT, net.concat([_size(net, scores, 0), [most]], 0))
    scores, places = net.op("TopK", net.concat([scores, padding], 1), [most], axis=1, outputs=2)
    is_found = net.op("Greater", scores, _ABSENT)
    count = net.op("ReduceSum", net.cast(is_found, np.int32), axes=[1])
    return count, is_found, scores, net.op("Where", is_found, places, 0)
