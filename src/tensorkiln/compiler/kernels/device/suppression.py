"""Greedy non-maximum suppression, spread over the whole GPU.

Each program takes one block of a group's boxes, in order of score. It strikes out those that overlap what earlier
blocks keep, as soon as these publish it, so that only the last comparison is on the critical path. Blocks are handed
out by ticket, so a program waits only for programs that have started, however few fit on the GPU.
"""

import triton
import triton.language as tl


@triton.jit
def _corners(box, mask):
    """Boxes that are masked out are empty, and overlap nothing."""
    top = tl.load(box, mask, other=0.0, cache_modifier=".cg")
    left = tl.load(box + 1, mask, other=0.0, cache_modifier=".cg")
    bottom = tl.load(box + 2, mask, other=0.0, cache_modifier=".cg")
    right = tl.load(box + 3, mask, other=0.0, cache_modifier=".cg")
    return top, left, bottom, right


@triton.jit
def _overlaps(a, b, threshold):
    """[a, b]: where the intersection over the union exceeds the threshold."""
    height = tl.minimum(a[2][:, None], b[2][None, :]) - tl.maximum(a[0][:, None], b[0][None, :])
    width = tl.minimum(a[3][:, None], b[3][None, :]) - tl.maximum(a[1][:, None], b[1][None, :])
    meet = (height > 0) & (width > 0)
    shared = tl.where(meet, height * width, 1.0)  # dividing zero takes the hardware's slow path
    areas = ((a[2] - a[0]) * (a[3] - a[1]))[:, None] + ((b[2] - b[0]) * (b[3] - b[1]))[None, :]
    return meet & (tl.div_rn(shared, areas - shared) > threshold)


@triton.jit
def _any(flags):
    return tl.max(flags.to(tl.int32), 0) > 0


@triton.jit
def _survivors(alive, beats):
    """Those that no survivor beats. A box beats only later ones, so each round settles at least one more."""
    kept = alive
    changes = 1
    while changes > 0:
        following = alive & ~_any(beats & kept[:, None])
        changes = tl.sum((following != kept).to(tl.int32), 0)
        kept = following
    return kept


@triton.jit
def suppress(
    boxes,  # [batch, length, 4]: the least corner, then the greatest
    scores,  # [groups, length], with -inf for boxes that take no part. A group is one class of one image.
    order,  # [groups, length]: indices by descending score
    wanted,
    iou_threshold,
    picks,  # [groups, most]: the indices kept
    counts,  # [groups]: how many
    kept_boxes,  # [groups, most, 4]
    totals,  # [groups, blocks]: how many are kept up to each block's end
    counters,  # the next ticket; then for each group, the blocks published and the blocks finished
    groups,
    classes,
    length,
    most,
    blocks,
    BLOCK: tl.constexpr,
):
    ticket = tl.atomic_add(counters, 1)
    if ticket == tl.num_programs(0) - 1:
        tl.atomic_xchg(counters, 0)
    group = (ticket % groups).to(tl.int64)
    block = ticket // groups
    published = counters + 1 + 2 * group
    finished = published + 1
    order += group * length
    scores += group * length
    lane = tl.arange(0, BLOCK)
    at = block.to(tl.int64) * BLOCK + lane
    index = tl.load(order + at, at < length, other=0)
    alive = tl.load(scores + index, at < length, other=float("-inf")) > float("-inf")

    if _any(alive) | (block == 0):
        threshold = tl.load(iou_threshold)
        limit = tl.minimum(tl.maximum(tl.load(wanted), 0), most)
        following = (block + 1).to(tl.int64) * BLOCK
        next_index = tl.load(order + following, following < length, other=0)
        is_last = tl.load(scores + next_index, following < length, other=float("-inf")) == float("-inf")
        own = _corners(boxes + (group // classes * length + index) * 4, alive)
        beats = _overlaps(own, own, threshold) & (lane[:, None] < lane[None, :])

        seen = 0
        before = 0
        while seen < block:
            seen = tl.atomic_add(published, 0, sem="acquire")
            if (seen > 0) & (seen <= block):
                total = tl.load(totals + group * blocks + seen - 1, cache_modifier=".cg")
                for start in range(before, total, BLOCK):
                    earlier = _corners(kept_boxes + (group * most + start + lane) * 4, start + lane < total)
                    alive = alive & ~_any(_overlaps(earlier, own, threshold))
                before = total

        if seen == block:  # otherwise an earlier block has ended the search
            kept = _survivors(alive, beats)
            place = before + tl.cumsum(kept.to(tl.int32), 0) - 1
            kept = kept & (place < limit)
            tl.store(picks + group * most + place, index, kept)
            for corner in tl.static_range(4):
                tl.store(kept_boxes + (group * most + place) * 4 + corner, own[corner], kept)
            count = before + tl.sum(kept.to(tl.int32), 0)
            tl.store(totals + group * blocks + block, count)
            ends = is_last | (count >= limit)
            tl.store(counts + group, count, ends)
            tl.debug_barrier()  # one thread publishes the stores of all
            tl.atomic_xchg(published, tl.where(ends, blocks, block + 1).to(tl.int32), sem="release")

    if tl.atomic_add(finished, 1) == blocks - 1:
        tl.atomic_xchg(published, 0)
        tl.atomic_xchg(finished, 0)
