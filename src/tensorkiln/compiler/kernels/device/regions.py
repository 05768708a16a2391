"""Pooling of regions of interest."""

import triton
import triton.language as tl


@triton.jit
def _samples(low, high, cell, extent, BINS: tl.constexpr, RATIO: tl.constexpr, HALF_PIXEL: tl.constexpr):
    """Along one axis: each bin's start, the samples' spacing and number, and the first and how many to visit.

    A region may be any size, but its samples are over half a pixel apart, so only so many can meet the image.
    """
    size = high - low if HALF_PIXEL else tl.maximum(high - low, 1.0)
    bin_size = tl.div_rn(size, tl.full([], BINS, tl.float32))
    start = low + cell * bin_size
    if RATIO > 0:
        count = tl.full([], RATIO, tl.float32)
        first = tl.zeros_like(start)
        visits = RATIO
    else:
        count = tl.where(bin_size > 0, tl.ceil(bin_size), 0.0)
        skipped = tl.floor((-1 - start) * count / bin_size) - 1
        first = tl.where(skipped > 0, skipped, 0.0)
        visits = tl.minimum(count, 2.0 * extent + 8).to(tl.int32)
    return start, bin_size, count, first, visits


@triton.jit
def _neighbours(start, bin_size, count, sample, extent):
    """Whether the sample meets the image, the pixels on its two sides, and the weight of the second."""
    position = start + tl.div_rn((sample + 0.5) * bin_size, tl.zeros_like(sample) + count)
    inside = (sample < count) & (position >= -1) & (position <= extent)
    position = tl.where(inside, tl.minimum(tl.maximum(position, 0.0), extent - 1.0), 0.0)
    before = position.to(tl.int64)
    return inside & (extent > 0), before, tl.minimum(before + 1, extent - 1), position - before


@triton.jit
def align_regions(
    x,  # [batch, height, width, channels]
    regions,  # [count, 4] in pixels: left, top, right, bottom
    images,  # [count], in range
    y,  # [count, ROWS, COLUMNS, channels]
    height,
    width,
    channels,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RATIO: tl.constexpr,
    HALF_PIXEL: tl.constexpr,
    AVERAGE: tl.constexpr,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    tiles: tl.constexpr = (ROWS * COLUMNS + BINS - 1) // BINS
    region = (tl.program_id(0) // tiles).to(tl.int64)
    cell = tl.program_id(0) % tiles * BINS + tl.arange(0, BINS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    box = regions + region * 4
    top, tall, rows, first_row, row_visits = _samples(
        tl.load(box + 1), tl.load(box + 3), cell // COLUMNS, height, ROWS, RATIO, HALF_PIXEL
    )
    left, wide, columns, first_column, column_visits = _samples(
        tl.load(box), tl.load(box + 2), cell % COLUMNS, width, COLUMNS, RATIO, HALF_PIXEL
    )
    image = x + tl.load(images + region).to(tl.int64) * height * width * channels + channel
    wanted = (cell < ROWS * COLUMNS) & (channel < channels)

    result = tl.zeros([BINS, CHANNELS], x.dtype.element_ty)
    if not AVERAGE:  # samples that are not visited lie outside, and count as 0
        unvisited = first_row + first_column + (rows - row_visits) + (columns - column_visits)
        result = tl.where(tl.where(rows * columns > 0, unvisited, 1.0) == 0, float("-inf"), result)
    for i in range(row_visits):
        row_inside, upper, lower, down = _neighbours(top, tall, rows, first_row + i, height)
        for j in range(column_visits):
            column_inside, west, east, across = _neighbours(left, wide, columns, first_column + j, width)
            inside = wanted & row_inside & column_inside
            a = (1 - down) * (1 - across) * tl.load(image + (upper * width + west) * channels, inside, other=0.0)
            b = (1 - down) * across * tl.load(image + (upper * width + east) * channels, inside, other=0.0)
            c = down * (1 - across) * tl.load(image + (lower * width + west) * channels, inside, other=0.0)
            d = down * across * tl.load(image + (lower * width + east) * channels, inside, other=0.0)
            if AVERAGE:
                result += a + b + c + d
            else:
                result = tl.maximum(result, tl.maximum(tl.maximum(a, b), tl.maximum(c, d)))
    if AVERAGE:
        result /= tl.maximum(rows * columns, 1.0)
    tl.store(y + (region * (ROWS * COLUMNS) + cell) * channels + channel, result, wanted)
