"""A merge sort of rows that keeps only their first elements.

It sorts entries: int64s with 32 bits of the key above the complement of the index. No two in a row are equal, and
their descending order is the stable one.
"""

import triton
import triton.language as tl


@triton.jit
def _key(x, HIGH_WORD: tl.constexpr):
    """An int64 in the range of int32 that orders as `x` does, or as one half of a 64-bit `x`. NaN is the greatest."""
    width: tl.constexpr = x.dtype.primitive_bitwidth
    largest: tl.constexpr = (1 << (width - 1)) - 1
    bits = x.to(tl.int64 if width == 64 else tl.int32, bitcast=True)
    if x.dtype.is_floating():
        bits = tl.where(bits < 0, -(bits & largest), bits)  # both zeros become 0
        bits = tl.where(x != x, largest, bits)
    elif x.dtype.is_int_unsigned():
        bits = bits ^ (-largest - 1)
    if width == 64:
        bits = bits >> 32 if HIGH_WORD else (bits & 0xFFFFFFFF) - 0x80000000
    return bits.to(tl.int64)


@triton.jit
def sort_blocks(
    x,
    runs,
    rows,
    length,
    blocks,
    stride,
    DESCENDING: tl.constexpr,
    HIGH_WORD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    KEPT: tl.constexpr,
):
    """From x [rows, length], the first entries of each block, as runs [rows, blocks, stride]."""
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    block = (tl.program_id(0) % blocks).to(tl.int64)
    at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (at < length)
    key = _key(tl.load(x + row * length + at, inside, other=0), HIGH_WORD)
    if not DESCENDING:
        key = -1 - key
    entries = tl.where(inside, (key << 32) | (0xFFFFFFFF - at), -(1 << 63))
    place = tl.arange(0, KEPT)[None, :]
    kept = (row < rows) & (place < stride) & (block * BLOCK + place < length)
    tl.store(runs + (row * blocks + block) * stride + place, tl.topk(entries, KEPT), kept)


@triton.jit
def merge_runs(
    runs,
    merged,
    rows,
    length,
    span,
    count,
    stride,
    merged_stride,
    WAYS: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
):
    """Merge each WAYS of runs [rows, count, stride] into one. A run stands for `span` elements of its row.

    An entry's new place is the number of entries ahead of it, which a binary search of each run gives.
    """
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    place = element % stride
    run = element // stride % count
    row = element // stride // count
    inside = (row < rows) & (run * span + place < length)
    entry = tl.load(runs + element, inside, other=0)

    sibling = (run // WAYS * WAYS)[:, None] + tl.arange(0, WAYS)[None, :]
    size = tl.where(inside[:, None], tl.minimum(length - sibling * span, stride), 0)
    size = tl.maximum(size, 0).to(tl.int32 if BITS < 31 else tl.int64)
    start = runs + (row[:, None] * count + sibling) * stride
    ahead = tl.zeros_like(size)
    for bit in tl.static_range(BITS):
        probe = ahead + (1 << (BITS - 1 - bit))
        exists = probe <= size
        ahead = tl.where(exists & (tl.load(start + probe - 1, exists, other=0) > entry[:, None]), probe, ahead)
    rank = tl.sum(ahead, 1)
    target = (row * ((count + WAYS - 1) // WAYS) + run // WAYS) * merged_stride + rank
    tl.store(merged + target, entry, inside & (rank < merged_stride))
