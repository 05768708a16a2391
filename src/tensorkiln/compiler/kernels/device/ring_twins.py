"""Stand-ins for `rings`, for Triton's interpreter. The fetcher runs first, so a ring has a stage for every position."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import triton.language as tl

from tensorkiln.compiler.kernels.device import twins

SUMS = MASKS = None


@dataclass
class Ring:
    buffers: tuple[dict[int, Any], ...]
    readers: int
    awaited: Counter[int] = field(default_factory=Counter)  # the releases that each stage has yet to get


def vector_layout(itemsize, columns):
    return None


def as_vectors(x, itemsize):
    return x


def make_buffer(stages, rows, columns, dtype):
    return {}


make_ring = Ring


def claim(ring, position):
    return position


def copy(buffer, stage, pointers, mask):
    buffer[int(stage)] = tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)


def publish(ring, stage):
    ring.awaited[int(stage)] = ring.readers


def receive(ring, position):
    assert ring.awaited[int(position)] > 0, "a GPU would wait for ever"
    return position


def release(ring, stage):
    ring.awaited[int(stage)] -= 1
    if not ring.awaited[int(stage)]:
        for buffer in ring.buffers:
            del buffer[int(stage)]


def read(buffer, stage):
    return buffer[int(stage)]


def start_rows(rows, columns):
    peak = tl.full((rows,), float("-inf"), tl.float32)
    return peak, tl.full((rows,), 0, tl.float32), tl.full((rows, columns), 0, tl.float32)


def start_products(queries, slot, keys, stage):
    left, right = read(queries, slot), tl.trans(read(keys, stage))
    return twins.dot(left, right, tl.full((left.shape[0], right.shape[1]), 0, tl.float32), "")


def add_weighted(pending, powers, values, stage, is_first):
    right = read(values, stage)
    return twins.dot(twins.convert_float(powers, right.dtype), right, pending, "")


def finish(pending, later):
    return pending
