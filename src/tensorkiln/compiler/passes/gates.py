"""w·(x * g) = (w * g)·x, for one gate g per image and channel, as in squeeze-and-excite."""

from __future__ import annotations

from tensorkiln.compiler import precision
from tensorkiln.compiler.graph import ops
from tensorkiln.compiler.graph.primitives import Conv
from tensorkiln.compiler.graph.tensor import Graph, Tensor, origins_of, scope
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.passes.patterns import VECTOR, operands_of, with_number
from tensorkiln.plan import sizes

_LEAST_PIXELS = 128  # a tile's rows, since no tile may span two images


def gate_weights(graph: Graph, options: Options) -> Graph:
    """Where the weights are much smaller than an image, scaling them saves reading and writing the image once more."""
    users, precisions = graph.users(), precision.product_precisions(graph, options)

    def rule(conv: Tensor, original: Tensor) -> Tensor | None:
        if not _is_worthwhile(conv) or precisions[original] not in precision.STORED_AS:
            return None
        gated, weights = conv.inputs
        factors = operands_of(gated, "mul") if len(users[original.inputs[0]]) == 1 else ()
        for x, gate in (factors, factors[::-1]) if factors else ():
            if x.shape == gated.shape and gate.shape == (*x.shape[:2], *[1] * (x.rank - 2)) and _is_fraction(gate):
                with scope(origins=origins_of([gated, conv])):
                    return _per_image(x, gate, weights, precisions[original])
        return None

    return graph.rewritten(rule)


def _is_worthwhile(conv: Tensor) -> bool:
    if not isinstance(conv.op, Conv) or conv.op.groups != 1 or len(conv.inputs) != 2 or 0 in conv.shape:
        return False
    x, weights = conv.inputs
    is_plain = set(weights.shape[2:]) == set(conv.op.strides) == {1} and set(conv.op.pads) == {0}
    pixels, filters = sizes.typical(sizes.product(x.shape[2:])), sizes.highest(conv.shape[1])
    is_aligned = x.shape[1] % VECTOR == 0 and x.shape[2:] == conv.shape[2:]
    return is_plain and is_aligned and weights.value is not None and pixels >= max(_LEAST_PIXELS, 2 * filters)


def _is_fraction(gate: Tensor) -> bool:
    """A sigmoid or a hard one, which can't take weights out of range."""
    upper = with_number(gate, "min")
    lower = upper and with_number(upper[0], "max")
    return bool(operands_of(gate, "sigmoid") or (upper and lower and (lower[1], upper[1]) == (0, 1)))


def _per_image(x: Tensor, gate: Tensor, weights: Tensor, mode: str) -> Tensor:
    (batch, channels, *space), filters = x.shape, weights.shape[0]
    scaled = ops.reshape(weights, (1, filters, channels)) * ops.reshape(gate, (batch, 1, channels))
    pixels = ops.reshape(ops.move_axis(x, 1, -1), (batch, sizes.product(space), channels))
    product = ops.matmul(pixels, ops.move_axis(scaled, 1, 2), mode)
    return ops.move_axis(ops.reshape(product, (batch, *space, filters)), -1, 1)
