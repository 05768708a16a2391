"""Index arithmetic: between flat positions, coordinates and addresses, and through views."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from tensorkiln.compiler.graph.primitives import Bound, Index, View
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Atom, Shape, Size


@lru_cache(maxsize=1 << 12)
def axes(shape: Shape) -> Index:
    """One index variable per axis: what views and iotas are written in."""
    return tuple(sizes.index(f"axis{number}", extent) for number, extent in enumerate(shape))


def bind(expressions: Iterable[Size], variables: Index, values: Index) -> Index:
    """`expressions` with each of `variables` replaced by its value."""
    atoms = (sizes.as_atom(variable) for variable in variables)
    replacements = {atom: value for atom, value in zip(atoms, values, strict=True) if atom}
    return tuple(recombine(sizes.substitute(expression, replacements)) for expression in expressions)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of `shape` packed with its axes in `order`, from outermost to innermost."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def address(index: Index, strides: Shape) -> Size:
    return recombine(sizes.total(position * stride for position, stride in zip(index, strides, strict=True)))


def flatten(index: Index, shape: Shape) -> Size:
    return address(index, dense_strides(shape))


def unflatten(position: Size, shape: Shape) -> Index:
    """The coordinates of a flat position. The outermost is not wrapped, since the position is in range."""
    outermost = next((axis for axis, extent in enumerate(shape) if extent != 1), None)
    return tuple(
        0
        if extent == 1 or stride == 0 or extent == 0
        else position // stride
        if axis == outermost
        else position // stride % extent
        for axis, (extent, stride) in enumerate(zip(shape, dense_strides(shape), strict=True))
    )


def clamped(position: Size, extent: Size) -> Size:
    """The nearest position in range(extent)."""
    return sizes.minimum(sizes.maximum(position, 0), extent - 1)


def broadcast_index(index: Index, shape: Shape) -> Index:
    return tuple(0 if extent == 1 else position for position, extent in zip(index, shape, strict=True))


def are_whole_rows(index: Index, column: Size) -> bool:
    """Whether the variable `column` is the last coordinate, and no other depends on it."""
    return index[-1] == column and all(sizes.as_atom(column) not in sizes.variables(at) for at in index[:-1])


def undecided(bounds: Iterable[Bound]) -> tuple[Bound, ...]:
    """Those of `bounds` that may fail."""
    return tuple(
        dict.fromkeys(
            (at, extent) for at, extent in bounds if sizes.lowest(at) < 0 or not sizes.known_le(at + 1, extent)
        )
    )


def never_hold(bounds: Iterable[Bound]) -> bool:
    """Whether one of `bounds` is known to fail everywhere."""
    return any(sizes.highest(position) < 0 or sizes.known_le(extent, position) for position, extent in bounds)


def through_view(view: Tensor, index: Index) -> tuple[Index, tuple[Bound, ...]]:
    """Where `view[index]` is in its source, and the bounds outside of which it is the fill."""
    assert isinstance(view.op, View)
    variables, bounds = axes(view.shape), view.op.bounds
    positions = bind((position for position, _ in bounds), variables, index)
    return bind(view.op.index, variables, index), undecided(
        zip(positions, (extent for _, extent in bounds), strict=True)
    )


def through_views(tensor: Tensor, index: Index, fill: float = 0) -> tuple[Tensor, Index, tuple[Bound, ...]]:
    """`through_view` down to the first tensor that is no view, or is padded with something other than `fill`."""
    bounds: tuple[Bound, ...] = ()
    while isinstance(tensor.op, View) and (not tensor.op.bounds or tensor.op.fill == fill):
        index, more = through_view(tensor, index)
        tensor, bounds = tensor.inputs[0], bounds + more
    return tensor, index, bounds


def mean_steps(position: Size, shape: Shape) -> list[float]:
    """How far `position` moves for one step along each axis, on average, at typical sizes."""
    origin = {atom.name: atom.typical for atom in sizes.variables(position)}
    start = sizes.evaluate(position, origin)
    lengths = [max(sizes.typical(extent) - 1, 1) for extent in shape]
    return [
        abs(sizes.evaluate(position, origin | {str(axis): length}) - start) / length
        for axis, length in zip(axes(shape), lengths, strict=True)
    ]


def atoms(size: Size) -> Iterator[Atom]:
    """All factors in `size`, and the factors in those."""
    for monomial, _ in sizes.terms(size):
        for atom in monomial:
            yield atom
            for operand in () if atom.name else atom.operands:
                yield from atoms(operand)


@lru_cache(maxsize=1 << 16)
def recombine(size: Size) -> Size:
    """Undo a split into quotients and remainders wherever that is shorter."""
    while shorter := [form for form in _equal_forms(size) if _length(form) < _length(size)]:
        size = min(shorter, key=_length)
    return size


def _equal_forms(size: Size) -> Iterator[Size]:
    factors = dict.fromkeys(atom for monomial, _ in sizes.terms(size) for atom in monomial)
    remainders = [atom for atom in factors if atom.kind == "mod" and sizes.lowest(atom.operands[1]) >= 0]
    for low in remainders if len(sizes.terms(size)) > 1 else ():
        number, divisor = low.operands
        quotient = number // divisor
        # x % d = x - x // d * d
        yield _replace_factor(size, low, number - quotient * divisor)
        for high in remainders:
            # x % d = x % (d*e) - x // d % e * d
            if quotient % high.operands[1] == sizes.of_atom(high):
                yield _replace_factor(size, low, number % (divisor * high.operands[1]) - sizes.of_atom(high) * divisor)


def _replace_factor(size: Size, old: Atom, new: Size) -> Size:
    return sizes.total(
        coefficient * sizes.product(new if atom == old else sizes.of_atom(atom) for atom in monomial)
        for monomial, coefficient in sizes.terms(size)
    )


@lru_cache(maxsize=1 << 16)
def _length(size: Size) -> int:
    factors = (atom for monomial, _ in sizes.terms(size) for atom in monomial)
    return sum(1 if atom.name else 2 + sum(map(_length, atom.operands)) for atom in factors)
