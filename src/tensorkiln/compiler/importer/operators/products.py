"""Matrix products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.operators.shapes import without_axes
from tensorkiln.compiler.importer.registry import operator
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

Labels = list[str]


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As numpy.matmul."""
    if a.dtype != b.dtype or not a.rank or not b.rank:
        raise ModelError("the operands must have one type, and at least one axis")
    product = ops.matmul(ops.with_rank(a, 2), ops.reshape(b, (*b.shape, 1)) if b.rank == 1 else b)
    added = [product.rank - back for back, operand in ((2, a), (1, b)) if operand.rank == 1]
    return without_axes(product, added)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.rank != 2:
        raise ModelError("B must be a matrix")
    y = matmul(ops.move_axis(a, -1, -2) if transA and a.rank > 1 else a, ops.transpose(b, (1, 0)) if transB else b)
    exact = y.dtype if dtypes.is_float(y.dtype) or alpha % 1 == beta % 1 == 0 else dtypes.FLOAT64
    y = _scaled(ops.cast(y, exact), alpha)
    return ops.cast(y if c is None or beta == 0 else y + _scaled(ops.cast(c, exact), beta), a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    terms, output = _parse(equation, operands)
    pending = [_diagonal(x, labels) for x, labels in zip(operands, terms, strict=True)]
    x, labels = pending.pop(0)
    while pending:
        other = pending.pop(0)
        x, labels = _contract((x, labels), other, {*output, *(label for _, later in pending for label in later)})
    x, labels = _summed(x, labels, set(output))
    return ops.transpose(x, [labels.index(label) for label in output])


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. Axes under an ellipsis get numbers, counted from the last."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    mismatch = ModelError(f"the equation {equation!r} doesn't fit the operands")
    if len(texts) != len(operands):
        raise mismatch

    def spelled_out(text: str, hidden: int) -> Labels:
        head, ellipsis, tail = text.partition("...")
        if not all(letter.isalpha() for letter in head + tail):
            raise mismatch
        return [*head, *(str(back) for back in range(hidden if ellipsis else 0, 0, -1)), *tail]

    terms = [spelled_out(text, x.rank - len(text) + 3) for text, x in zip(texts, operands, strict=True)]
    counts = Counter(label for labels in terms for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = spelled_out(right, sum(label.isdigit() for label in counts))
    if list(map(len, terms)) != [x.rank for x in operands] or len(counts.keys() & output) != len(output):
        raise mismatch
    return terms, output


def _diagonal(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    """With one axis for each label that is repeated."""
    extents: dict[str, Size] = {}
    for label, extent in zip(labels, x.shape, strict=True):
        extents[label] = ops.require_equal(extents.get(label, extent), extent, f"the sizes labelled {label}")
    unique = list(extents)
    return ops.view(x, list(extents.values()), lambda *index: [index[unique.index(label)] for label in labels]), unique


def _summed(x: Tensor, labels: Labels, kept: set[str]) -> tuple[Tensor, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return without_axes(ops.reduce("add", x, axes), axes), [label for label in labels if label in kept]


def _contract(left: tuple[Tensor, Labels], right: tuple[Tensor, Labels], kept: set[str]) -> tuple[Tensor, Labels]:
    """One batched matrix product, which sums over the shared labels that are not `kept`."""
    a, a_labels = _summed(*left, kept | _long_axes(*right))
    b, b_labels = _summed(*right, kept | _long_axes(a, a_labels))
    a, a_labels = _summed(a, a_labels, kept | set(b_labels))
    shared = [label for label in a_labels if label in b_labels]
    batch, depth = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = ([label for label in labels if label not in shared] for labels in (a_labels, b_labels))

    def grouped(x: Tensor, labels: Labels, *groups: Labels) -> Tensor:
        x_of = dict(zip(labels, x.shape, strict=True))
        x = ops.transpose(x, [labels.index(label) for group in (batch, *groups) for label in group])
        return ops.reshape(x, (*x.shape[: len(batch)], *(sizes.product(map(x_of.__getitem__, g)) for g in groups)))

    extents = dict(zip([*a_labels, *b_labels], [*a.shape, *b.shape], strict=True))
    product = matmul(grouped(a, a_labels, rows, depth), grouped(b, b_labels, depth, columns))
    shape = (*product.shape[:-2], *(extents[label] for label in rows + columns))
    return ops.reshape(product, shape), batch + rows + columns


def _long_axes(x: Tensor, labels: Labels) -> set[str]:
    """A label of size 1 broadcasts, so the other operand can sum over it alone."""
    return {label for label, extent in zip(labels, x.shape, strict=True) if extent != 1}
