"""The single-shot detector's prior boxes and detections."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkiln.network.caffe.layer import Layer, require, shape_of, translates, with_shape
from tensorkiln.network.caffe.schema import enum_name
from tensorkiln.network.network import Network
from tensorkiln.network.tensor import Tensor


@translates("PriorBox")
def prior_box(layer: Layer, features: Tensor, image: Tensor) -> Tensor:
    """[1, 2, 4 * boxes]: the corners of each cell's boxes, as shares of the image, and then their variances."""
    net, param = layer.net, layer.spec.prior_box_param
    require(len(shape_of(features)) == len(shape_of(image)) == 4, "both its bottoms need four axes.")
    require(len(param.variance) in (0, 1, 4), f"it needs 1 or 4 variances, but has {len(param.variance)}.")
    half_sizes = _prior_sizes(param) / 2
    corners = []
    for axis, letter, halves in ((3, "w", half_sizes[:, 0]), (2, "h", half_sizes[:, 1])):
        cells = _size(net, features, axis)
        pixels = getattr(param, f"img_{letter}") or param.img_size or net.cast(_size(net, image, axis), "float32")
        step = getattr(param, f"step_{letter}") or param.step or pixels / net.cast(cells, "float32")
        centres = (net.cast(net.op("Range", 0, cells, 1), "float32") + param.offset) * step
        spans = (net.reshape(centres, [-1, 1, 1, 1]) + np.stack([-halves, halves], -1)[..., None]) / pixels
        corners.append(spans)
    # Both to [rows, columns, boxes, near or far, x or y]
    boxes = net.op("Where", [True, False], corners[0], net.op("Unsqueeze", corners[1], axes=[1]))
    boxes = net.op("Clip", boxes, 0, 1) if param.clip else boxes
    variances = np.resize(np.float32(param.variance or 0.1), (2, 2))
    both = [boxes, net.op("Expand", variances, net.op("Shape", boxes))]
    count = 4 * len(half_sizes) * math.prod(shape_of(features)[2:])
    return with_shape(net.concat([net.reshape(each, [1, 1, -1]) for each in both], 1), (1, 2, count))


def _prior_sizes(param: Any) -> np.ndarray:
    """The width and height of each of a cell's boxes."""
    given = [*param.min_size, *param.max_size, *param.aspect_ratio]
    require(param.min_size and all(0 < x < math.inf for x in given), "it needs a min_size, and sizes above 0.")
    require(len(param.max_size) in (0, len(param.min_size)), "it needs one max_size for each min_size, or none.")
    ratios = [1.0]
    for ratio in param.aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if param.flip else [ratio]
    sizes = []
    for place, small in enumerate(param.min_size):
        sides = [small, math.sqrt(small * param.max_size[place])] if param.max_size else [small]
        sizes += [(side, side) for side in sides]
        sizes += [(small * math.sqrt(ratio), small / math.sqrt(ratio)) for ratio in ratios[1:]]
    return np.array(sizes, np.float32)


@translates("DetectionOutput")
def detection_output(layer: Layer, offsets: Tensor, confidences: Tensor, priors: Tensor) -> Tensor:
    """[1, 1, detections, 7]: image, label, score and corners, by image, then label, then falling score."""
    net, param = layer.net, layer.spec.detection_output_param
    _check_detection(param, offsets, confidences, priors)
    labels = [label for label in range(param.num_classes) if label != param.background_label_id]

    # Each label's best candidates, as [images, labels, candidates]
    scores = net.transpose(net.reshape(confidences, [0, -1, param.num_classes]), [0, 2, 1])
    scores = net.op("Gather", scores, labels, axis=1)
    scores, places = _best(net, scores, 2, param.nms_param.top_k)
    boxes = _decode(net, param, offsets, priors)
    boxes = net.op("Gather", boxes, [0] * len(labels) if param.share_location else labels, axis=1)
    boxes = net.op("GatherND", boxes, net.op("Unsqueeze", places, axes=[3]), batch_dims=2)

    # Every label of every image has its own candidates, so each is a batch item of its own here.
    candidates = _size(net, scores, 2)
    rivals = net.op("Reshape", boxes, net.concat([[-1], net.op("Shape", boxes, start=2)], 0))
    if enum_name(param, "code_type") != "CENTER_SIZE":
        # To Caffe, a box with crossed corners is empty. ONNX would swap them.
        near, far = net.op("Split", rivals, axis=-1, num_outputs=2, outputs=2)
        rivals = net.concat([near, net.op("Max", near, far)], -1)
    survivors = net.op(
        "NonMaxSuppression",
        rivals,
        net.op("Unsqueeze", net.flatten(scores, 2), axes=[1]),
        net.op("Shape", scores, start=2),
        [param.nms_param.nms_threshold],
        [param.confidence_threshold],
    )
    kept = net.op("Gather", survivors, 0, axis=1) * candidates + net.op("Gather", survivors, 2, axis=1)
    if param.keep_top_k >= 0 and not 0 <= param.nms_param.top_k * len(labels) <= param.keep_top_k:
        kept = _best_of_each_image(net, net.flatten(scores), kept, param.keep_top_k)

    group = kept / candidates
    columns = [
        net.cast(group / len(labels), "float32"),
        net.op("Gather", np.array(labels, np.float32), net.op("Mod", group, len(labels))),
        net.op("Gather", net.reshape(scores, [-1]), kept),
    ]
    corners = net.op("Gather", net.reshape(boxes, [-1, 4]), kept)
    rows = net.concat([*(net.op("Unsqueeze", column, axes=[1]) for column in columns), corners], 1)
    return with_shape(net.op("Unsqueeze", rows, axes=[0, 1]), (1, 1, None, 7))


def _check_detection(param: Any, offsets: Tensor, confidences: Tensor, priors: Tensor) -> None:
    require(param.nms_param.eta == 1, "a threshold that adapts (eta) is not supported.")
    count = math.prod(shape_of(priors)) // 8
    needed = (count * 4 * (1 if param.share_location else param.num_classes), count * param.num_classes)
    found = (math.prod(shape_of(offsets)[1:]), math.prod(shape_of(confidences)[1:]))
    require(found == needed, f"{count} priors need {needed} offsets and scores for an image, but it gets {found}.")


def _decode(net: Network, param: Any, offsets: Tensor, priors: Tensor) -> Tensor:
    """Corners, as [images, 1 or classes, priors, 4]."""
    sets = 1 if param.share_location else param.num_classes
    offsets = net.transpose(net.reshape(offsets, [0, -1, sets, 4]), [0, 2, 1, 3])
    corners, variances = net.op("Split", net.reshape(priors, [2, -1, 4]), num_outputs=2, outputs=2)
    offsets = offsets if param.variance_encoded_in_target else offsets * variances
    near, far = net.op("Split", corners, axis=-1, num_outputs=2, outputs=2)
    size = far - near
    match enum_name(param, "code_type"):
        case "CORNER":
            boxes = corners + offsets
        case "CORNER_SIZE":
            boxes = corners + offsets * net.concat([size, size], -1)
        case _:
            shift, growth = net.op("Split", offsets, axis=-1, num_outputs=2, outputs=2)
            centre, half = shift * size + (near + far) * 0.5, net.op("Exp", growth) * size * 0.5
            boxes = net.concat([centre - half, centre + half], -1)
    return net.op("Clip", boxes, 0, 1) if param.clip else boxes


def _best_of_each_image(net: Network, scores: Tensor, kept: Tensor, most: int) -> Tensor:
    """Those of `kept`, places in the flattened `scores`, that are among the `most` best kept ones of their row."""
    flat, shape = net.reshape(scores, [-1]), net.op("Shape", scores)
    nothing = net.op("Expand", -math.inf, net.op("Shape", flat))
    alive = net.op("ScatterElements", nothing, kept, net.op("Gather", flat, kept))
    values, places = _best(net, net.op("Reshape", alive, shape), 1, most)
    best = net.op("ScatterElements", net.op("Reshape", nothing, shape), places, values, axis=1)
    is_best = net.op("Greater", net.op("Gather", net.reshape(best, [-1]), kept), -math.inf)
    return net.op("Compress", kept, is_best, axis=0)


def _best(net: Network, scores: Tensor, axis: int, most: int) -> tuple[Tensor, ...]:
    """The `most` largest along `axis`, or all if `most` is negative, and their places."""
    size = net.op("Shape", scores, start=axis, end=axis + 1)
    return net.op("TopK", scores, size if most < 0 else net.op("Min", size, [most]), axis=axis, outputs=2)


def _size(net: Network, x: Tensor, axis: int) -> Tensor:
    return net.op("Gather", net.op("Shape", x), axis)
