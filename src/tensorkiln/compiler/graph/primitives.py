"""The few operations that every model is taken apart into. Build them with `ops`, which has the shape rules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorkiln.plan.sizes import Shape, Size

if TYPE_CHECKING:
    from tensorkiln.compiler.graph.tensor import Graph

Index = tuple[Size, ...]
# (position, extent): holds where 0 <= position < extent.
Bound = tuple[Size, Size]


class Op:
    pass


@dataclass(frozen=True, eq=False)
class Input(Op):
    pass


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """`value` may be wider than the tensor's type. An object array holds Sizes, as Shape gives for open dimensions."""

    value: np.ndarray


@dataclass(frozen=True)
class Iota(Op):
    """Each element is `value` at its own index, written in `indexing.axes(shape)`."""

    value: Size


@dataclass(frozen=True)
class Elementwise(Op):
    """One of `functions.FUNCTIONS`. Operands have the result's rank, and broadcast along axes of size 1."""

    function: str


@dataclass(frozen=True)
class View(Op):
    """result[axes] = source[index] where all `bounds` hold, else `fill`.

    `inverse` gives the result's index from the source's axes, for views that keep each element exactly once.
    """

    index: Index
    inverse: Index | None = None
    bounds: tuple[Bound, ...] = ()
    fill: float = 0


@dataclass(frozen=True)
class Concat(Op):
    axis: int


@dataclass(frozen=True)
class Gather(Op):
    """source[i0, i1, ...], from a source and one integer tensor per axis. These broadcast as in Elementwise.

    Negative indices count from the end, and others out of range raise `fault`. Without a fault, indices are clamped.
    """

    fault: str | None


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of a target with target[i0, i1, ...] = updates. Inputs: target, updates, and indices as in Gather."""

    function: str | None  # "add", "max" or "min" combines with what is there
    fault: str


@dataclass(frozen=True)
class Reduce(Op):
    """Reduced axes stay, at size 1. A `window` reduction is small, and is unrolled inside a pointwise kernel."""

    function: str  # "add", "mul", "max" or "min"
    axes: tuple[int, ...]
    window: bool = False


@dataclass(frozen=True)
class RunMoment(Op):
    """Of each `run` elements along the last axis, once rounded to `dtype`. A product computes it from its tile."""

    kind: str  # "mean"; the sum of "squares"; or that of squared "deviations" from the run's mean
    run: int
    dtype: np.dtype


@dataclass(frozen=True)
class RowStatistic(Op):
    """One number for each row, by a function in `kernels.device.norms`, from the first inputs: the row's RunMoments.

    An input after those has the same rows, and only names the kernel that is to compute this on the side.
    """

    function: str
    moments: int
    run: int
    epsilon: float


@dataclass(frozen=True)
class Conv(Op):
    """Of x [batch, channels, *space] with w [filters, channels / groups, *taps]. Lowered to MatMul or Reduce.

    A pass may give a 1x1 convolution several x, side by side along the channels.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[Size, ...]  # before each axis; the result's shape implies those after
    groups: int
    fill: int = 0  # what the padding holds: an 8-bit tensor's zero point


class Lines(NamedTuple):
    """How a convolution's rows overlap. They are [images, `height`, `length`], and its depth is [`taps`, the rest].

    Tap t of one line reads what tap t + `stride` of the line before it reads.
    """

    height: Size
    length: Size
    taps: int
    stride: int


@dataclass(frozen=True)
class MatMul(Op):
    """[..., m, k] @ [..., k, n], of one rank.

    `precision` overrides the engine's. After lowering, it is set, the rank is 3, and there may be several left
    operands, side by side along k.
    """

    precision: str | None = None
    kind: str = "matmul"  # the kernel's name
    lines: Lines | None = None


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """softmax(scores(q·kᵀ * scale, *operands))·v, from q [..., m, d], k [..., n, d], v [..., n, e] and the operands.

    `scores` is elementwise, on scalars; its operands broadcast to [..., m, n]. The scale is positive.
    """

    precision: str
    scale: float
    scores: Graph
    guarded: bool  # a softmax that is NaN counts as zeros
    horizon: Size | None = None  # where key > query + horizon, the score is `beyond`
    beyond: float = -np.inf  # or as good as that, such as -3.4e38


@dataclass(frozen=True)
class Arrange(Op):
    """Its input, in memory as `dtype`, with axes in `order` from outermost to innermost.

    With `vector_axes`, any view of memory will do along one of which kernels can load 16 bytes at once.
    """

    order: tuple[int, ...]
    dtype: np.dtype
    vector_axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Custom(Op):
    """A hand-written Triton function, called as function(*inputs, *results, *arguments) on dense, row-major memory.

    `source` is module text that defines or imports `function`. Open sizes among the arguments arrive as run-time
    integers, and all else as constants. With `counters`, a pointer to that many int32 follows the results: they are
    zero at the start, and the kernel leaves them zero.
    """

    source: str
    function: str
    arguments: tuple[Any, ...]
    grid: tuple[Size, Size, Size]
    warps: int
    results: tuple[tuple[Shape, np.dtype], ...]
    counters: int = 0
    factors: tuple[int, ...] = ()  # inputs that it takes in 16 bits too, if they are weights that fit the precision
    stages: int = 1  # Triton's num_stages


@dataclass(frozen=True)
class Result(Op):
    """One result of a Custom, If or Loop."""

    number: int


@dataclass(frozen=True)
class ReadSize(Op):
    """Binds the symbol `size` to its input, an int64 scalar."""

    size: Size
    what: str


@dataclass(frozen=True)
class Require(Op):
    left: Size
    right: Size
    message: str


@dataclass(frozen=True, eq=False)
class If(Op):
    """Both branches take the node's inputs. Where their shapes differ, `shapes` has a new symbol."""

    condition: Size
    then: Graph
    otherwise: Graph
    shapes: tuple[Shape, ...]


@dataclass(frozen=True, eq=False)
class Loop(Op):
    """Inputs, here and of the body: carried values, then captured ones.

    The body's outputs are the carried values, then those to stack. The results are the same, each stack being
    `count` long. It runs while count < trips and the condition is not 0: `first` at first, then `again`.
    """

    body: Graph
    carried: int
    trips: Size
    first: Size
    again: Size
    iteration: Size  # the symbol that the body sees
    count: Size  # the symbol for the turns made
