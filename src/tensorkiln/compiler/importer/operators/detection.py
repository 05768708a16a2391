"""Operators on boxes."""

from __future__ import annotations

import numpy as np

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import choice, full, known_values
from tensorkiln.compiler.importer.launching import covering, launch
from tensorkiln.compiler.importer.operators.running import checked
from tensorkiln.compiler.importer.registry import Site, operator
from tensorkiln.compiler.importer.scans import scan
from tensorkiln.compiler.importer.sorting import argsort
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes

BLOCK = 128  # boxes whose overlaps one program holds
MOST_PROGRAMS = 512
MOST_BOXES = 1 << 30  # in one image; the kernel counts them in int32


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    wanted: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
    node: Site,
) -> Tensor:
    batch, classes, length = scores.shape
    for actual, expected in zip(boxes.shape, (batch, length, 4), strict=True):
        ops.require_equal(actual, expected, "the sizes of the boxes and those that the scores imply")
    wanted, iou_threshold = _scalar(wanted, 0, dtypes.INT64), _scalar(iou_threshold, 0, dtypes.FLOAT32)
    most = sizes.minimum(sizes.maximum((known_values(wanted) or [length])[0], 0), length)
    groups = batch * classes
    if groups * most == 0:
        return full([0, 3], 0, dtypes.INT64)

    scores = ops.cast(ops.reshape(scores, [groups, length]), dtypes.FLOAT32)
    if sizes.highest(length) > MOST_BOXES:
        raise ModelError(f"at most {MOST_BOXES:,} boxes are supported, but there may be {sizes.highest(length):,}")
    scores = ops.apply("max", scores, np.finfo(np.float32).min) if score_threshold is None else scores
    takes_part = scores > _scalar(score_threshold, -np.inf, dtypes.FLOAT32)
    order = argsort(ops.apply("where", takes_part, scores, -np.inf), descending=True)
    candidates = ops.reduce("add", ops.cast(takes_part, dtypes.INT32), [1])
    inputs = [_corners(boxes, center_point_box), order, candidates, ops.reduce("max", candidates, [0])]
    block = covering(length, 32, BLOCK)
    blocks = sizes.maximum(sizes.ceil_div(length, block), 1)
    picks, counts, _, _ = launch(
        "suppression.suppress",
        [*inputs, wanted, iou_threshold],
        [
            ((groups, most), dtypes.INT64),
            ((groups,), dtypes.INT64),
            ((groups, most, 4), dtypes.FLOAT32),
            ((groups, blocks), dtypes.INT32),
        ],
        counters=1 + 2 * sizes.highest(groups),
        grid=[sizes.minimum(groups * blocks, MOST_PROGRAMS)],
        arguments=[groups, classes, length, most, blocks, block],
        warps=8,
    )
    ends = scan("add", counts, 0)
    last = ops.view(ends, (), lambda: [groups - 1], fill=0)
    total = ops.read_size(last, 0, sizes.highest(groups * most), f"the number of boxes that {node.name!r} keeps")
    rows = [((total, 3), dtypes.INT64)]
    return launch("suppression.list_picks", [picks, counts, ends], rows, grid=[groups], arguments=[classes, most])[0]


def _scalar(x: Tensor | None, default: float, dtype: np.dtype) -> Tensor:
    return ops.constant(default, dtype) if x is None or x.size == 0 else ops.cast(ops.reshape(x, ()), dtype)


def _corners(boxes: Tensor, is_centred: int) -> Tensor:
    first, second = (ops.narrow(ops.cast(boxes, dtypes.FLOAT32), 2, start, 2) for start in (0, 2))
    if is_centred:
        return ops.concat([first - second * 0.5, first + second * 0.5], 2)
    return ops.concat([ops.apply("min", first, second), ops.apply("max", first, second)], 2)


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Site,
) -> Tensor:
    transformation = coordinate_transformation_mode or ("half_pixel" if node.opset >= 16 else "output_half_pixel")
    choice("coordinate_transformation_mode", transformation, ["half_pixel", "output_half_pixel"])
    is_half_pixel, is_average = transformation == "half_pixel", choice("mode", mode, ["avg", "max"]) == "avg"
    if min(output_height, output_width) < 1:
        raise ModelError(f"the output must be at least 1 by 1, but is {output_height} by {output_width}")
    batch, channels, height, width = x.shape
    count = ops.require_equal(regions.shape[0], images.size, "the numbers of regions and of batch indices")
    ops.require_equal(regions.shape[1], 4, "the coordinates of a region and 4")
    pixels = ops.cast(regions, dtypes.FLOAT32) * spatial_scale - 0.5 * is_half_pixel
    tile_channels = covering(channels, most=128)
    tile_bins = covering(output_height * output_width, most=1024 // tile_channels)
    pooling = [output_height, output_width, sampling_ratio, is_half_pixel, is_average]
    (y,) = launch(
        "regions.align_regions",
        [ops.move_axis(x, 1, -1), pixels, checked(images, batch)],
        [((count, output_height, output_width, channels), dtypes.computed_as(x.dtype))],
        grid=[count * sizes.ceil_div(output_height * output_width, tile_bins), sizes.ceil_div(channels, tile_channels)],
        arguments=[height, width, channels, *pooling, tile_bins, tile_channels],
    )
    return ops.cast(ops.move_axis(y, -1, 1), x.dtype)
