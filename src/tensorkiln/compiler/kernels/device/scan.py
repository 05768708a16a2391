"""Running totals along one axis."""

import triton
import triton.language as tl

from tensorkiln.compiler.kernels.device import maths


@triton.jit
def _log_add(a, b):
    gap = tl.where(a == b, 0.0, -tl.abs(a - b))  # equal infinities have no difference
    return tl.maximum(a, b) + maths.log1p(maths.exp(gap))


@triton.jit
def scan_chunks(
    x, y, lines, length, inner, chunk, chunks, FUNCTION: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr
):
    """Along the middle axis of [outer, length, inner], starting anew at each chunk. `lines` is outer * inner."""
    program = tl.program_id(0)
    line = (program // chunks).to(tl.int64) * LINES + tl.arange(0, LINES)
    origin = line // inner * length * inner + line % inner
    first = (program % chunks).to(tl.int64) * chunk
    end = tl.minimum(first + chunk, length)
    place = tl.arange(0, STEP)[None, :]
    identity: tl.constexpr = 0 if FUNCTION == "add" else 1 if FUNCTION == "mul" else float("-inf")
    carry = tl.full([LINES, 1], identity, y.dtype.element_ty)
    for start in range(first, end, STEP):
        at = place.to(tl.int64) + start
        inside = (line[:, None] < lines) & (at < end)
        offsets = origin[:, None] + at * inner
        values = tl.load(x + offsets, inside, other=0).to(y.dtype.element_ty)
        if FUNCTION == "add":
            totals = carry + tl.cumsum(values, 1)
        elif FUNCTION == "mul":
            totals = carry * tl.cumprod(values, 1)
        else:
            totals = _log_add(carry, tl.associative_scan(values, 1, _log_add))
        tl.store(y + offsets, totals, inside)
        carry = tl.sum(tl.where(place == STEP - 1, totals, 0), 1, keep_dims=True)
