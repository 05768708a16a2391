"""A product's pipeline in Gluon, for Hopper. `team_twins` has the same names for the interpreter.

A program has a fetcher and two teams, of four warps each. The fetcher fills a ring of stages in shared memory, each
with one step's operands. The teams take tiles in turn: one has the tensor cores while the other is in its epilogue.

Loops carry no counters but their own: Triton 3.6 silently fails to carry a variable that starts as a copy of another.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

jit, language, specialize = gluon.jit, gl, gl.warp_specialize
publish_barriers = hopper.fence_async_shared  # to the copy engine
# Triton 3.6 has only the longer names.
_load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_store_tile = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
load_elements = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

FETCHER = gl.constexpr(-1)  # the teams have the roles 0 and 1
_HELD = gl.constexpr(2)
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_FEW_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]))


class Ring(NamedTuple):
    lefts: gl.shared_memory_descriptor  # [stages, rows, depth]
    rights: gl.shared_memory_descriptor  # [stages, columns, depth], or all steps if they are held
    filled: gl.shared_memory_descriptor  # a barrier for each stage
    emptied: gl.shared_memory_descriptor  # likewise
    turns: gl.shared_memory_descriptor  # a barrier for each team, and at _HELD one for the weights that are held


@gluon.constexpr_function
def copy_layout(itemsize, depth):
    across = depth * itemsize // 16
    return gl.BlockedLayout([1, 16 // itemsize], [32 // across, across], [4, 1], [1, 0])


@gluon.constexpr_function
def product_layout(columns, bits):
    widest = 128 if bits == 8 else 256  # Triton 3.6 lacks the widest instruction for int8
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(columns, widest), 256 // bits])


@jit
def lanes(count: gl.constexpr, axis: gl.constexpr, layout: gl.constexpr):
    return gl.expand_dims(gl.arange(0, count, gl.SliceLayout(1 - axis, layout)), 1 - axis)


@jit
def as_sums(x):
    return gl.convert_layout(x, SUMS)


@jit
def store(pointers, value, mask=None):
    """A sum across a tile has a layout of its own. In the tile's, it would be stored once for each column."""
    if len(pointers.shape) == 2:
        layout: gl.constexpr = SUMS if pointers.shape[1] > 8 else _FEW_SUMS
        pointers = gl.convert_layout(pointers, layout)
        if len(value.shape) == 2:
            value = gl.convert_layout(value, layout)
        if mask is not None and len(mask.shape) == 2:
            mask = gl.convert_layout(mask, layout)
    gl.store(pointers, value, mask)


@jit
def make_barriers(count: gl.constexpr, arrivals: gl.constexpr):
    """Some role must use them, or Triton gives their memory to a tile.

    The GPU keeps barriers in a cache, and would write them over that tile whenever it switches to another process.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(count):
        mbarrier.init(barriers.index(number), arrivals)
    return barriers


@jit
def _tiles_for(matrix, count: gl.constexpr):
    shape: gl.constexpr = matrix.block_type.shape
    return gl.allocate_shared_memory(matrix.dtype, [count, shape[0], shape[1]], matrix.layout)


@jit
def make_ring(right, rows: gl.constexpr, stages: gl.constexpr, held_steps: gl.constexpr, gathers: gl.constexpr):
    lefts = gl.allocate_shared_memory(right.dtype, [stages, rows, right.block_type.shape[1]], right.layout)
    rights = _tiles_for(right, held_steps if held_steps else stages)
    filled = make_barriers(stages, 129 if gathers else 1)  # `claim`, and each thread in `gather_left`
    return Ring(lefts, rights, filled, make_barriers(stages, 1), make_barriers(3, 1))


@jit
def make_inlet(matrix, pieces: gl.constexpr):
    """For a matrix that the epilogue reads."""
    return matrix, _tiles_for(matrix, 2 * pieces), make_barriers(2, 1)


@jit
def make_outlet(matrix):
    return _tiles_for(matrix, 2)


@jit
def hold(ring, right, column):
    """Fetch all steps of the right operand, once."""
    steps: gl.constexpr = ring.rights.shape[0]
    mbarrier.expect(ring.turns.index(_HELD), steps * right.block_type.nbytes)
    for step in range(steps):
        _load_tile(right, [column, step * ring.rights.shape[2]], ring.turns.index(_HELD), ring.rights.index(step))


@jit
def claim(ring, position, nbytes: gl.constexpr):
    """The stage for the program's step number `position`, once it is free. Tensor maps will bring it `nbytes`."""
    stages: gl.constexpr = ring.filled.shape[0]
    stage = position % stages
    mbarrier.wait(ring.emptied.index(stage), (position // stages + 1) & 1)
    if nbytes:
        mbarrier.expect(ring.filled.index(stage), nbytes)
    else:
        mbarrier.arrive(ring.filled.index(stage))
    return stage


@jit
def fetch_left(ring, stage, matrix, row, k):
    _load_tile(matrix, [row, k], ring.filled.index(stage), ring.lefts.index(stage))


@jit
def fetch_right(ring, stage, matrix, column, k):
    _load_tile(matrix, [column, k], ring.filled.index(stage), ring.rights.index(stage))


@jit
def gather_left(ring, stage, pointers, mask):
    load_elements(ring.lefts.index(stage), pointers, mask)
    async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)


@jit
def multiply(ring, role: gl.constexpr, lap, steps: gl.constexpr, is_held: gl.constexpr, dtype: gl.constexpr):
    """The sums of the tile that this team takes after `lap` others."""
    stages: gl.constexpr = ring.filled.shape[0]
    rows: gl.constexpr = ring.lefts.shape[1]
    columns: gl.constexpr = ring.rights.shape[1]
    layout: gl.constexpr = product_layout(columns, ring.lefts.dtype.primitive_bitwidth)
    total = hopper.warpgroup_mma_init(gl.zeros([rows, columns], dtype, layout))
    if is_held:
        mbarrier.wait(ring.turns.index(_HELD), 0)
    # A stage's barrier tells only one filling from the next, so neither team may look further ahead.
    mbarrier.wait(ring.turns.index(role), (lap + 1 - role) & 1)
    first = (lap * 2 + role) * steps
    for step in range(steps):
        stage = (first + step) % stages
        mbarrier.wait(ring.filled.index(stage), ((first + step) // stages) & 1)
        right = ring.rights.index(step if is_held else stage).permute((1, 0))
        total = hopper.warpgroup_mma(ring.lefts.index(stage), right, total, is_async=True)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (total,)))
        mbarrier.arrive(ring.emptied.index((stage + stages - 1) % stages), pred=step > 0)
    mbarrier.arrive(ring.turns.index(1 - role))
    sums = hopper.warpgroup_mma_wait(0, (total,))
    mbarrier.arrive(ring.emptied.index((first + steps - 1) % stages))
    return sums


@jit
def request(inlets, role: gl.constexpr, row, column):
    """Start fetching this team's tile of each matrix that the epilogue reads."""
    for number in gl.static_range(len(inlets)):
        tma.store_wait(0)  # `send_back` may have used the same memory
        _request(inlets[number][0], inlets[number][1], inlets[number][2], role, row, column)


@jit
def _request(matrix, tiles, barriers, role: gl.constexpr, row, column):
    pieces: gl.constexpr = tiles.shape[0] // 2
    mbarrier.expect(barriers.index(role), pieces * matrix.block_type.nbytes)
    for place in gl.static_range(pieces):
        corner = [row, column + place * tiles.shape[2]]
        _load_tile(matrix, corner, barriers.index(role), tiles.index(role * pieces + place))


@jit
def receive(inlet, role: gl.constexpr, lap, place):
    """A piece of the tile that this team requested after `lap` others."""
    _, tiles, barriers = inlet
    mbarrier.wait(barriers.index(role), lap & 1)
    return tiles.index(role * tiles.shape[0] // 2 + place).load(SUMS)


@jit
def send(matrix, tiles, role: gl.constexpr, row, column, value):
    tma.store_wait(0)  # until the last piece has left shared memory
    _send(matrix, tiles.index(role), row, column, value)


@jit
def send_back(matrix, inlet, role: gl.constexpr, place, row, column, value):
    """`send`, by way of the memory that a piece was received in."""
    tiles = inlet[1]
    _send(matrix, tiles.index(role * tiles.shape[0] // 2 + place), row, column, value)


@jit
def _send(matrix, piece, row, column, value):
    piece.store(value)
    hopper.fence_async_shared()
    _store_tile(matrix, [row, column], piece)
