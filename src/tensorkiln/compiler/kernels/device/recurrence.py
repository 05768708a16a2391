"""All the time steps of a recurrent layer in one kernel.

    projected  [steps, batch, directions, hidden * SLOTS]  the input's part of each gate, with the biases
    weights    [directions, hidden, hidden * SLOTS]
    states     [directions, batch, hidden]
    peepholes  [directions, 3, hidden]
    y          [steps, batch, directions, hidden]

LAYER is (directions, hidden, SLOTS, turns per step, whether the first direction is reversed, whether there are
lengths, whether there are peepholes). With no steps, one idle turn passes the initial states on.
"""

import triton
import triton.language as tl

from tensorkiln.compiler.kernels.device import maths
from tensorkiln.compiler.kernels.device.cells import advance


@triton.jit
def _time(turn, steps, direction, LAYER: tl.constexpr):
    step = (turn // LAYER[3]).to(tl.int64)
    return tl.where(direction + LAYER[4] > 0, steps - 1 - step, step)


@triton.jit
def _load_inputs(projected, time, row, column, direction, steps, batch, LAYER: tl.constexpr):
    width: tl.constexpr = LAYER[1] * LAYER[2]
    inside = (time >= 0) & (time < steps) & (row < batch) & (column < width)
    return tl.load(projected + ((time * batch + row) * LAYER[0] + direction) * width + column, inside, other=0.0)


@triton.jit
def _load_weights(weights, k, column, direction, LAYER: tl.constexpr):
    width: tl.constexpr = LAYER[1] * LAYER[2]
    offsets = (direction.to(tl.int64) * LAYER[1] + k[:, None]) * width + column
    return tl.load(weights + offsets, (k[:, None] < LAYER[1]) & (column < width), other=0.0)


@triton.jit
def _finish_turn(sums, h, c, y, lengths, peepholes, turn, row, unit, direction, steps, batch, LAYER, CELL):
    """Apply the cell and store the output. Rows that are past their length keep their state, and give zeros."""
    hidden: tl.constexpr = LAYER[1]
    time = _time(turn, steps, direction, LAYER)
    phase = turn % LAYER[3]
    inside = (row < batch) & (unit < hidden) & (steps > 0)
    active = inside
    if LAYER[5]:
        active = inside & (time < tl.load(lengths + row, row < batch, other=0))
    if LAYER[6]:
        own = peepholes + direction * 3 * hidden + unit
        real = unit < hidden
        gates = (tl.load(own, real, 0.0), tl.load(own + hidden, real, 0.0), tl.load(own + 2 * hidden, real, 0.0))
        new_h, new_c, vector = advance(sums, h, c, gates, phase, CELL)
    else:
        new_h, new_c, vector = advance(sums, h, c, None, phase, CELL)
    output = y + ((time * batch + row) * LAYER[0] + direction) * hidden + unit
    tl.store(output, tl.where(active, new_h, 0.0), inside & (phase == LAYER[3] - 1))
    return tl.where(active, new_h, h), tl.where(active, new_c, c), tl.where(active, vector, h)


@triton.jit
def recur_alone(
    projected,
    weights,
    initial_h,
    initial_c,
    lengths,
    peepholes,
    y,
    last_h,
    last_c,
    steps,
    batch,
    LAYER: tl.constexpr,
    CELL: tl.constexpr,
    UNITS: tl.constexpr,
):
    """One program for each sequence and direction, which holds all the weights in registers."""
    hidden: tl.constexpr = LAYER[1]
    row = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1)
    unit = tl.arange(0, UNITS)[None, :]
    column = tl.arange(0, UNITS * LAYER[2])[None, :]
    state = (direction.to(tl.int64) * batch + row) * hidden + unit
    h = tl.load(initial_h + state, unit < hidden, other=0.0)
    c = tl.load(initial_c + state, unit < hidden, other=0.0)
    matrix = _load_weights(weights, tl.arange(0, UNITS), column, direction, LAYER).to(h.dtype)
    vector = h
    turn = direction * 0
    inputs = _load_inputs(projected, _time(turn, steps, direction, LAYER), row, column, direction, steps, batch, LAYER)
    for _ in range(steps * LAYER[3]):
        # Loading a turn ahead hides the latency.
        time = _time(turn + 1, steps, direction, LAYER)
        following = _load_inputs(projected, time, row, column, direction, steps, batch, LAYER)
        sums = inputs + tl.sum(tl.reshape(vector, [UNITS, 1]) * matrix, 0, keep_dims=True)
        h, c, vector = _finish_turn(
            sums, h, c, y, lengths, peepholes, turn, row, unit, direction, steps, batch, LAYER, CELL
        )
        inputs = following
        turn += 1
    tl.store(last_h + state, h, unit < hidden)
    tl.store(last_c + state, c, unit < hidden)


@triton.jit
def recur_together(
    projected,
    weights,
    initial_h,
    initial_c,
    lengths,
    peepholes,
    y,
    last_h,
    last_c,
    vectors,  # two states, written in alternate turns
    counters,  # the next ticket; then for each team, the tasks done
    steps,
    batch,
    LAYER: tl.constexpr,
    CELL: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A task is one turn of a tile of rows and units. A team is the tiles of the same rows and direction.

    Tasks are handed out by ticket and wait only for earlier tickets, so this ends however few programs fit on the GPU.
    """
    hidden: tl.constexpr = LAYER[1]
    team_size: tl.constexpr = (hidden + UNITS - 1) // UNITS
    teams = (batch + ROWS - 1) // ROWS * LAYER[0]
    tasks = tl.maximum(steps * LAYER[3], 1) * teams * team_size
    ticket = tl.atomic_add(counters, 1)
    while ticket < tasks:
        tile = ticket % team_size
        team = ticket // team_size % teams
        turn = (ticket // team_size // teams).to(tl.int32)
        direction = team % LAYER[0]
        row = (team // LAYER[0]).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        unit = tile * UNITS + tl.arange(0, UNITS)[None, :]
        column = tile * (UNITS * LAYER[2]) + tl.arange(0, UNITS * LAYER[2])[None, :]
        k = tl.arange(0, DEPTH)
        time = _time(turn, steps, direction, LAYER)
        sums = _load_inputs(projected, time, row, column, direction, steps, batch, LAYER)
        if ROWS == 1:  # fetched while the turn before is still at work
            matrix = _load_weights(weights, k, column, direction, LAYER)
        done = 0
        while done < turn * team_size:
            done = tl.atomic_add(counters + 1 + team, 0, sem="acquire")

        # Other programs wrote these, so the loads go past this multiprocessor's cache.
        origin = (direction.to(tl.int64) * batch + row) * hidden
        inside = (row < batch) & (unit < hidden)
        h = tl.load(tl.where(turn == 0, initial_h, last_h) + origin + unit, inside, 0.0, cache_modifier=".cg")
        c = tl.load(tl.where(turn == 0, initial_c, last_c) + origin + unit, inside, 0.0, cache_modifier=".cg")
        parity = (turn % 2).to(tl.int64)
        source = tl.where(turn == 0, initial_h, vectors + (1 - parity) * batch * (LAYER[0] * hidden)) + origin
        if ROWS == 1:
            for start in tl.static_range(0, hidden, DEPTH):
                if start > 0:
                    matrix = _load_weights(weights, start + k, column, direction, LAYER)
                part = tl.load(source + start + k[:, None], start + k[:, None] < hidden, 0.0, cache_modifier=".cg")
                sums += tl.sum(part * matrix.to(part.dtype), 0, keep_dims=True)
        else:
            for start in tl.range(0, hidden, DEPTH, num_stages=3):
                real = (row < batch) & (start + k[None, :] < hidden)
                part = tl.load(source + start + k[None, :], real, 0.0, cache_modifier=".cg")
                block = _load_weights(weights, start + k, column, direction, LAYER)
                sums = maths.dot(maths.cast(part, block.dtype), block, sums, PRECISION)

        h, c, vector = _finish_turn(
            sums, h, c, y, lengths, peepholes, turn, row, unit, direction, steps, batch, LAYER, CELL
        )
        tl.debug_barrier()  # every thread has read the states that are now overwritten
        tl.store(last_h + origin + unit, h, inside)
        tl.store(last_c + origin + unit, c, inside)
        tl.store(vectors + parity * batch * (LAYER[0] * hidden) + origin + unit, vector, inside)
        tl.debug_barrier()  # one thread publishes the stores of all
        tl.atomic_add(counters + 1 + team, 1, sem="release")
        ticket = tl.atomic_add(counters, 1)

    if ticket == tasks + tl.num_programs(0) - 1:  # every other program has left its loop
        for start in range(0, teams + 1, 128):
            place = start + tl.arange(0, 128)
            tl.store(counters + place, 0, place <= teams)
