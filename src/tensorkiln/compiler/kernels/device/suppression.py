"""Greedy non-maximum suppression, spread over the whole GPU.

Each program takes one block of a group's boxes, in order of score. It strikes out those that overlap what earlier
blocks keep, as soon as these publish it, so that only the last comparison is on the critical path. Blocks are handed
out by ticket, so a program waits only for programs that have started, however few fit on the GPU.
"""

import triton
import triton.language as tl

WORD = tl.constexpr(32)  # boxes that are compared with a block at once. More would not fit the registers.
ENDED = tl.constexpr(2**31 - 1)  # in place of the number of blocks published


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
def _beaten_by(boxes, order, own, threshold, remaining, BLOCK: tl.constexpr):
    """[BLOCK / WORD, BLOCK]: for each box of a block, one bit for each earlier box there that overlaps it."""
    bit = tl.arange(0, WORD)
    words = tl.zeros([BLOCK // WORD, BLOCK], tl.int32)
    for word in range(BLOCK // WORD):
        place = word * WORD + bit
        rivals = _corners(boxes + tl.load(order + place, place < remaining, other=0) * 4, place < remaining)
        beats = _overlaps(rivals, own, threshold) & (place[:, None] < tl.arange(0, BLOCK)[None, :])
        packed = tl.sum(beats.to(tl.int32) << bit[:, None], 0, keep_dims=True)
        words = tl.where(tl.arange(0, BLOCK // WORD)[:, None] == word, packed, words)
    return words


@triton.jit
def _survivors(alive, beaten_by):
    """Those that no survivor beats. A box beats only later ones, so each round settles at least one more."""
    kept = alive
    changes = 1
    while changes > 0:
        bits = tl.reshape(kept.to(tl.int32), [beaten_by.shape[0], WORD]) << tl.arange(0, WORD)[None, :]
        following = alive & ~_any((beaten_by & tl.sum(bits, 1, keep_dims=True)) != 0)
        changes = tl.sum((following != kept).to(tl.int32), 0)
        kept = following
    return kept


@triton.jit
def _settle(boxes, order, picks, count, kept_boxes, totals, published, threshold, limit, block, length, BLOCK):
    """One block of the first `length` boxes in `order`. The pointers are those of its group."""
    first = block * BLOCK
    at = first + tl.arange(0, BLOCK)
    alive = at < length
    index = tl.load(order + at, alive, other=0)
    own = _corners(boxes + index * 4, alive)
    beaten_by = _beaten_by(boxes, order + first, own, threshold, length - first, BLOCK)

    seen = 0
    before = 0
    while seen < block:
        seen = tl.atomic_add(published, 0, sem="acquire")
        if (seen > 0) & (seen <= block):
            total = tl.load(totals + seen - 1, cache_modifier=".cg")
            struck = tl.zeros([WORD, BLOCK], tl.int1)
            for start in range(before, total, WORD):
                rival = start + tl.arange(0, WORD)
                struck |= _overlaps(_corners(kept_boxes + rival.to(tl.int64) * 4, rival < total), own, threshold)
            alive = alive & ~_any(struck)
            before = total

    if seen == block:  # otherwise an earlier block has ended the search
        kept = _survivors(alive, beaten_by)
        place = before + tl.cumsum(kept.to(tl.int32), 0) - 1
        kept = kept & (place < limit)
        tl.store(picks + place, index, kept)
        for corner in tl.static_range(4):
            tl.store(kept_boxes + place.to(tl.int64) * 4 + corner, own[corner], kept)
        after = before + tl.sum(kept.to(tl.int32), 0)
        tl.store(totals + block, after)
        ends = (first + BLOCK >= length) | (after >= limit)
        tl.store(count, after, ends)
        tl.debug_barrier()  # one thread publishes the stores of all
        tl.atomic_xchg(published, tl.where(ends, ENDED, block + 1).to(tl.int32), sem="release")


@triton.jit
def suppress(
    boxes,  # [batch, length, 4]: the least corner, then the greatest
    order,  # [groups, length]: indices by descending score. A group is one class of one image.
    candidates,  # [groups]: how many of those take part
    most_candidates,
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
    threshold = tl.load(iou_threshold)
    limit = tl.minimum(tl.maximum(tl.load(wanted), 0), most)
    rounds = tl.maximum(tl.cdiv(tl.load(most_candidates), BLOCK), 1)
    for _ in range(tl.program_id(0), rounds * groups, tl.num_programs(0)):
        ticket = tl.atomic_add(counters, 1)
        if ticket == rounds * groups - 1:
            tl.atomic_xchg(counters, 0)
        group = (ticket % groups).to(tl.int64)
        block = ticket // groups
        published = counters + 1 + 2 * group
        finished = published + 1
        own_length = tl.load(candidates + group)
        if ((block == 0) | (block * BLOCK < own_length)) & (tl.atomic_add(published, 0) != ENDED):
            _settle(
                boxes + group // classes * length * 4,
                order + group * length,
                picks + group * most,
                counts + group,
                kept_boxes + group * most * 4,
                totals + group * blocks,
                published,
                threshold,
                limit,
                block,
                own_length,
                BLOCK,
            )
        if tl.atomic_add(finished, 1) == rounds - 1:
            tl.atomic_xchg(published, 0)
            tl.atomic_xchg(finished, 0)


@triton.jit
def list_picks(picks, counts, ends, rows, classes, most):
    """A row of image, class and box for each pick. `ends` is the running total of `counts`."""
    step: tl.constexpr = 512
    group = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + group)
    rows += (tl.load(ends + group) - count) * 3
    for start in range(0, count, step):
        place = tl.arange(0, step).to(tl.int64) + start
        inside = place < count
        tl.store(rows + place * 3, group // classes, inside)
        tl.store(rows + place * 3 + 1, group % classes, inside)
        tl.store(rows + place * 3 + 2, tl.load(picks + group * most + place, inside), inside)
