"""GroupNorm as a Triton kernel plugin, for any batch and image size. Run this file to check it."""

import numpy as np
import triton
import triton.language as tl

import tensorkiln as tk


@triton.jit
def normalize(x, scale, bias, y, groups, channels, pixels, eps, BLOCK: tl.constexpr):
    count = channels * pixels  # each program has one group of one image
    start = tl.program_id(0).to(tl.int64) * count
    totals, squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        totals += tl.load(x + start + at, at < count, other=0.0).to(tl.float32)
    mean = tl.sum(totals) / count
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        centred = tl.where(at < count, tl.load(x + start + at, at < count) - mean, 0.0)
        squares += centred * centred
    factor = tl.rsqrt(tl.sum(squares) / count + eps)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        channel = tl.program_id(0) % groups * channels + at // pixels
        normal = (tl.load(x + start + at, at < count) - mean) * factor
        result = normal * tl.load(scale + channel, at < count) + tl.load(bias + channel, at < count)
        tl.store(y + start + at, result, at < count)


def reference(x, scale, bias, *, groups, eps):
    grouped = x.astype(np.float64).reshape(len(x), groups, -1)
    normal = (grouped - grouped.mean(2, keepdims=True)) / np.sqrt(grouped.var(2, keepdims=True) + eps)
    return normal.reshape(x.shape) * scale[:, None, None] + bias[:, None, None]


@tk.plugin("GroupNorm", domain="example", kernel="triton", dtypes=["float32", "float16"], reference=reference)
def group_norm(gpu, x, scale, bias, *, groups: int, eps: float = 1e-5):
    batch, channels, height, width = x.shape
    for size in (channels // groups * groups, scale.size, bias.size):
        gpu.require_equal(channels, size, "the channels of x, and those of the groups, the scale and the bias,")
    y, extents = gpu.output(x.shape, x.dtype), (groups, channels // groups, height * width)
    return gpu.launch(normalize, [batch * groups], x, scale, bias, y, *extents, eps, BLOCK=2048, num_warps=8)


if __name__ == "__main__":
    x, scale, bias = (np.random.randn(*shape).astype(np.float32) for shape in [(2, 8, 30, 50), (8,), (8,)])
    shapes = {"x": tk.Range((1, 8, 1, 1), (2, 8, 32, 32), (8, 8, 256, 256))}
    print(tk.check_plugin(group_norm, x, scale, bias, attributes={"groups": 4}, shapes=shapes))
