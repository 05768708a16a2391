"""A stable sort of rows."""

from __future__ import annotations

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import full
from tensorkiln.compiler.importer.launching import covering, launch
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

BLOCK = 1024  # elements that one program sorts in its registers
INDEX_BITS = 0xFFFFFFFF
# Merging more runs at once saves launches and costs searches. This many searches take about as long as a launch.
CHEAP_SEARCHES = 1 << 19


def argsort(x: Tensor, descending: bool = False, keep: Size | None = None) -> Tensor:
    """For x [rows, length], the indices of each row's first `keep` elements in order. NaN is the greatest."""
    rows, length = x.shape
    keep = length if keep is None else keep
    if sizes.highest(length) >= INDEX_BITS:
        raise ModelError(
            f"at most {INDEX_BITS - 1:,} elements can be sorted, but there may be {sizes.highest(length):,}"
        )
    if sizes.highest(length) <= 1 or rows * keep == 0:
        return full([rows, keep], 0, dtypes.INT64)
    if x.dtype.itemsize < 4 and not dtypes.is_float(x.dtype):
        x = ops.cast(x, dtypes.INT32)
    if x.dtype.itemsize < 8:
        return _sort_word(x, descending, keep, is_high=False)
    # The sort is stable, so sorting by the low half and then by the high one sorts by both.
    by_low = _sort_word(x, descending, length, is_high=False)
    return pick(by_low, _sort_word(pick(x, by_low), descending, keep, is_high=True))


def pick(x: Tensor, order: Tensor) -> Tensor:
    """x[row, order[row, place]]."""
    return ops.gather(x, [ops.positions(order.shape, 0), order], clamp=True)


def _sort_word(x: Tensor, descending: bool, keep: Size, is_high: bool) -> Tensor:
    rows, length = x.shape
    span = covering(length, most=BLOCK)
    tile_rows = covering(rows, most=BLOCK // span)
    count, stride = _runs(length, span, keep)
    (runs,) = launch(
        "sort.sort_blocks",
        [x],
        [((rows, count, stride), dtypes.INT64)],
        grid=[sizes.ceil_div(rows, tile_rows) * count],
        arguments=[rows, length, count, stride, descending, is_high, tile_rows, span, covering(stride, 2, span)],
        warps=8 if tile_rows * span == BLOCK else 2,
    )
    while span < sizes.highest(length):
        ways = covering(count, 2, covering(CHEAP_SEARCHES // max(sizes.typical(runs.size), 1), 4, 64))
        block = 512 // ways
        merged_count, merged_stride = _runs(length, span * ways, keep)
        (runs,) = launch(
            "sort.merge_runs",
            [runs],
            [((rows, merged_count, merged_stride), dtypes.INT64)],
            grid=[sizes.ceil_div(runs.size, block)],
            arguments=[
                rows,
                length,
                span,
                count,
                stride,
                merged_stride,
                ways,
                block,
                sizes.highest(stride).bit_length(),
            ],
        )
        span, count, stride = span * ways, merged_count, merged_stride
    entries = ops.view(runs, (rows, keep), lambda row, place: (row, 0, place))
    return INDEX_BITS - (entries & INDEX_BITS)


def _runs(length: Size, span: int, keep: Size) -> tuple[Size, Size]:
    """How many sorted runs a row has when each stands for `span` elements, and the room for each."""
    return (1, keep) if span >= sizes.highest(length) else (sizes.ceil_div(length, span), sizes.minimum(span, keep))
