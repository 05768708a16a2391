"""Where a product's operands are, and how their tiles are loaded and padded."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tensorkiln.compiler.graph import constants, indexing
from tensorkiln.compiler.graph.primitives import Arrange, Bound, Index, View
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.kernels.code import Value, type_name
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.compiler.storage import Region, Storage
from tensorkiln.plan.sizes import Size

_FILL_BYTES = 1 << 14  # each program reads its own part, since one line of L2 could not serve them all


def _fill_of(operand: Tensor) -> float:
    source = indexing.through_views(operand, indexing.axes(operand.shape))[0]
    return source.op.fill if isinstance(source.op, View) else 0


def locate(storage: Storage, operand: Tensor, index: Index) -> tuple[Region, Size, tuple[Bound, ...]]:
    """An operand is a view of memory, padded outside its bounds: nothing stands between loads and tensor cores."""
    source, index, bounds = indexing.through_views(operand, index, _fill_of(operand))
    region = storage.region(source)
    assert region is not None, operand
    return region, region.address(index), bounds


def region_of(storage: Storage, operand: Tensor) -> Region:
    return locate(storage, operand, indexing.axes(operand.shape))[0]


def tap_period(left: Tensor) -> int | None:
    """For how many steps along k a padded operand stays inside or outside its bounds: a conv's channels."""
    index = indexing.axes(left.shape)
    bounds = indexing.through_views(left, index, _fill_of(left))[2]
    atoms = (atom for position, _ in bounds for atom in indexing.atoms(position))
    divisors = [atom.operands[1] for atom in atoms if atom.kind == "div" and atom.operands[0] == index[2]]
    return min((divisor for divisor in divisors if isinstance(divisor, int)), default=None)


def load(values: Values, operand: Tensor, index: Index, tiles: frozenset[str], bounds: Sequence[Bound] = ()) -> Value:
    region, address, own = locate(values.storage, operand, index)
    inside = values.indices.holds((*own, *indexing.undecided(bounds)))
    pointer = values.code.pointer(region.buffer, region.dtype, "read")
    return load_padded(values, operand, pointer, values.indices.render(address), inside, tiles)


def load_padded(
    values: Values, operand: Tensor, pointer: Value, offset: Value, inside: Value | None, tiles: frozenset[str]
) -> Value:
    """Asynchronous copies pad only with zeros. For any other byte, they are pointed at a block that is full of it."""
    code, indices, fill = values.code, values.indices, _fill_of(operand)
    if not fill or inside is None:
        return indices.load_at(pointer, offset, inside, tiles)
    # As words, for which the tuner's random data is zero: its tactics read different parts, and must agree.
    words = values.storage.region(_block_of(fill))
    assert words is not None
    block = code.pointer(words.buffer, words.dtype, "read")
    lanes, depth = indices.columns_among(tiles)
    padding = code.let(
        f"{{0}}.to({{1}}.dtype) + tl.program_id(0) % {_FILL_BYTES // depth} * {depth} + {{2}}", block, pointer, lanes
    )
    chosen = code.let("tl.where({0}, {1} + {2}, {3})", inside, pointer, offset, padding)
    return indices.load_at(chosen, Value("0"), None, tiles)


@functools.cache
def _block_of(fill: float) -> Tensor:
    words = constants.constant(np.full(_FILL_BYTES, fill, np.int8).view(np.int32))
    return Tensor(Arrange((0,), words.dtype), (words,), words.shape, words.dtype)


def as_operand(values: Values, left: Tensor, value: Value, inside: Value | None, tiles: frozenset[str]) -> Value:
    """A computed tile that stands for `left`. Past the end of k it must be 0, since 0 * NaN is not."""
    code, dtype = values.code, region_of(values.storage, left).dtype
    if inside:
        value = code.let("tl.where({0}, {1}, {2})", inside, value, values.literal(0, dtype))
    return code.let(f"maths.cast({{0}}, {type_name(dtype)})", values.across(value, tiles))
