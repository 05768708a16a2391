"""One value of a model's input, from an 8-bit image anywhere in memory. `plan.images` describes the fields."""

import triton
import triton.language as tl

ONE = tl.constexpr(2.0**32)  # a pixel, in the fixed point of scales and positions


@triton.jit
def sample_image(
    address,
    row_step,
    column_step,
    channel_step,
    packed_rows,
    height,
    width,
    row_scale,
    column_scale,
    resized_height,
    resized_width,
    top,
    left,
    y,
    x,
    channel,
    input_height,
    pad,
    gain,
    offset,
    method: tl.constexpr,
    order: tl.constexpr,
):
    """Lanes outside the tensor get here too, with any y, x and channel. They must not read outside an image."""
    y, x, channel, top, left = y.to(tl.int32), x.to(tl.int32), channel.to(tl.int32), top.to(tl.int32), left.to(tl.int32)
    height, width = height.to(tl.int32), width.to(tl.int32)
    row, column = y - top, x - left
    inside = (y >= 0) & (y < input_height.to(tl.int32)) & (channel >= 0) & (channel < 3)
    inside &= (row >= 0) & (row < resized_height.to(tl.int32)) & (column >= 0) & (column < resized_width.to(tl.int32))
    if order == "rgb":
        address += channel * channel_step
    elif order == "bgr":
        address += (2 - channel) * channel_step
    address, inside = tl.broadcast(address, inside)
    down, across = (2 * row + 1) * row_scale >> 1, (2 * column + 1) * column_scale >> 1  # of the pixel's centre

    if method == "opencv":
        above, below, lower_share = _neighbours(down, height)
        before, after, right_share = _neighbours(across, width)
        packed = packed_rows.to(tl.int32)
        first_packed = (y - tl.maximum(top, 0)) * packed
        upper = address + tl.where(packed > 0, first_packed, above) * row_step
        lower = address + tl.where(packed > 0, first_packed + packed - 1, below) * row_step
        upper_left = _level(upper + before * column_step, channel_step, inside, order)
        upper_right = _level(upper + after * column_step, channel_step, inside, order)
        lower_left = _level(lower + before * column_step, channel_step, inside, order)
        lower_right = _level(lower + after * column_step, channel_step, inside, order)
        level = _mix(
            _mix(upper_left, upper_right, right_share), _mix(lower_left, lower_right, right_share), lower_share
        )
    else:
        first_row, rows, row_distance, row_pace = _window(down, row_scale, height, inside, method)
        first_column, columns, column_distance, column_pace = _window(across, column_scale, width, inside, method)
        corner = address + first_row * row_step + first_column * column_step
        most_columns, zero = _most(columns), inside.to(tl.float32) * 0.0
        total, weights = zero, zero
        for i in range(_most(rows)):
            row_total, row_weights = zero, zero
            for j in range(most_columns):
                counts = (i < rows) & (j < columns)
                weight = tl.where(counts, _weight(column_distance + j * column_pace, method), 0.0)
                row_total += weight * _level(corner + i * row_step + j * column_step, channel_step, counts, order)
                row_weights += weight
            # Pillow goes back to 8 bits between its two passes, which cuts off a cubic's overshoot.
            share = _weight(row_distance + i * row_pace, method)
            total += tl.where(i < rows, share * _as_level(row_total / row_weights), 0.0)
            weights += tl.where(i < rows, share, 0.0)
        level = total / weights
    return tl.where(inside, _as_level(level), pad) * gain + offset


@triton.jit
def _level(address, channel_step, wanted, order: tl.constexpr):
    if order == "gray":  # OpenCV's weights, in 15 bits
        red, green = _byte(address, wanted), _byte(address + channel_step, wanted)
        blue = _byte(address + 2 * channel_step, wanted)
        return ((red * 9798 + green * 19235 + blue * 3735 + 16384) >> 15).to(tl.float32)
    else:
        return _byte(address, wanted).to(tl.float32)


@triton.jit
def _byte(address, wanted):
    return tl.load(address.to(tl.pointer_type(tl.uint8)), wanted, 0).to(tl.int32)


@triton.jit
def _split(position):
    return (position >> 32).to(tl.int32), position.to(tl.uint32).to(tl.float32) * (1 / ONE)


@triton.jit
def _neighbours(centre, size):
    """The pixels on both sides, and the second one's share. `vision.transform.bilinear_taps` must agree."""
    first, share = _split(tl.maximum(centre - tl.full((), 1 << 31, tl.int64), 0))
    return first, tl.minimum(first + 1, size - 1), share


@triton.jit
def _window(centre, scale, size, inside, method: tl.constexpr):
    """The filter's first pixel and their count; that pixel's distance, and a pixel's width, in the filter's units."""
    whole, part = _split(centre)
    spread = tl.maximum(scale.to(tl.float32) * (1 / ONE), 1.0)
    reach = spread * (2.0 if method == "bicubic" else 1.0)
    first = tl.maximum(whole + tl.floor(part - reach + 0.5).to(tl.int32), 0)
    end = tl.minimum(whole + tl.floor(part + reach + 0.5).to(tl.int32), size)
    pace = 1 / spread
    return first, tl.where(inside, end - first, 0), ((first - whole).to(tl.float32) + 0.5 - part) * pace, pace


@triton.jit
def _weight(distance, method: tl.constexpr):
    d = tl.abs(distance)
    if method == "bicubic":  # Keys' cubic, with a = -0.5
        return tl.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)
    else:
        return tl.maximum(1 - d, 0.0)


@triton.jit
def _most(counts):
    if len(counts.shape) == 0:
        return counts
    else:
        return tl.max(counts)


@triton.jit
def _mix(a, b, share):
    return a + (b - a) * share


@triton.jit
def _as_level(value):
    return tl.minimum(tl.maximum(tl.floor(value + 0.5), 0.0), 255.0)
