"""Integer expressions with bounds, for open sizes and for index arithmetic.

A `Size` is a plain int wherever it is constant, else an `Expr`: a polynomial over atoms in one canonical form, so
that `==` means "provably equal". An `Expr` has no `<`; ask `known_le`, `lowest` or `highest`.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any, Literal, Union

from tensorkiln.plan.caching import cached_property

Size = Union[int, "Expr"]
Shape = tuple[Size, ...]
Monomial = tuple["Atom", ...]
Terms = dict[Monomial, int]


@dataclass(frozen=True)
class Atom:
    """A factor that is no polynomial. A "symbol" is an open size; an "index" runs over `range(operands[0])`."""

    kind: Literal["symbol", "index", "div", "mod", "min", "max"]
    operands: tuple[Size, ...]
    low: int
    high: int
    name: str = ""
    typical: int = 0  # compared, or caches would mix up sizes that differ only in it

    @cached_property
    def _digest(self) -> int:
        # The same in every process, unlike hash(str), so that generated source is too.
        return hash((zlib.crc32(f"{self.kind} {self.name}".encode()), self.operands, self.low, self.high))

    def __hash__(self) -> int:
        return self._digest

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset([self]) if self.name else frozenset().union(*map(variables, self.operands))

    def __str__(self) -> str:
        if self.name:
            return self.name
        left, right = self.operands
        if self.kind in ("min", "max"):
            return f"{self.kind}({left}, {right})"
        return f"({_bracketed(left)} {'//' if self.kind == 'div' else '%'} {_bracketed(right)})"


@dataclass(frozen=True, repr=False)
class Expr:
    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def _digest(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._digest

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low, high = _interval(self.terms, lambda atom: (atom.low, atom.high))
        if len(self.terms[0][0]) > 1 and any(coefficient < 0 for _, coefficient in self.terms):
            # Counted from their least values, the factors of (h - 2) * (w - 2) have no negative coefficient.
            shifted = total(c * product(Expr((((atom,), 1),)) + atom.low for atom in m) for m, c in self.terms)
            least, most = _interval(terms(shifted), lambda atom: (0, atom.high - atom.low))
            low, high = max(low, least), min(high, most)
        return low, high

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.variables for monomial, _ in self.terms for atom in monomial))

    def __add__(self, other: Size) -> Size:
        if type(other) is int:  # writing kernels is mostly this and the like, which leave the terms in order
            last, coefficient = self.terms[-1]
            varying, constant = (self.terms, other) if last else (self.terms[:-1], coefficient + other)
            return Expr((*varying, ((), constant)) if constant else varying) if other else self
        return total((self, other)) if isinstance(other, Expr | Integral) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        if type(other) is int:
            return self if other == 1 else Expr(tuple([(m, c * other) for m, c in self.terms])) if other else 0
        if not isinstance(other, Expr | Integral):
            return NotImplemented
        result: Terms = {}
        for left, a in self.terms:
            for right, b in terms(other):
                monomial = tuple(sorted(left + right, key=hash))
                result[monomial] = result.get(monomial, 0) + a * b
        return from_terms(result.items())

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, Expr | Integral) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, as_size(other)) if isinstance(other, Expr | Integral) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(as_size(other), self)

    def __mod__(self, other: Size) -> Size:
        return _modulo(self, as_size(other)) if isinstance(other, Expr | Integral) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return _modulo(as_size(other), self)

    def __repr__(self) -> str:
        parts = (
            "*".join([*map(str, monomial), *([str(c)] if c != 1 or not monomial else [])]) for monomial, c in self.terms
        )
        return " + ".join(parts).replace("+ -", "- ")


def symbol(name: str, low: int, typical: int, high: int) -> Size:
    """An open size. `typical` is the value to tune for."""
    return low if low == high else of_atom(Atom("symbol", (), low, high, name, typical))


def index(name: str, extent: Size) -> Size:
    """A variable that runs over `range(extent)`."""
    return 0 if highest(extent) <= 1 else of_atom(Atom("index", (extent,), 0, highest(extent) - 1, name))


def as_size(value: Any) -> Size:
    return value if isinstance(value, Expr) else int(value)


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Expr) else (((), int(size)),) if size else ()


def from_terms(parts: Iterable[tuple[Monomial, int]]) -> Size:
    kept = [term for term in parts if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), *[atom._digest for atom in term[0]]))
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    return Expr(tuple(kept))


def of_atom(atom: Atom) -> Size:
    return atom.low if atom.low == atom.high else Expr((((atom,), 1),))


def as_atom(size: Size) -> Atom | None:
    if isinstance(size, Expr) and len(size.terms) == 1:
        ((monomial, coefficient),) = size.terms
        return monomial[0] if coefficient == len(monomial) == 1 else None
    return None


def symbol_name(size: Size) -> str:
    """Empty unless `size` is a bare symbol."""
    atom = as_atom(size)
    return atom.name if atom else ""


def total(sizes: Iterable[Size]) -> Size:
    result: Terms = {}
    for size in sizes:
        for monomial, coefficient in terms(size):
            result[monomial] = result.get(monomial, 0) + coefficient
    return from_terms(result.items())


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def minimum(a: Size, b: Size) -> Size:
    if known_le(a, b) or known_le(b, a):
        return a if known_le(a, b) else b
    operands = tuple(sorted((a, b), key=hash))
    return of_atom(Atom("min", operands, min(lowest(a), lowest(b)), min(highest(a), highest(b))))


def maximum(a: Size, b: Size) -> Size:
    if known_le(a, b) or known_le(b, a):
        return b if known_le(a, b) else a
    operands = tuple(sorted((a, b), key=hash))
    return of_atom(Atom("max", operands, max(lowest(a), lowest(b)), max(highest(a), highest(b))))


def lowest(size: Size) -> int:
    return size.bounds[0] if isinstance(size, Expr) else size


def highest(size: Size) -> int:
    return size.bounds[1] if isinstance(size, Expr) else size


def typical(size: Size) -> int:
    """The value at the sizes that an engine is tuned for, with every index at 0."""
    return int(evaluate(size, {atom.name: atom.typical for atom in variables(size)}))


def variables(size: Size) -> frozenset[Atom]:
    return size.variables if isinstance(size, Expr) else frozenset()


def known_factor(size: Size) -> int:
    """The largest number that provably divides `size`; 0 for 0, which all divide."""
    return math.gcd(*(coefficient for _, coefficient in terms(size)))


def known_le(a: Size, b: Size) -> bool:
    """Whether a <= b at every value of the variables. False also where we can't tell."""
    excess = a - b
    return highest(excess) <= 0 or (lowest(excess) <= 0 and highest(_peak(excess)) <= 0)


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    """The value of `size`, given each variable by name. Dividing by an empty size gives 0."""
    if not isinstance(size, Expr):
        return size
    result = 0
    for monomial, term in size.terms:  # a run at new shapes waits for this, and generators take twice as long
        for atom in monomial:
            term = term * (values[atom.name] if atom.name else _evaluate_operation(atom, values))
        result = result + term
    return result


def substitute(size: Size, replacements: Mapping[Atom, Size]) -> Size:
    """`size` with variables replaced, simplified again."""
    if not isinstance(size, Expr) or size.variables.isdisjoint(replacements):
        return size
    parts = [product([*(_substitute_atom(atom, replacements) for atom in m), c]) for m, c in size.terms]
    return total(parts) if len(parts) > 1 else as_size(parts[0])


def combine(kind: str, left: Size, right: Size) -> Size:
    """The simplified form of an atom of `kind`."""
    return _OPERATORS[kind](left, right)


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "div": lambda a, b: 0 if isinstance(b, int) and b == 0 else a // b,
    "mod": lambda a, b: 0 if isinstance(b, int) and b == 0 else a % b,
    "min": minimum,
    "max": maximum,
}


def _evaluate_operation(atom: Atom, values: Mapping[str, Any]) -> Any:
    left, right = evaluate(atom.operands[0], values), evaluate(atom.operands[1], values)
    if atom.kind in ("min", "max"):  # as arithmetic, so that values may be arrays
        return left + (right - left) * (right < left if atom.kind == "min" else right > left)
    return combine(atom.kind, left, right)


def _substitute_atom(atom: Atom, replacements: Mapping[Atom, Size]) -> Size:
    if atom.name or atom.variables.isdisjoint(replacements):
        return replacements[atom] if atom in replacements else of_atom(atom)
    return combine(atom.kind, *(substitute(operand, replacements) for operand in atom.operands))


def _interval(parts: Iterable[tuple[Monomial, int]], bounds: Callable[[Atom], tuple[int, int]]) -> tuple[int, int]:
    low = high = 0
    for monomial, coefficient in parts:
        least = most = coefficient
        for atom in monomial:
            corners = [end * factor for end in (least, most) for factor in bounds(atom)]
            least, most = min(corners), max(corners)
        low, high = low + least, high + most
    return low, high


def _bracketed(size: Size) -> str:
    return str(size) if isinstance(size, int) or as_atom(size) else f"({size})"


def _peak(size: Size) -> Size:
    """An upper bound in terms of open sizes: i*n + j peaks at m*n - 1, for i < m and j < n."""
    parts = []
    for monomial, coefficient in terms(size):
        rising = coefficient > 0 and all(atom.low >= 0 for atom in monomial)
        parts.append(coefficient * product(map(_atom_peak if rising else of_atom, monomial)))
    return total(parts)


def _atom_peak(atom: Atom) -> Size:
    if atom.kind == "index":
        return atom.operands[0] - 1
    if all(variable.kind == "symbol" for variable in atom.variables):
        return of_atom(atom)
    left, right = atom.operands
    if atom.kind == "mod":
        return right - 1 if lowest(right) >= 0 else of_atom(atom)
    if atom.kind == "div" and lowest(right) >= 0:
        quotient, rest = _long_divide(_peak(left) + 1, right)
        return quotient - 1 if rest == 0 else _peak(left) // right
    return combine(atom.kind, _peak(left), _peak(right)) if atom.kind != "div" else of_atom(atom)


def _long_divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Some (quotient, rest) with size = quotient * divisor + rest."""
    leading, scale = terms(divisor)[0]
    quotient: Size = 0
    for _ in range(len(terms(size))):
        for monomial, coefficient in terms(size):
            if coefficient % scale == 0 and all(monomial.count(atom) >= leading.count(atom) for atom in leading):
                factors = list(monomial)
                for atom in leading:
                    factors.remove(atom)
                step = from_terms([(tuple(factors), coefficient // scale)])
                quotient, size = quotient + step, size - step * divisor
                break
        else:
            break
    return quotient, size


def _split_multiples(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Like `_long_divide`, but never leaves a rest that may be negative where `size` could not be."""
    quotient, rest = _long_divide(size, divisor)
    if isinstance(divisor, int):
        whole = dict(terms(rest)).get((), 0) // divisor
        quotient, rest = quotient + whole, rest - whole * divisor
    return (quotient, rest) if lowest(rest) >= min(0, lowest(size)) else (0, size)


def _is_remainder(size: Size, divisor: Size) -> bool:
    return lowest(size) >= 0 and known_le(size + 1, divisor)


def _split_scale(size: Size, divisor: Size) -> tuple[Size, Size, Size] | None:
    """(scale, coarse, fine) with size = scale * coarse + fine, 0 <= fine < scale, and scale dividing `divisor`."""
    if len(terms(divisor)) > 1:
        return None
    ((factors, number),) = terms(divisor)
    scales = {
        from_terms([(tuple(atom for atom in dict.fromkeys(factors) if atom in monomial), math.gcd(c, number))])
        for monomial, c in terms(size)
        if monomial
    }
    for scale in sorted(scales - {1, divisor}, key=lambda candidate: (-highest(candidate), hash(candidate))):
        coarse, fine = _split_multiples(size, scale)
        if lowest(scale) >= 0 and _is_remainder(fine, scale):
            return scale, coarse, fine
    return None


@lru_cache(maxsize=1 << 16)
def _floor_divide(size: Size, divisor: Size) -> Size:
    if divisor == 0 or size == 0:
        return 0
    if isinstance(divisor, int) and (isinstance(size, int) or divisor < 0):
        return size // divisor if isinstance(size, int) else -size // -divisor
    if lowest(divisor) < 0:
        reach = max(abs(lowest(size)), abs(highest(size)))
        return of_atom(Atom("div", (size, divisor), -reach, reach))
    quotient, rest = _split_multiples(size, divisor)
    if rest == 0 or _is_remainder(rest, divisor):
        return quotient
    # (s*a + b) // (s*d) = a // d, for 0 <= b < s
    if split := _split_scale(rest, divisor):
        return quotient + split[1] // (divisor // split[0])
    # (a // b + c) // d = (a + c*b) // (b*d)
    offset = dict(terms(rest)).get((), 0)
    if (inner := as_atom(rest - offset)) and inner.kind == "div" and lowest(inner.operands[1]) >= 0:
        return quotient + (inner.operands[0] + offset * inner.operands[1]) // (inner.operands[1] * divisor)
    # a % (d*e) // d = a // d % e
    if inner and offset == 0 and inner.kind == "mod" and lowest(inner.operands[1]) >= 0:
        period, left_over = _long_divide(inner.operands[1], divisor)
        if left_over == 0:
            return quotient + inner.operands[0] // divisor % period
    corners = [n // max(d, 1) for n in (lowest(rest), highest(rest)) for d in (lowest(divisor), highest(divisor))]
    return quotient + of_atom(Atom("div", (rest, divisor), min(corners), max(corners)))


@lru_cache(maxsize=1 << 16)
def _modulo(size: Size, divisor: Size) -> Size:
    if divisor == 0 or size == 0:
        return 0
    if isinstance(divisor, int) and isinstance(size, int):
        return size % divisor
    if lowest(divisor) < 0:
        return size - size // divisor * divisor
    _, rest = _split_multiples(size, divisor)
    if rest == 0 or _is_remainder(rest, divisor):
        return rest
    # (s*a + b) % (s*d) = s*(a % d) + b, for 0 <= b < s
    if split := _split_scale(rest, divisor):
        scale, coarse, fine = split
        return coarse % (divisor // scale) * scale + fine
    # a % (d*e) % d = a % d
    if (inner := as_atom(rest)) and inner.kind == "mod" and _long_divide(inner.operands[1], divisor)[1] == 0:
        return inner.operands[0] % divisor
    most = highest(divisor) - 1 if lowest(rest) < 0 else min(highest(divisor) - 1, highest(rest))
    return of_atom(Atom("mod", (rest, divisor), 0, most))
