"""Determinants, by Gaussian elimination with partial pivoting."""

import triton
import triton.language as tl


@triton.jit
def eliminate(x, determinants, scratch, size, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """One program for each matrix of x [count, size, size]. Rows stay in their places, and are marked as used."""
    matrix = tl.program_id(0).to(tl.int64)
    x += matrix * size * size
    scratch += matrix * size * size
    lane = tl.arange(0, WIDTH)
    unused = lane < size
    product = tl.full([], 1, tl.float64)  # FP32 could overflow on the way to a result that fits
    for k in range(size):
        source = tl.where(k == 0, x, scratch)
        column = tl.load(source + lane.to(tl.int64) * size + k, unused, other=0.0)
        strength = tl.where(unused, tl.where(column != column, float("inf"), tl.abs(column)), -1.0)
        chosen = tl.argmax(strength, 0)
        pivot = tl.sum(tl.where(lane == chosen, column, 0.0), 0)
        swaps = tl.sum((unused & (lane < chosen)).to(tl.int32), 0)
        product *= tl.where(swaps % 2 == 0, pivot, -pivot)
        unused = unused & (lane != chosen)

        right = (lane > k) & (lane < size)
        pivot_row = tl.load(source + chosen.to(tl.int64) * size + lane, right, other=0.0)
        pivot_row = tl.where(pivot == 0, 0.0, pivot_row / pivot)
        tl.debug_barrier()  # every thread has the pivot's row before it is overwritten
        for start in range(0, size, ROWS):
            row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
            inside = (row < size) & right[None, :]
            factor = tl.load(source + row * size + k, row < size, other=0.0)
            values = tl.load(source + row * size + lane[None, :], inside, other=0.0)
            tl.store(scratch + row * size + lane[None, :], values - factor * pivot_row[None, :], inside)
        tl.debug_barrier()  # other threads read these stores in the next round
    tl.store(determinants + matrix, product.to(determinants.dtype.element_ty))
