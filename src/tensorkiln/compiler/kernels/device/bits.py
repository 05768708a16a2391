"""Raw bits: read as another type, or drawn at random."""

import time

import triton
import triton.language as tl

if triton.knobs.runtime.interpret:

    def clock():
        return tl.full((), time.time_ns(), tl.int64)
else:
    from triton.language.extra.cuda import globaltimer as clock


@triton.jit
def reinterpret(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < count).to(y.dtype.element_ty, bitcast=True), at < count)


@triton.jit
def noise(y, count, SEED: tl.constexpr, FRESH: tl.constexpr, NORMAL: tl.constexpr, BLOCK: tl.constexpr):
    """Uniform in [0, 1), or normal. A replayed graph has the same arguments, so fresh numbers come from the clock."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    seed = tl.full((), SEED, tl.int64)
    if FRESH:
        seed ^= clock()
    tl.store(y + at, tl.randn(seed, at) if NORMAL else tl.rand(seed, at), at < count)
