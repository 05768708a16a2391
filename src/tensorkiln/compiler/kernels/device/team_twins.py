"""Stand-ins for `teams`, for Triton's interpreter, which lacks Gluon. The roles run one after another."""

from dataclasses import dataclass, field
from typing import Any

import triton
import triton.language as tl

from tensorkiln.compiler.kernels.device import twins

jit, language = triton.jit, tl
FETCHER, SUMS = -1, None


@dataclass
class Ring:
    """It has a stage for every step."""

    held_steps: int
    lefts: dict[int, Any] = field(default_factory=dict)
    rights: dict[int, Any] = field(default_factory=dict)


def copy_layout(itemsize, depth):
    return None


def lanes(count, axis, layout):
    return tl.expand_dims(tl.arange(0, count), 1 - axis)


def as_sums(x):
    return x


def store(pointers, value, mask=None):
    tl.store(pointers, value, mask)


def make_outlet(matrix):
    return None


def make_ring(right, rows, stages, held_steps, gathers):
    return Ring(held_steps)


def make_inlet(matrix, pieces):
    return matrix, []


def publish_barriers():
    pass


def specialize(roles, warps, registers):
    for work, arguments in reversed(roles):  # the fetcher first
        work(*arguments)


def hold(ring, right, column):
    for step in range(ring.held_steps):
        fetch_right(ring, step, right, column, step * right.block_shape[1])


def claim(ring, position, nbytes):
    return _number(position)


def fetch_left(ring, stage, matrix, row, k):
    ring.lefts[_number(stage)] = matrix.load([row, k])


def fetch_right(ring, stage, matrix, column, k):
    ring.rights[_number(stage)] = matrix.load([column, k])


def gather_left(ring, stage, pointers, mask):
    ring.lefts[_number(stage)] = tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)


def multiply(ring, role, lap, steps, is_held, dtype):
    total = None
    for step in range(steps):
        stage = (_number(lap) * 2 + role) * steps + step
        left, right = ring.lefts.pop(stage), ring.rights[step if is_held else stage]
        total = tl.zeros((left.shape[0], right.shape[0]), dtype) if total is None else total
        total = twins.dot(left, tl.trans(right), total, "")
    return total


def request(inlets, role, row, column):
    for _, corner in inlets:
        corner[:] = row, column


def receive(inlet, role, lap, place):
    matrix, (row, column) = inlet
    return matrix.load([row, column + place * matrix.block_shape[1]])


def send(matrix, tiles, role, row, column, value):
    matrix.store([row, column], value)


def send_back(matrix, inlet, role, place, row, column, value):
    matrix.store([row, column], value)


def _number(x):
    return x.__index__()
