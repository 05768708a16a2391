"""Code for the statistics of folded norms, in any kernel whose tiles are rows by columns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkiln.compiler.graph import indexing
from tensorkiln.compiler.graph.primitives import Index, RowStatistic, RunMoment
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.kernels.code import Value, power_of_two, type_name
from tensorkiln.compiler.kernels.indices import COLUMNS
from tensorkiln.compiler.storage import Region
from tensorkiln.plan import sizes

if TYPE_CHECKING:
    from tensorkiln.compiler.kernels.values import Values

_RUNS_AT_ONCE = 16  # four threads share a row of these, as they share a row of a product's tile


def run_moment(values: Values, tensor: Tensor, op: RunMoment) -> tuple[Index, Value]:
    """The runs that the current tile covers, and their moments."""
    code, indices, (source,) = values.code, values.indices, tensor.inputs
    is_member, count = source in values.group.members, tensor.shape[-1]
    column = (values.index_of(source) if is_member else values.position)[-1]
    first, width = indices.spans[column]
    assert width % op.run == 0
    _, lanes = indices.lanes(width // op.run, COLUMNS)
    runs = code.let("{0} + {1}", indices.render(first // op.run), lanes, stem="run")
    if not sizes.known_le(first + width, source.shape[-1]):
        indices.mask_past(lanes, runs, count)
    x = values.member(source) if is_member else values.at(source, values.position)
    stored = code.let(f"maths.cast(maths.cast({{0}}, {type_name(op.dtype)}), tl.float32)", x)
    moment = code.let(f"maths.norms.run_moment({{0}}, {op.run}, {op.kind!r})", stored)
    tiles = x.tiles - indices.render(column).tiles | lanes.tiles
    index = (*values.index_of(tensor)[:-1], indices.variable("run", count, runs))
    return index, Value(moment.text, moment.level, tiles)


def row_statistic(values: Values, tensor: Tensor, op: RowStatistic) -> Value:
    """The loads may be hoisted over a product's loop. The sums are not, since they would wait for the loads."""
    code, row, count = values.code, values.index_of(tensor)[:-1], sizes.highest(tensor.inputs[0].shape[-1])
    if found := code.recall((tensor, row)):
        return found
    width = min(power_of_two(count), _RUNS_AT_ONCE)
    (lane, lanes), chunks = values.indices.lanes(width, COLUMNS), []
    for moments in tensor.inputs[: op.moments]:
        runs = (start + lane for start in range(0, count, width))
        chunks.append([values.at(moments, (*row, run), indexing.undecided([(run, count)])) for run in runs])
    arguments = [*(f"({', '.join(map(str, each))},)" for each in chunks), count]
    arguments += [] if op.function == "row_mean" else [lanes, op.run, op.epsilon]
    call, name = f"maths.norms.{op.function}({', '.join(map(str, arguments))})", code.fresh("row")
    tiles = chunks[0][0].tiles - lanes.tiles
    code.line(f"{name} = {call}" if tiles else f"{name} = tl.sum({call})")  # a lone row has a scalar
    return code.remember((tensor, row), code.here(name, tiles))


def load_beside_tile(values: Values, region: Region, index: Index, inside: Value | None) -> Value:
    """A stored RowStatistic, for a product's epilogue."""
    code, indices = values.code, values.indices
    offset = indices.render(region.address(index))
    if inside or len(offset.tiles) != 1:
        return indices.load(region, index, inside)
    return indices.load_column(code.pointer(region.buffer, region.dtype, "read"), offset)
