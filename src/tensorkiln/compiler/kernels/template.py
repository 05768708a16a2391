"""What all kinds of kernel have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from tensorkiln.compiler.fusion import Group
from tensorkiln.compiler.graph import indexing
from tensorkiln.compiler.graph.primitives import Index
from tensorkiln.compiler.kernels.code import BACKWARDS, Code, Draft
from tensorkiln.compiler.kernels.indices import Indices
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.storage import Storage
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

# The interpreter's time goes by statements, not by elements, so it gets the largest tiles that Triton allows.
EMULATED_TILE = 1 << 18
_SWEPT_SHARE = 32  # a kernel with fewer elements than L2's bytes over this evicts little

Tactic = TypeVar("Tactic")


@dataclass(eq=False)
class Template(ABC, Generic[Tactic]):
    """Ways to compute one group. A tactic's `str` names it in engines and timing caches."""

    group: Group
    storage: Storage
    options: Options

    is_timed: ClassVar[bool] = True  # on random data

    @property
    def parts(self) -> Sequence[Template[Any]]:
        """The templates whose work it does."""
        return (self,)

    @abstractmethod
    def tactics(self) -> list[Tactic]:
        """Those worth timing at the options' effort, with the likeliest first."""

    @cached_property
    def tactics_by_name(self) -> dict[str, Tactic]:
        return {str(tactic): tactic for tactic in self.tactics()}

    @abstractmethod
    def draft(self, tactic: Tactic) -> Draft: ...

    def start(self) -> Values:
        return Values(self.group, self.storage, self.options.target)

    def swept(self, indices: Indices, number: Size, count: Size) -> Size:
        """`number`, or as far from the end of range(count) if the kernel is large and goes backwards."""
        elements = max(sizes.typical(sizes.product(part.group.domain)) for part in self.parts)
        if elements * _SWEPT_SHARE < self.options.target.l2_bytes:
            return number
        ways = map(indices.render, (BACKWARDS, count - 1 - number, number))
        return indices.variable("swept", count, indices.code.let("tl.where({0} != 0, {1}, {2})", *ways))

    def program(self, indices: Indices, count: Size) -> Size:
        return self.swept(indices, indices.program(count), count)

    def hand_over(self, code: Code, programs: Size) -> None:
        """Let the next kernel start, unless it would take room that this one's later programs need."""
        if sizes.typical(programs) <= 2 * self.options.target.multiprocessors:
            code.start_next()

    def extent(self, axes: Sequence[int]) -> Size:
        return sizes.product(self.group.domain[axis] for axis in axes)

    def position(self, *parts: tuple[Sequence[int], Size]) -> Index:
        """An index into the domain, from flat positions in some runs of its axes. Other axes are at 0."""
        index: dict[int, Size] = {}
        for axes, flat in parts:
            index.update(
                zip(axes, indexing.unflatten(flat, tuple(self.group.domain[axis] for axis in axes)), strict=True)
            )
        return tuple(index.get(axis, 0) for axis in range(len(self.group.domain)))
