"""Which tensors each kernel computes, and which of them it stores.

Each tensor is a member of one group, computed once per position of the group's domain; or it is free, and computed
again wherever it is read. A tensor may only join the latest group that it depends on, so groups never form a cycle.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tensorkiln.compiler.graph import indexing
from tensorkiln.compiler.graph.functions import FUNCTIONS
from tensorkiln.compiler.graph.maths import UNROLLED
from tensorkiln.compiler.graph.primitives import (
    Arrange,
    Attention,
    Concat,
    Constant,
    Custom,
    Elementwise,
    If,
    Index,
    Input,
    Loop,
    MatMul,
    ReadSize,
    Reduce,
    Require,
    Result,
    RowStatistic,
    RunMoment,
    Scatter,
    View,
)
from tensorkiln.compiler.graph.tensor import Graph, Tensor, ancestors
from tensorkiln.compiler.layout import Layouts
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape

if TYPE_CHECKING:
    from tensorkiln.compiler.storage import Region

_MOST_MEMBERS = 96
# In operations per element: the most to compute inside a reader, and the most to compute more than once.
_MOST_INLINED, _MOST_REPEATED = 48, 12
_MOST_INLINED_PARTS = 8
_LONGEST_TAKEN_ROW = 8192


@dataclass(eq=False)
class Group:
    root: Tensor
    domain: Shape
    order: tuple[int, ...]  # of the domain's axes longer than 1, from outermost to innermost
    members: dict[Tensor, Index]  # each one's index, in `axes(domain)`
    live: list[Tensor] = field(default_factory=list)  # the members that it has to compute
    stores: list[tuple[Tensor, Region]] = field(default_factory=list)

    @property
    def run(self) -> int:
        """Columns that a tile must not divide, since it gives their moments."""
        return max((x.op.run for x in self.live if isinstance(x.op, RunMoment)), default=1)


@dataclass
class Fusion:
    units: list[Group | Tensor] = field(default_factory=list)  # in running order; tensors are control flow and checks
    home: dict[Tensor, Group] = field(default_factory=dict)
    # Concats and scatters that kernels write in place, with the members that make their parts.
    assembled: dict[Tensor, list[Tensor]] = field(default_factory=dict)


def is_weight(tensor: Tensor, graph_outputs: frozenset[Tensor] = frozenset()) -> bool:
    return isinstance(tensor.op, Arrange) and tensor.inputs[0].value is not None and tensor not in graph_outputs


def fuse(graph: Graph, layouts: Layouts) -> Fusion:
    fuser = _Fuser(graph, layouts)
    for tensor in graph.tensors():
        fuser.visit(tensor)
    return fuser.fusion


class _Fuser:
    def __init__(self, graph: Graph, layouts: Layouts) -> None:
        self.fusion, self.layouts = Fusion(), layouts
        self._users, self._outputs = graph.users(), frozenset(graph.outputs)
        self._latest: dict[Tensor, int] = {}  # the last unit that a tensor needs
        self._cost: dict[Tensor, float] = {}  # of free tensors
        self._first_open = 0  # sizes that the host reads later are not known to the units before this

    def visit(self, tensor: Tensor) -> None:
        self._latest[tensor] = max((self._latest[operand] for operand in tensor.inputs), default=-1)
        match tensor.op:
            case Input() | Constant() | Result():
                pass
            case Arrange() if is_weight(tensor, self._outputs):
                pass
            case Require():
                self.fusion.units.append(tensor)
            case ReadSize() | If() | Loop():
                self._latest[tensor] = len(self.fusion.units)
                self.fusion.units.append(tensor)
                self._first_open = len(self.fusion.units)
            case Custom() | Attention() | MatMul():
                self._start(tensor, tensor)
            case Scatter():
                self._assemble(tensor, [self._copy(tensor.inputs[0], tensor)])
                self._start(tensor, tensor.inputs[1], is_member=False)
            case Concat() if self._is_assembled(tensor):
                self._assemble(tensor, [x if self._open_home(x) else self._copy(x, tensor) for x in tensor.inputs])
            case Reduce(window=False):
                if not self._join(tensor) and not self._take_over(tensor):
                    self._start(tensor, tensor.inputs[0])
            case RunMoment() | RowStatistic():
                if not self._join(tensor):
                    self._start(tensor, tensor.inputs[0] if isinstance(tensor.op, RunMoment) else tensor)
            case _:
                if not self._join(tensor) and not self._leave_free(tensor):
                    self._start(tensor, tensor)

    def _start(self, root: Tensor, domain: Tensor, is_member: bool = True) -> None:
        order = tuple(axis for axis in self.layouts.order[domain] if domain.shape[axis] != 1)
        group = Group(root, domain.shape, order, {})
        self._latest[root] = len(self.fusion.units)
        self.fusion.units.append(group)
        if is_member:
            group.members[root] = indexing.broadcast_index(indexing.axes(domain.shape), root.shape)
            self.fusion.home[root] = group

    def _open_home(self, tensor: Tensor) -> Group | None:
        return self.fusion.home.get(tensor) if self._latest[tensor] >= self._first_open else None

    def _join(self, tensor: Tensor) -> bool:
        last = [operand for operand in tensor.inputs if self._latest[operand] == self._latest[tensor]]
        group = self._open_home(last[0]) if last else None
        # An operand that needs this group but is no member reads it at other positions, which may not be done yet.
        if group is None or any(operand not in group.members for operand in last):
            return False
        if len(group.members) >= _MOST_MEMBERS or (index := _index_in(group, tensor, last)) is None:
            return False
        group.members[tensor], self.fusion.home[tensor] = index, group
        return True

    def _take_over(self, reduction: Tensor) -> bool:
        """A reduction of short rows becomes the root of the pointwise kernel that makes them."""
        (source,), axes = reduction.inputs, reduction.op.axes  # type: ignore[attr-defined]
        group = self._open_home(source)
        if group is None or not isinstance(group.root.op, Elementwise) or source.shape != group.domain:
            return False
        everywhere, length = indexing.axes(group.domain), sizes.product(source.shape[axis] for axis in axes)
        inlined = ancestors(group.root.inputs, lambda x: x not in self._cost)
        if (
            group.members[source] != everywhere
            or set(group.order[-len(axes) :]) != set(axes)
            or sizes.highest(length) > _LONGEST_TAKEN_ROW
            or any(isinstance(x.op, Reduce) and x in self._cost for x in inlined)  # windows want tiles of their own
        ):
            return False
        group.root, self.fusion.home[reduction] = reduction, group
        group.members[reduction] = indexing.broadcast_index(everywhere, reduction.shape)
        return True

    def _leave_free(self, tensor: Tensor) -> bool:
        cost = _own_cost(tensor) + sum(self._cost.get(operand, 0) for operand in tensor.inputs)
        if isinstance(tensor.op, Reduce):
            taps = sizes.highest(sizes.product(tensor.inputs[0].shape[axis] for axis in tensor.op.axes))
            if taps > UNROLLED:  # as a kernel's root, a window can share its loads with its neighbours
                return False
            cost = (cost + 1) * taps
        # A stored view would be as large as all its windows. Its readers pay for the repeats instead.
        repeats = sum(_repeats(tensor, user) for user in self._users[tensor])
        is_costly = cost > _MOST_INLINED or (repeats > 1.5 and cost * repeats > 2 * _MOST_REPEATED)
        if tensor in self.layouts.stored or (is_costly and not self._feeds_only_reduction(tensor)):
            return False
        self._cost[tensor] = cost
        return True

    def _feeds_only_reduction(self, tensor: Tensor) -> bool:
        return all(user and isinstance(user.op, Reduce) for user in self._users[tensor])

    def _is_assembled(self, concat: Tensor) -> bool:
        """Whether its parts' kernels write into it. If not, readers choose among the parts."""
        made_here = [self._open_home(part) is not None for part in concat.inputs]
        if len(made_here) > _MOST_INLINED_PARTS or (concat in self.layouts.stored and any(made_here)):
            return True
        return all(made_here) and not all(user in self._outputs for user in self._users[concat])

    def _copy(self, source: Tensor, whole: Tensor) -> Tensor:
        order, dtype = self.layouts.order[whole], self.layouts.dtype[whole]
        copy = Tensor(Arrange(order, dtype), (source,), source.shape, source.dtype, whole.origins)
        self.layouts.order[copy], self.layouts.dtype[copy] = order, dtype
        self._start(copy, copy)
        return copy

    def _assemble(self, whole: Tensor, parts: list[Tensor]) -> None:
        self.fusion.assembled[whole] = parts
        self._latest[whole] = max(self._latest[part] for part in parts)


def _index_in(group: Group, tensor: Tensor, operands: list[Tensor]) -> Index | None:
    """The index at which a group can compute `tensor` from `operands`, its members, with no exchange between lanes."""
    everywhere, first = indexing.axes(group.domain), operands[0]
    reduces = isinstance(group.root.op, Reduce) and not group.root.op.window
    match tensor.op:
        case View(inverse=inverse) if inverse is not None:
            return indexing.bind(inverse, indexing.axes(first.shape), group.members[first])
        case Reduce(axes=axes, window=False) if reduces and axes == group.root.op.axes:  # type: ignore[attr-defined]
            return (
                group.members[group.root]
                if first.shape == group.domain and group.members[first] == everywhere
                else None
            )
        case RunMoment(run=run) if holds_rows(group, first):
            return (*group.members[first][:-1], group.members[first][-1] // run)
        case RowStatistic(moments=moments) if operands == list(tensor.inputs[moments:]):
            return (*group.members[first][:-1], 0)
        case Elementwise() | Arrange():
            candidates = [group.members[x] for x in operands if x.shape == tensor.shape]
            for index in candidates + [everywhere] * (reduces and tensor.shape == group.domain):
                if all(indexing.broadcast_index(index, x.shape) == group.members[x] for x in operands):
                    return index
    return None


def holds_rows(group: Group, member: Tensor) -> bool:
    """Whether the group is a product or a window, whose innermost axis runs along the rows of `member`."""
    op, axis = group.root.op, len(group.domain) - 1
    if isinstance(op, Reduce) and op.window and len(group.order) > 1:
        axis = group.order[-1]
    elif not isinstance(op, MatMul):
        return False
    column = indexing.axes(group.domain)[axis]
    return (group.domain[axis],) == member.shape[-1:] and indexing.are_whole_rows(group.members[member], column)


def _own_cost(tensor: Tensor) -> float:
    if isinstance(tensor.op, Elementwise):
        return FUNCTIONS[tensor.op.function].cost
    return 0.25 if isinstance(tensor.op, View) else 2 * len(tensor.inputs)


def _repeats(tensor: Tensor, user: Tensor | None) -> float:
    """How often `user` reads each element. Small tensors count as read once, since a kernel would cost more."""
    if user is None or isinstance(user.op, Reduce | Concat) or isinstance(tensor.op, View):
        return 1 if user is None or not isinstance(tensor.op, View) else 0
    ratio = sizes.typical(user.size) / max(sizes.typical(tensor.size), 1)
    return ratio if isinstance(user.op, View) or sizes.typical(user.size) > 1 << 20 else 1
