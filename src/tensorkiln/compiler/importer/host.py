"""Work out small tensors that follow from open sizes, where the builder's integer folding gives up.

Exporters compute sizes through floats and comparisons. Floats are followed twice: as exact fractions of sizes, and as
the rounded numbers that the model means, at every size in range. A formula is used only where the two agree.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Union

import numpy as np

from tensorkiln.compiler.graph import constants, dtypes
from tensorkiln.compiler.graph.functions import FUNCTIONS
from tensorkiln.compiler.graph.indexing import axes, bind
from tensorkiln.compiler.graph.primitives import Concat, Constant, Elementwise, Iota, View
from tensorkiln.compiler.graph.tensor import Tensor, ancestors
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

MOST_ELEMENTS = 64
_MOST_CASES = 1 << 22
_MOST_FACTORS = 32  # each takes an axis of a NumPy array

Ratio = tuple[Size, Size]  # the denominator is never negative


@dataclass(frozen=True, eq=False)
class Tabulated:
    """A number for every combination of open sizes, and the formula that it has but for rounding, if there is one."""

    cases: np.ndarray
    ratio: Ratio | None = None


# A Size where it is exactly that, and None where it depends on data.
Element = Union[Size, Tabulated, None]  # noqa: UP007


def elements(x: Tensor) -> list[Element | float]:
    """What is known of each element of `x`, whose shape is fixed."""
    evaluator = _Evaluator()
    for tensor in ancestors([x], stop=lambda tensor: not _is_followed(tensor)):
        if is_small(tensor) or tensor is x:
            evaluator.values[tensor] = evaluator.evaluate(tensor)
    return [
        element.cases.item() if isinstance(element, Tabulated) and element.cases.size == 1 else element
        for element in evaluator.values[x].flat
    ]


def is_negative(size: Size) -> Size:
    """1 or 0."""
    return sizes.minimum(sizes.maximum(-size, 0), 1)


def is_small(x: Tensor) -> bool:
    return isinstance(x.size, int) and x.size <= MOST_ELEMENTS and constants.static(x.shape) is not None


def _is_followed(x: Tensor) -> bool:
    is_plain = isinstance(x.op, Constant | Iota | Elementwise | Concat) or (isinstance(x.op, View) and not x.op.bounds)
    return is_plain and all(map(is_small, (x, *x.inputs)))


def _truncated(a: Size, b: Size) -> Size:
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b


def _differs(a: Size, b: Size) -> Size:
    return is_negative(sizes.minimum(a - b, b - a))


_ON_INTEGERS: dict[str, Callable[..., Size | None]] = {
    "div": lambda a, b: _truncated(a, b) if sizes.lowest(b) >= 0 else None,
    "rem": lambda a, b: a - _truncated(a, b) * b if sizes.lowest(b) >= 0 else None,
    "less": lambda a, b: is_negative(a - b),
    "less_equal": lambda a, b: is_negative(a - b - 1),
    "equal": lambda a, b: 1 - _differs(a, b),
    "where": lambda condition, a, b: b + condition * (a - b),
}
_ON_BOOLS = {**_ON_INTEGERS, "and": sizes.minimum, "or": sizes.maximum, "xor": _differs}

# Of a/b, and c/d.
_ON_RATIOS: dict[str, Callable[..., Ratio | None]] = {
    "add": lambda a, b, c, d: (a * d + c * b, b * d),
    "sub": lambda a, b, c, d: (a * d - c * b, b * d),
    "mul": lambda a, b, c, d: (a * c, b * d),
    "div": lambda a, b, c, d: (a * d, b * c) if sizes.lowest(c) >= 0 else None,
    "max": lambda a, b, c, d: (sizes.maximum(a * d, c * b), b * d) if b == d == 1 else None,
    "min": lambda a, b, c, d: (sizes.minimum(a * d, c * b), b * d) if b == d == 1 else None,
    "cast": lambda a, b: (a, b),
}
_ROUNDINGS: dict[str, Callable[[Any, Any], Any]] = {
    "floor": lambda a, b: a // b,
    "ceil": lambda a, b: (a + b - 1) // b,
    "round": lambda a, b: (2 * a + b) // (2 * b),
}


def _simplest_ratio(number: np.floating) -> Ratio | None:
    """7/10 for the float nearest to 0.7."""
    if not np.isfinite(number):
        return None
    fractions = (Fraction(float(number)).limit_denominator(10**digits) for digits in range(7))
    return next(((f.numerator, f.denominator) for f in fractions if type(number)(float(f)) == number), None)


class _TooManyCasesError(Exception):
    pass


class _Evaluator:
    def __init__(self) -> None:
        self.values: dict[Tensor, np.ndarray] = {}
        # Each factor of a size varies on its own, which covers every real case in fewer than the symbols would take.
        self.factors: dict[sizes.Atom, np.ndarray] = {}

    def evaluate(self, x: Tensor) -> np.ndarray:
        result = np.full(constants.static(x.shape) or (), None, object)
        if not _is_followed(x):
            return result
        operands = [self.values[operand] for operand in x.inputs]
        if isinstance(x.op, Concat):
            return np.concatenate(operands, x.op.axis)
        for index in np.ndindex(result.shape):
            result[index] = self._element(x, operands, index)
        return result

    def _element(self, x: Tensor, operands: Sequence[np.ndarray], index: tuple[int, ...]) -> Element:
        if isinstance(x.op, Constant):
            if not dtypes.is_float(x.dtype):
                return sizes.as_size(x.op.value[index])
            number = dtypes.computed_as(x.dtype).type(x.op.value[index])
            return Tabulated(np.asarray(number), _simplest_ratio(number))
        if isinstance(x.op, Iota):
            return bind([x.op.value], axes(x.shape), index)[0]
        if isinstance(x.op, View):
            source = constants.static(bind(x.op.index, axes(x.shape), index))
            return None if source is None else operands[0][source]
        assert isinstance(x.op, Elementwise)
        arguments = [np.broadcast_to(operand, constants.static(x.shape) or ())[index] for operand in operands]
        if x.op.function == "where" and isinstance(arguments[0], int):
            return arguments[1 if arguments[0] else 2]
        try:
            with np.errstate(all="ignore"):
                return None if None in arguments else self._apply(x.op.function, arguments, x)
        except _TooManyCasesError:
            return None

    def _apply(self, function: str, arguments: Sequence[Any], x: Tensor) -> Element:
        if not any(isinstance(argument, Tabulated) for argument in arguments) and not dtypes.is_float(x.dtype):
            exact = _on_sizes(function, arguments, x.dtype)
            if exact is not None:
                return exact
        known = [a if isinstance(a, Tabulated) else Tabulated(self._cases(a), (a, 1)) for a in arguments]
        _limit([argument.cases for argument in known])
        cases = np.asarray(FUNCTIONS[function].numpy(*(argument.cases for argument in known)))
        cases = (cases.astype(x.dtype) if function == "cast" else cases).astype(dtypes.computed_as(x.dtype))
        terms = [term for argument in known for term in argument.ratio or (None,)]
        is_float = dtypes.is_float(x.dtype)
        if not is_float and cases.min() == cases.max():
            return int(cases.min())
        if None in terms or x.dtype == dtypes.BOOL:
            return Tabulated(cases)
        if rounding := _ROUNDINGS.get("floor" if function == "cast" and not is_float else function):
            numerator, denominator = map(self._cases, terms)  # type: ignore[arg-type]
            if not np.all((rounding(numerator, denominator) == cases) | (denominator == 0)):
                return Tabulated(cases)
            whole = rounding(*terms)
            return Tabulated(self._cases(whole).astype(cases.dtype), (whole, 1)) if is_float else whole
        return Tabulated(cases, _ON_RATIOS[function](*terms) if function in _ON_RATIOS and is_float else None)

    def _cases(self, size: Size) -> np.ndarray:
        atoms = dict.fromkeys(itertools.chain.from_iterable(monomial for monomial, _ in sizes.terms(size)))
        for atom in atoms.keys() - self.factors.keys():
            if atom.high - atom.low > _MOST_CASES or len(self.factors) >= _MOST_FACTORS:
                raise _TooManyCasesError
            self.factors[atom] = np.arange(atom.low, atom.high + 1).reshape(-1, *[1] * len(self.factors))
        _limit([self.factors[atom] for atom in atoms])
        products = (c * math.prod(self.factors[atom] for atom in monomial) for monomial, c in sizes.terms(size))
        return np.asarray(sum(products))


def _on_sizes(function: str, arguments: Sequence[Size], dtype: np.dtype) -> Size | None:
    if function == "cast":
        wide = dtype in (dtypes.INT32, dtypes.INT64)
        return _differs(arguments[0], 0) if dtype == dtypes.BOOL else arguments[0] if wide else None
    rule = (_ON_BOOLS if dtype == dtypes.BOOL else _ON_INTEGERS).get(function, FUNCTIONS[function].on_sizes)
    return rule(*arguments) if rule else None


def _limit(arrays: Sequence[np.ndarray]) -> None:
    if math.prod(np.broadcast_shapes(*(array.shape for array in arrays))) > _MOST_CASES:
        raise _TooManyCasesError
