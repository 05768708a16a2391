"""Where each stored tensor lives: which buffer, at which offset and strides."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from tensorkiln.compiler.fusion import Fusion, Group, is_weight
from tensorkiln.compiler.graph import constants, dtypes, indexing
from tensorkiln.compiler.graph.functions import FUNCTIONS
from tensorkiln.compiler.graph.primitives import Concat, Constant, Custom, Elementwise, Index, Result, Scatter, View
from tensorkiln.compiler.graph.tensor import Tensor, ancestors
from tensorkiln.compiler.layout import VECTOR_BYTES, Layouts
from tensorkiln.plan import sizes
from tensorkiln.plan.program import Buffer
from tensorkiln.plan.sizes import Shape, Size

_MOST_RECOMPUTED = 3  # cheap operations that readers repeat, rather than have one more tensor stored


@dataclass(frozen=True)
class Region:
    buffer: Buffer
    dtype: np.dtype
    strides: Shape
    offset: Size = 0  # in elements, as the strides are
    access: str = "write"  # of those who store here

    def address(self, index: Index) -> Size:
        return indexing.address(index, self.strides) + self.offset


@dataclass
class Storage:
    """Shared by all programs of a plan, so that they share their weights."""

    regions: dict[Tensor, Region] = field(default_factory=dict)
    results: dict[Tensor, list[Region]] = field(default_factory=dict)  # of nodes that have several
    weights: list[np.ndarray] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    _weight_numbers: dict[bytes, int] = field(default_factory=dict)
    _buffer_numbers: Iterator[int] = field(default_factory=itertools.count)

    def region(self, tensor: Tensor) -> Region | None:
        """None for a tensor that its readers compute."""
        if tensor not in self.regions:
            if isinstance(tensor.op, Result):
                return self.results[tensor.inputs[0]][tensor.op.number]
            if is_weight(tensor):
                self.regions[tensor] = self._pack(tensor.inputs[0], tensor.op.order, tensor.op.dtype)  # type: ignore[attr-defined]
            elif (value := tensor.value) is not None and constants.uniform_value(tensor) is None:
                self.regions[tensor] = self._pack(tensor, range(tensor.rank), value.dtype)
        return self.regions.get(tensor)

    def dense_region(self, tensor: Tensor) -> Region:
        """Of what was an Arrange without `vector_axes`, and may now be a reshape of something stored."""
        while isinstance(tensor.op, View):
            tensor = tensor.inputs[0]
        region = self.region(tensor)
        assert region is not None and region.offset == 0
        return region

    def allocate(self, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Region:
        buffer = Buffer("arena", next(self._buffer_numbers), sizes.product(shape) * dtype.itemsize)
        return Region(buffer, dtype, indexing.dense_strides(shape, order))

    def counters(self, count: Size) -> Buffer:
        return Buffer("counters", next(self._buffer_numbers), count * dtypes.INT32.itemsize)

    def status(self, fault: str) -> tuple[Region, int]:
        """Where a kernel reports `fault`, and by which number."""
        if fault not in self.faults:
            self.faults.append(fault)
        return Region(Buffer("status", 0, dtypes.INT32.itemsize), dtypes.INT32, ()), self.faults.index(fault) + 1

    def _pack(self, constant: Tensor, order: Sequence[int], dtype: np.dtype) -> Region:
        assert constant.value is not None
        with np.errstate(over="ignore"):
            packed = constant.value.transpose(order).astype(dtype, order="C").reshape(-1).view(np.uint8)
        number = self._weight_numbers.setdefault(xxhash.xxh3_128_digest(packed.data), len(self.weights))
        if number == len(self.weights):
            self.weights.append(packed)
        return Region(Buffer("weight", number, packed.nbytes), dtype, indexing.dense_strides(constant.shape, order))


def assign_storage(fusion: Fusion, layouts: Layouts, storage: Storage) -> None:
    """Fill in each group's stores and live members. The graph's inputs and outputs have their regions already."""
    placed: dict[Tensor, Region] = {}  # members that are written into a concat anyway
    for whole, parts in reversed(fusion.assembled.items()):
        _assemble(whole, parts, fusion, layouts, storage, placed)

    read: set[Tensor] = set()  # by later units; only members among them matter
    for unit in reversed(fusion.units):
        if isinstance(unit, Tensor):
            continue
        root = unit.root
        if isinstance(root.op, Custom):
            storage.results[root] = [storage.allocate(shape, dtype) for shape, dtype in root.op.results]
            unit.live = [root]
            continue
        if isinstance(root.op, Scatter):
            unit.stores.append((root, replace(storage.regions[root], access="update")))
            unit.live, operands = [root], list(root.inputs[1:])
        else:
            for member in _members_to_store(unit, read, layouts):
                if member in placed and _can_stand_for(placed[member], member, layouts):
                    storage.regions[member] = placed[member]
                    continue
                if member not in storage.regions:
                    storage.regions[member] = storage.allocate(
                        member.shape, layouts.dtype[member], layouts.order[member]
                    )
                unit.stores.append((member, storage.regions[member]))
            needed = ancestors([member for member, _ in unit.stores], lambda x, unit=unit: x not in unit.members)  # type: ignore[misc]
            unit.live = [tensor for tensor in needed if tensor in unit.members]
            operands = [tensor for tensor in needed if tensor not in unit.members]
        read.update(
            ancestors(
                operands, lambda x: x in read or x in fusion.home or x in fusion.assembled or isinstance(x.op, Result)
            )
        )


def _members_to_store(group: Group, read: set[Tensor], layouts: Layouts) -> list[Tensor]:
    for member in reversed(group.members):
        if member in read and isinstance(member.op, View) and member is not group.root:
            read.add(member.inputs[0])
    stored, depths = [], dict[Tensor, int]()  # how many operations each member is from what is stored
    for member in group.members:
        operands = [x for x in member.inputs if not isinstance(x.op, Constant) and not is_weight(x)]
        is_cheap = (
            isinstance(member.op, Elementwise) and FUNCTIONS[member.op.function].cost == 1 and len(set(operands)) == 1
        )
        if (
            member not in layouts.stored
            and operands
            and member is not group.root
            and all(x in depths for x in operands)
        ):
            depth = depths[operands[0]] + (not isinstance(member.op, View))
            if isinstance(member.op, View) or (is_cheap and depth <= _MOST_RECOMPUTED):
                depths[member] = depth
                continue
        if member in read or member in layouts.stored:
            stored.append(member)
            depths[member] = 0
    return stored


def _assemble(
    whole: Tensor, parts: list[Tensor], fusion: Fusion, layouts: Layouts, storage: Storage, placed: dict[Tensor, Region]
) -> None:
    axis = whole.op.axis if isinstance(whole.op, Concat) else None
    starts = list(itertools.accumulate((0 if axis is None else part.shape[axis] for part in parts), initial=0))

    def pieces(region: Region) -> list[Region]:
        stride = 0 if axis is None else region.strides[axis]
        return [replace(region, offset=region.offset + start * stride) for start in starts[:-1]]

    # In a dense block, each concat is the start of the next.
    first = placed.get(parts[0])
    if first and pieces(first) == [placed.get(part) for part in parts] and _can_stand_for(first, whole, layouts):
        storage.regions[whole] = first
        return
    region = storage.allocate(whole.shape, layouts.dtype[whole], layouts.order[whole])
    storage.regions[whole] = region = replace(region, access="fill")
    for part, piece in zip(parts, pieces(region), strict=True):
        fusion.home[part].stores.append((part, piece))
        placed.setdefault(part, piece)


def _can_stand_for(region: Region, tensor: Tensor, layouts: Layouts) -> bool:
    """Whether readers are as well off with this part of a larger tensor."""
    if region.dtype != layouts.dtype[tensor]:
        return False
    if tensor not in layouts.stored:
        return True
    *outer, innermost = [axis for axis in layouts.order[tensor] if tensor.shape[axis] != 1] or [0]
    starts = (region.offset, *(region.strides[axis] for axis in outer))
    width = np.gcd(VECTOR_BYTES // region.dtype.itemsize, sizes.known_factor(tensor.shape[innermost]))
    return region.strides[innermost] == 1 and all(sizes.known_factor(start) % width == 0 for start in starts)
