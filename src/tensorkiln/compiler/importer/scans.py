"""Running totals, and the positions of true elements, which follow from them."""

from __future__ import annotations

import numpy as np

from tensorkiln.compiler.graph import dtypes, maths, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import full, replaced
from tensorkiln.compiler.importer.launching import covering, launch
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

TILE = 2048
# With fewer programs than this, a line that is longer than CHUNK tiles is shared between several.
ENOUGH_PROGRAMS, CHUNK = 256, 8
_ON_HOST = {"add": np.add, "mul": np.multiply, "log_add": np.logaddexp}


def scan(function: str, x: Tensor, axis: int) -> Tensor:
    """The inclusive running "add", "mul" or "log_add" along `axis`, which counts from 0."""
    length, dtype = x.shape[axis], dtypes.computed_as(x.dtype)
    if x.size == 0 or length == 1:
        return x
    if x.value is not None:
        return ops.constant(_ON_HOST[function].accumulate(x.value.astype(dtype), axis, dtype), x.dtype)
    inner = sizes.product(x.shape[axis + 1 :])
    lines = sizes.product(x.shape[:axis]) * inner
    step = covering(length, 2, covering(sizes.typical(length), 256, TILE // covering(inner, most=32)))
    tile_lines = covering(lines, most=TILE // step)
    programs = sizes.ceil_div(lines, tile_lines)
    is_shared = sizes.highest(length) > CHUNK * step and sizes.typical(programs) < ENOUGH_PROGRAMS
    chunk = CHUNK * step if is_shared else sizes.highest(length)
    chunks = sizes.ceil_div(length, chunk) if is_shared else 1
    arguments = [lines, length, inner, chunk, chunks, function, tile_lines, step]
    (y,) = launch("scan.scan_chunks", [x], [(x.shape, dtype)], grid=[programs * chunks], arguments=arguments)
    if is_shared:
        y = _join_chunks(function, y, axis, chunk)
    return ops.cast(y, x.dtype)


def _join_chunks(function: str, y: Tensor, axis: int, chunk: int) -> Tensor:
    identity = maths.identity("max" if function == "log_add" else function, y.dtype)
    totals = scan(function, ops.narrow(y, axis, chunk - 1, y.shape[axis] // chunk, chunk), axis)
    before = ops.view(totals, y.shape, lambda *at: replaced(at, axis, at[axis] // chunk - 1), identity)
    if function != "log_add":
        return ops.apply(function, before, y)
    gap = ops.apply("where", ops.apply("equal", before, y), 0, -ops.apply("abs", before - y))
    return ops.apply("max", before, y) + ops.apply("log1p", ops.apply("exp", gap))


def running_count(flags: Tensor, axis: int) -> Tensor:
    return scan(
        "add", ops.cast(flags, dtypes.INT32 if sizes.highest(flags.shape[axis]) < 2**31 else dtypes.INT64), axis
    )


def true_positions(flags: Tensor, what: str) -> Tensor:
    """Where a vector of bools is true, in order. `what` names their number, for which the host waits."""
    (length,) = flags.shape
    if flags.value is not None:
        return ops.constant(np.flatnonzero(flags.value), dtypes.INT64)
    if length == 0:
        return full([0], 0, dtypes.INT64)
    counts = running_count(flags, 0)
    # All false elements go to one more place at the end.
    places = ops.apply("where", flags, counts - 1, length)
    packed = ops.scatter(full([length + 1], 0, dtypes.INT64), [places], ops.positions([length], 0))
    last = ops.view(counts, (), lambda: [length - 1], fill=0)
    total: Size = ops.read_size(last, 0, sizes.highest(length), what)
    return ops.narrow(packed, 0, 0, total)
