"""What an attention kernel does to each score, and which parts of a mask are computed once for all layers instead."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.functions import FUNCTIONS
from tensorkiln.compiler.graph.primitives import Arrange, Constant, Elementwise, Iota, View
from tensorkiln.compiler.graph.tensor import Graph, Tensor, ancestors
from tensorkiln.compiler.passes import causal
from tensorkiln.compiler.passes.patterns import compact
from tensorkiln.plan.sizes import Shape

_MOST_MASK_STEPS = 6  # for each score


def score_function(steps: Sequence[Tensor], new: Mapping[Tensor, Tensor], shape: Shape) -> tuple[Graph, list[Tensor]]:
    """`steps[-1]` as a graph of scalars, from `steps[0]` and from operands that broadcast to `shape`; and those.

    `new` gives what stands for each tensor that the steps read.
    """
    product = ops.placeholder((), steps[0].dtype)
    operands: dict[Tensor, Tensor] = {}

    def scalar(x: Tensor, whole: Shape, inlined: Sequence[Tensor]) -> Tensor:
        if x in inlined:
            return Tensor(x.op, tuple(scalar(operand, whole, inlined) for operand in x.inputs), (), x.dtype)
        if triangle := causal.as_comparison(compact(x)):
            return scalar(triangle, whole, _inlined(triangle))
        x = _in_memory(compact(x))
        x = x if whole == shape else compact(ops.reshape(ops.broadcast_to(x, whole), shape))
        return operands.setdefault(x, ops.placeholder((), x.dtype))

    known = {steps[0]: product}
    for step in steps[1:]:
        if isinstance(step.op, View):
            known[step] = known[step.inputs[0]]
        else:
            inputs = (known.get(x) or scalar(new[x], step.shape, _inlined(new[x])) for x in step.inputs)
            known[step] = Tensor(step.op, tuple(inputs), (), step.dtype)
    return Graph((product, *operands.values()), (known[steps[-1]],)), list(operands)


def _is_square(x: Tensor) -> bool:
    """Whether it differs both by query and by key."""
    return x.rank > 1 and 1 not in compact(x).shape[-2:]


def _inlined(mask: Tensor) -> list[Tensor]:
    """The last steps of a mask, where repeating them is cheaper than loading a value for each score."""

    def is_cheap(x: Tensor) -> bool:
        return isinstance(x.op, Elementwise) and FUNCTIONS[x.op.function].cost == 1 and _is_square(x)

    reached = ancestors([mask], lambda x: not is_cheap(x))
    steps = [x for x in reached if is_cheap(x)]
    loads = [x for x in reached if x not in steps and _is_square(x) and not _is_positions(x)]
    return steps if len(steps) <= _MOST_MASK_STEPS and len(loads) <= 1 else []


def _is_positions(x: Tensor) -> bool:
    """Whether it is a little arithmetic on indices and numbers."""
    reached = ancestors([x], lambda x: not isinstance(x.op, View | Elementwise))
    steps = [x for x in reached if isinstance(x.op, Elementwise)]
    leaves = [x for x in reached if not isinstance(x.op, View | Elementwise | Iota)]
    return len(steps) <= 2 and all(isinstance(x.op, Constant) and x.size == 1 for x in leaves)


def _in_memory(x: Tensor) -> Tensor:
    if _is_positions(x):
        return x
    return Tensor(Arrange(tuple(range(x.rank)), dtypes.computed_as(x.dtype)), (x,), x.shape, x.dtype, x.origins)
