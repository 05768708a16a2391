"""Recognises softmax(f(q·kᵀ))·v, for any elementwise f, with reshapes and casts anywhere between."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tensorkiln.compiler import precision
from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.primitives import Arrange, Attention, Elementwise, MatMul, Reduce, View
from tensorkiln.compiler.graph.tensor import Graph, Tensor, ancestors, origins_of, scope
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.passes import causal
from tensorkiln.compiler.passes.patterns import is_reshape_of_rows, operands_of, scaled
from tensorkiln.compiler.passes.scores import score_function
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape

_LARGEST_HEAD = 256  # a tile of results has to fit in registers
_DEEPEST_SCORES = 24  # steps from the product to the softmax; a residual stream would lead on through all layers
_SCALES = (2.0**-12, 2.0**6)  # those that can move from an operand to the product with no harm to 16-bit range


@dataclass(frozen=True)
class _Match:
    product: Tensor  # of queries and keys
    steps: list[Tensor]  # from there to the softmax's input
    inside: list[Tensor]  # all that the kernel replaces
    guarded: bool


def fuse_attention(graph: Graph, options: Options) -> Graph:
    users, precisions = graph.users(), precision.product_precisions(graph, options)
    new: dict[Tensor, Tensor] = {}

    def rule(tensor: Tensor, original: Tensor) -> Tensor:
        if isinstance(original.op, MatMul) and (match := _match(original, users)):
            modes = {precisions[match.product], precisions[original]}
            if modes <= set(precision.STORED_AS):
                mode = next(name for name in precision.STORED_AS if name in modes)
                with scope(origins=origins_of(match.inside)):
                    tensor = _attention(match, tensor, new, mode)
        new[original] = tensor
        return tensor

    return graph.rewritten(rule)


def _match(result: Tensor, users: Mapping[Tensor, Sequence[Tensor | None]]) -> _Match | None:
    weights = _before_moves(result.inputs[0])
    unguarded = _unguarded(weights)
    scores = _softmax_input(_before_moves(unguarded or weights))
    if scores is None or scores.size != sizes.product(result.shape[:-1]) * scores.shape[-1]:
        return None

    def is_step(x: Tensor) -> bool:
        return x.size == scores.size and (isinstance(x.op, Elementwise) or is_reshape_of_rows(x))

    level, near = {scores}, set[Tensor]()
    for _ in range(_DEEPEST_SCORES):
        level = set(filter(is_step, level - near))
        near |= level
        level = {operand for x in level for operand in x.inputs}
    reached = ancestors([scores], lambda x: x not in near)
    for product in reached:
        if not isinstance(product.op, MatMul) or product.size != scores.size or not _fits(product, result):
            continue
        steps = [product]
        for x in reached:
            steps += [x] if x in near and any(operand in steps for operand in x.inputs) else []
        inside = [*steps[:-1], *ancestors([result.inputs[0]], lambda x: x is scores)]
        inside = [x for x in inside if x.inputs]
        is_private = all(user is result or user in inside for x in inside for user in users[x])
        is_single = all(dtypes.computed_as(x.dtype) in (dtypes.FLOAT32, dtypes.BOOL) for x in inside)
        if is_private and is_single and result.inputs[1] not in inside:
            return _Match(product, steps, [*inside, result], unguarded is not None)
    return None


def _fits(product: Tensor, result: Tensor) -> bool:
    heads = (product.inputs[0].shape[-1], result.shape[-1])
    return (
        product.shape[-2:] == result.inputs[0].shape[-2:]
        and 0 not in result.shape
        and all(sizes.lowest(extent) > 0 for extent in (*heads, product.shape[-1]))
        and all(sizes.highest(extent) <= _LARGEST_HEAD for extent in heads)
    )


def _before_moves(x: Tensor) -> Tensor:
    while is_reshape_of_rows(x) or (x.op == Elementwise("cast") and dtypes.is_float(x.dtype)):
        x = x.inputs[0]
    return x


def _unguarded(x: Tensor) -> Tensor | None:
    """p, from where(isnan(p), 0, p)"""
    match operands_of(x, "where"):
        case (is_nan, zero, p) if ops.uniform_value(zero) == 0:
            match operands_of(is_nan, "xor"):
                case (is_number, true) if ops.uniform_value(true) and operands_of(is_number, "equal") == (p, p):
                    return p
    return None


def _softmax_input(x: Tensor) -> Tensor | None:
    def is_reduced(total: Tensor, function: str, source: Tensor) -> bool:
        return isinstance(total.op, Reduce) and (total.op.function, total.op.axes, total.inputs) == (
            function,
            (source.rank - 1,),
            (source,),
        )

    match operands_of(x, "div"):
        case (powers, total) if is_reduced(total, "add", powers) and powers.op == Elementwise("exp"):
            match operands_of(powers.inputs[0], "sub"):
                case (scores, peak) if is_reduced(peak, "max", scores):
                    return scores
    return None


def _attention(match: _Match, result: Tensor, new: Mapping[Tensor, Tensor], mode: str) -> Tensor:
    batch, own_batch = result.shape[:-2], match.product.shape[:-2]
    (q, q_scale), (k, k_scale) = (_without_scale(x) for x in new[match.product].inputs)
    scale, steps = q_scale * k_scale, match.steps
    while len(steps) > 1 and (step := scaled(steps[1])) and _SCALES[0] <= step[1] <= _SCALES[1]:
        if any(steps[0] in later.inputs for later in steps[2:]):
            break
        scale, steps = scale * step[1], steps[1:]

    def operand(x: Tensor, spread: Shape) -> Tensor:
        axes = (x.rank - 1, x.rank - 2)
        x = Tensor(Arrange(tuple(range(x.rank)), precision.STORED_AS[mode], axes), (x,), x.shape, x.dtype)
        return ops.reshape(ops.broadcast_to(x, (*spread, *x.shape[-2:])), (*batch, *x.shape[-2:]))

    inputs = [operand(q, own_batch), operand(ops.move_axis(k, -1, -2), own_batch), operand(result.inputs[1], batch)]
    shape = (*batch, *match.product.shape[-2:])
    scores, score_operands = score_function(steps, new, shape)
    op = Attention(mode, scale, scores, match.guarded, *causal.find_horizon(scores, score_operands, shape))
    return Tensor(op, (*inputs, *score_operands), result.shape, result.dtype)


def _without_scale(x: Tensor) -> tuple[Tensor, float]:
    """(y, s) with x = y * s"""
    if isinstance(x.op, View) and not x.op.fill:
        source, scale = _without_scale(x.inputs[0])
        return (x if source is x.inputs[0] else replace(x, inputs=(source,))), scale
    if (step := scaled(x)) and _SCALES[0] <= step[1] <= _SCALES[1]:
        source, scale = _without_scale(step[0])
        return source, scale * step[1]
    return x, 1.0
