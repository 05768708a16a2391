"""Recognises GELU and SiLU, and gives them their fast forms where the result is rounded to 16 bits anyway."""

from __future__ import annotations

import math
from collections.abc import Iterator

import ml_dtypes

from tensorkiln.compiler import precision
from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Graph, Tensor, ancestors, origins_of, scope
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.passes.patterns import operands_of, scaled, with_number

Polynomial = dict[int, float]  # coefficients by power
_ROOT = math.sqrt(2 / math.pi)
# Each is scale * x * (offset + curve(polynomial(x))).
_FORMS: dict[str, tuple[float, float, str, Polynomial]] = {
    "fast_silu": (1, 0, "sigmoid", {1: 1}),
    "fast_quick_gelu": (1, 0, "sigmoid", {1: 1.702}),
    "fast_gelu": (0.5, 1, "erf", {1: math.sqrt(0.5)}),
    "fast_tanh_gelu": (0.5, 1, "tanh", {1: _ROOT, 3: 0.044715 * _ROOT}),
}
_DEEPEST_POLYNOMIAL = 6


def quicken_activations(graph: Graph, options: Options) -> Graph:
    exact = precision.exact_tensors(graph)

    def rule(tensor: Tensor, original: Tensor) -> Tensor | None:
        if dtypes.computed_as(tensor.dtype) != dtypes.FLOAT32 or original in exact:
            return None
        for x, gate, scale in _gated(tensor):
            if function := _form(x, gate, scale):
                steps = [step for step in ancestors([tensor], lambda y, x=x: y is x) if step.inputs and step is not x]  # type: ignore[misc]
                with scope(origins=origins_of(steps)):
                    fast = ops.apply(function, x)
                return fast if precision.STORED_AS[precision.precision_of(fast, options)] in dtypes.HALVES else None
        return None

    return graph.rewritten(rule)


def _gated(tensor: Tensor) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Each way to read `tensor` as x * gate * scale."""
    for product, outer in _unscaled(tensor):
        factors = operands_of(product, "mul")
        for left, right in (factors, factors[::-1]) if factors else ():
            for x, own in _unscaled(left):
                yield from ((x, gate, outer * own * other) for gate, other in _unscaled(right))


def _unscaled(tensor: Tensor) -> list[tuple[Tensor, float]]:
    return [(tensor, 1), *filter(None, [scaled(tensor)])]


def _form(x: Tensor, gate: Tensor, scale: float) -> str | None:
    curve, offset = with_number(gate, "add") or (gate, 0)
    for function, (own_scale, own_offset, name, wanted) in _FORMS.items():
        if (scale, offset) == (own_scale, own_offset) and operands_of(curve, name):
            found = _polynomial(curve.inputs[0], x, _DEEPEST_POLYNOMIAL) or {}
            rounding = 2 * float(ml_dtypes.finfo(x.dtype).eps)  # of the constants in the model's file
            if found.keys() == wanted.keys() and all(
                math.isclose(found[n], wanted[n], rel_tol=rounding) for n in found
            ):
                return function
    return None


def _polynomial(tensor: Tensor, x: Tensor, depth: int) -> Polynomial | None:
    if tensor is x:
        return {1: 1}
    if tensor.size == 1 and (number := ops.uniform_value(tensor)) is not None:
        return {0: number}
    if depth == 0:
        return None
    if step := scaled(tensor):
        inner = _polynomial(step[0], x, depth - 1)
        return inner and {power: coefficient * step[1] for power, coefficient in inner.items()}
    operands = operands_of(tensor, "add") or operands_of(tensor, "mul")
    if not operands or not (a := _polynomial(operands[0], x, depth - 1)):
        return None
    if not (b := _polynomial(operands[1], x, depth - 1)):
        return None
    is_sum = bool(operands_of(tensor, "add"))
    terms = [*a.items(), *b.items()] if is_sum else [(m + n, a[m] * b[n]) for m in a for n in b]
    return {power: sum(c for n, c in terms if n == power) for power, _ in terms}
