"""Attention's pipeline in Gluon, for Hopper. `ring_twins` has the same names for the interpreter.

A fetcher fills the stages of a ring in order, and teams read them. A barrier tells only one filling of its stage from
the next, so a team must not wait for a position that is more than one round of the ring past the last that it saw.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tensorkiln.compiler.kernels.device import teams

meet = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton 3.6 has only the longer name

SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16]))
MASKS = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0]))  # their rows may start anywhere


class Ring(NamedTuple):
    buffers: tuple  # each [stages, rows, columns]
    filled: gl.shared_memory_descriptor  # a barrier for each stage
    emptied: gl.shared_memory_descriptor  # likewise


@gluon.constexpr_function
def vector_layout(itemsize, columns):
    """Up to 16 bytes of a row for each thread. Each warp has the rows that it has of the sums."""
    run = min(16 // itemsize, columns // 2)
    across = columns // run
    return gl.BlockedLayout([across // 2, run], [32 // across, across], [4, 1], [1, 0])


@gluon.constexpr_function
def _buffer_layout(rows, columns, dtype):
    if rows == 1:
        return gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return gl.NVMMASharedLayout.get_default_for([rows, columns], dtype)


@gluon.jit
def as_vectors(x, itemsize: gl.constexpr):
    return gl.convert_layout(x, vector_layout(itemsize, x.shape[1]))


@gluon.jit
def make_buffer(stages: gl.constexpr, rows: gl.constexpr, columns: gl.constexpr, dtype: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [stages, rows, columns], _buffer_layout(rows, columns, dtype))


@gluon.jit
def make_ring(buffers, readers: gl.constexpr):
    stages: gl.constexpr = buffers[0].shape[0]
    filled = teams.make_barriers(stages, 128)  # each of the fetcher's threads publishes
    return Ring(buffers, filled, teams.make_barriers(stages, readers))


@gluon.jit
def claim(ring, position):
    """The stage for `position`, once it is free."""
    stages: gl.constexpr = ring.filled.shape[0]
    mbarrier.wait(ring.emptied.index(position % stages), (position // stages + 1) & 1)
    return position % stages


@gluon.jit
def copy(buffer, stage, pointers, mask):
    teams.load_elements(buffer.index(stage), pointers, mask)


@gluon.jit
def publish(ring, stage):
    async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)


@gluon.jit
def receive(ring, position):
    """The stage for `position`, once it is filled."""
    stages: gl.constexpr = ring.filled.shape[0]
    mbarrier.wait(ring.filled.index(position % stages), (position // stages) & 1)
    return position % stages


@gluon.jit
def release(ring, stage):
    meet()  # one thread arrives for the whole team
    mbarrier.arrive(ring.emptied.index(stage))


@gluon.jit
def read(buffer, stage):
    return buffer.index(stage).load(SUMS)


@gluon.jit
def start_rows(rows: gl.constexpr, columns: gl.constexpr):
    """The peak, total and pending weighted sum of no keys."""
    peak = gl.full([rows], float("-inf"), gl.float32, gl.SliceLayout(1, SUMS))
    weighted = gl.full([rows, columns], 0, gl.float32, teams.product_layout(columns, 16))
    return peak, gl.full([rows], 0, gl.float32, peak.type.layout), hopper.warpgroup_mma_init(weighted)


@gluon.jit
def start_products(queries, slot, keys, stage):
    nothing = gl.full([queries.shape[1], keys.shape[1]], 0, gl.float32, teams.product_layout(keys.shape[1], 16))
    right = keys.index(stage).permute((1, 0))
    return hopper.warpgroup_mma(queries.index(slot), right, nothing, use_acc=False, is_async=True)


@gluon.jit
def add_weighted(pending, powers, values, stage, is_first: gl.constexpr):
    layout: gl.constexpr = gl.DotOperandLayout(0, teams.product_layout(values.shape[2], 16), 2)
    left = gl.convert_layout(powers.to(values.dtype), layout)
    return hopper.warpgroup_mma(left, values.index(stage), pending, use_acc=not is_first, is_async=True)


@gluon.jit
def finish(pending, later: gl.constexpr):
    """The result of a product, after which `later` others were started."""
    return gl.convert_layout(hopper.warpgroup_mma_wait(later, (pending,)), SUMS)
