"""Rewrites that change no value."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from tensorkiln.compiler import precision
from tensorkiln.compiler.graph import dtypes, indexing, maths, ops
from tensorkiln.compiler.graph.primitives import Concat, Constant, Elementwise, Gather, Reduce, Require, View
from tensorkiln.compiler.graph.tensor import Graph, Tensor
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.passes import positions
from tensorkiln.compiler.passes.patterns import compact
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_MOST_COMPARED_BYTES = 1 << 12


def simplify(graph: Graph, options: Options) -> Graph:
    def rule(tensor: Tensor, _: Tensor) -> Tensor | None:
        match tensor.op:
            case Elementwise(function):
                simpler = _without_neutral(tensor, function) or positions.settled_comparison(tensor, function)
                return simpler or _without_broadcasts(tensor, function)
            case Gather():
                return positions.gather_as_view(tensor)
            case Concat(axis):
                return _rolled(tensor, axis) or _flat_concat(tensor, axis)
            case View():
                return _undone_view(tensor)
        return None

    return share_repeats(graph.rewritten(rule), options)


def share_repeats(graph: Graph, options: Options) -> Graph:
    """One tensor for each distinct computation."""
    first: dict[Hashable, Tensor] = {}

    def rule(tensor: Tensor, _: Tensor) -> Tensor:
        op: Hashable = tensor.op
        if isinstance(op, Constant) and op.value.dtype != object and op.value.nbytes <= _MOST_COMPARED_BYTES:
            op = (op.value.dtype, op.value.tobytes())
        elif isinstance(op, Require):
            op = (op.left, op.right)
        pins = frozenset(options.node_precisions.get(name) for name in tensor.origins) - {None}
        return first.setdefault((op, tensor.inputs, tensor.shape, tensor.dtype, pins), tensor)

    return graph.rewritten(rule)


def relax_divisions(graph: Graph, options: Options) -> Graph:
    """A correctly rounded quotient costs several times more, and is needed only before a step function.

    And for a mean, once a row: a constant row less its mean must be 0, or a norm magnifies what is left.
    """
    exact = precision.exact_tensors(graph)

    def rule(tensor: Tensor, original: Tensor) -> Tensor | None:
        if tensor.op == Elementwise("div") and dtypes.is_float(tensor.dtype) and original not in exact:
            dividend = indexing.through_views(tensor.inputs[0], indexing.axes(tensor.inputs[0].shape))[0]
            while dividend.op == Elementwise("cast"):
                dividend = dividend.inputs[0]
            if not isinstance(dividend.op, Reduce) or dividend.op.window:
                return replace(tensor, op=Elementwise("fast_div"))
        return None

    return graph.rewritten(rule)


def _without_neutral(tensor: Tensor, function: str) -> Tensor | None:
    """x + 0 = x * 1 = x"""
    if function in _NEUTRAL:
        for x, other in (tensor.inputs, tensor.inputs[::-1])[: 2 if function in ("add", "mul") else 1]:
            if x.shape == tensor.shape and ops.uniform_value(compact(other)) == _NEUTRAL[function]:
                return x
    return None


def _without_broadcasts(tensor: Tensor, function: str) -> Tensor | None:
    """f(expand(a), expand(b)) = expand(f(a, b))"""
    inputs = tuple(map(compact, tensor.inputs))
    if inputs == tensor.inputs and any(x.value is None for x in inputs):
        return None
    if function == "cast":  # which rounds a constant
        return ops.broadcast_to(ops.cast(inputs[0], tensor.dtype), tensor.shape)
    return ops.broadcast_to(maths.apply(function, *inputs), tensor.shape)


def _undone_view(view: Tensor) -> Tensor | None:
    """transpose(transpose(x)) = x, and so for any chain of views that ends where it began"""
    everywhere = index = indexing.axes(view.shape)
    tensor = view
    for _ in range(8):
        if not isinstance(tensor.op, View) or tensor.op.bounds:
            break
        index, tensor = indexing.through_view(tensor, index)[0], tensor.inputs[0]
        if tensor.shape == view.shape and index == everywhere:
            return tensor
    return None


def _flat_concat(concat: Tensor, axis: int) -> Tensor | None:
    """concat(concat(a, b), c) = concat(a, b, c), and concat(x[:n], x[n:], c) = concat(x, c)"""
    flat = [x for part in concat.inputs for x in (part.inputs if part.op == concat.op else [part])]
    parts: list[Tensor] = []
    for part in flat:
        before, own = _as_slice(parts[-1], axis) if parts else None, _as_slice(part, axis)
        if before and own and before[0] is own[0] and before[1] + parts[-1].shape[axis] == own[1]:
            parts[-1] = ops.narrow(own[0], axis, before[1], parts[-1].shape[axis] + part.shape[axis])
        else:
            parts.append(part)
    return ops.concat(parts, axis) if tuple(parts) != concat.inputs else None


def _rolled(concat: Tensor, axis: int) -> Tensor | None:
    """concat(x[n:], x[:n]) is a view of x, and one that the kernel that makes x can write through."""
    match [_as_slice(part, axis) for part in concat.inputs]:
        case [(x, start), (other, 0)] if (
            x is other and x.shape == concat.shape and concat.inputs[1].shape[axis] == start
        ):
            at, length = indexing.axes(x.shape), x.shape[axis]
            index, inverse = ((*at[:axis], (at[axis] + by) % length, *at[axis + 1 :]) for by in (start, length - start))
            return Tensor(View(index, inverse), (x,), x.shape, x.dtype)
    return None


def _as_slice(tensor: Tensor, axis: int) -> tuple[Tensor, Size] | None:
    """The source and the start, if `tensor` is a plain slice along `axis` alone."""
    if not isinstance(tensor.op, View) or tensor.op.bounds or tensor.inputs[0].rank != tensor.rank:
        return None
    source = tensor.inputs[0]
    starts = [position - own for position, own in zip(tensor.op.index, indexing.axes(tensor.shape), strict=True)]
    is_whole = all(
        starts[other] == 0 and source.shape[other] == tensor.shape[other]
        for other in range(tensor.rank)
        if other != axis
    )
    is_fixed = all(atom.kind == "symbol" for atom in sizes.variables(starts[axis]))
    return (source, starts[axis]) if is_whole and is_fixed else None
