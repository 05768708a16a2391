"""What `tk.verify` finds, and how two tensors are compared."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

# A few wrong elements vanish in the norm of a large tensor. So no one of them may be off by more than this many
# tolerances of the largest value.
OUTLIER = 10
# Values of this size and less are rounding noise around zero.
NOISE = 1e-6


@dataclass(frozen=True)
class Difference:
    """Between one of the engine's tensors and ONNX Runtime's."""

    name: str
    error: float  # the relative L2 error of floats; for other types, the share of elements that differ
    largest: float  # the largest absolute difference
    problem: str = ""

    @property
    def ok(self) -> bool:
        return not self.problem

    def __str__(self) -> str:
        figures = f"error {self.error:.2g}, largest difference {self.largest:.2g}"
        return f"'{self.name}': {self.problem or 'matches'}" + (f" ({figures})" if math.isfinite(self.error) else "")


@dataclass(frozen=True)
class WrongNode:
    node: str
    operator: str
    difference: Difference


@dataclass(frozen=True)
class Verification:
    outputs: tuple[Difference, ...]
    tolerance: float
    first_wrong: WrongNode | None = None
    against: str = "ONNX Runtime"

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "matches" if self.ok else "differs from"
        lines = [f"The engine {verdict} {self.against}, at a tolerance of {self.tolerance:g}."]
        lines += [f"  {output}" for output in self.outputs]
        if wrong := self.first_wrong:
            lines += [f"The first node that goes wrong is '{wrong.node}' ({wrong.operator}).", f"  {wrong.difference}"]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready: a figure that is not finite is None."""

        def finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in fields}

        return {"ok": self.ok, **asdict(self, dict_factory=finite)}


def compare(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Difference:
    if actual.shape != expected.shape:
        return Difference(name, math.inf, math.inf, f"has the shape {actual.shape}, not {expected.shape}")
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    is_exact = expected.dtype.kind in "biu"
    finite = np.isfinite(ours) & np.isfinite(theirs)
    unequal = actual != expected if is_exact else ~finite & (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    gaps, magnitudes = np.abs(ours[finite] - theirs[finite]), np.abs(theirs[finite])
    largest = float(gaps.max(initial=0))
    if count := np.count_nonzero(unequal):
        first = tuple(map(int, np.unravel_index(unequal.argmax(), unequal.shape)))
        problem = (
            f"differs in {count} of {unequal.size} elements; at {first} it is {actual[first]}, not {expected[first]}"
        )
        return Difference(name, float(count / unequal.size) if is_exact else math.inf, largest, problem)
    if not largest:
        return Difference(name, 0.0, 0.0)
    peak = float(magnitudes.max(initial=NOISE))
    error = float(np.linalg.norm(gaps / peak) / max(float(np.linalg.norm(magnitudes / peak)), 1))
    if error > tolerance:
        return Difference(name, error, largest, "differs")
    return Difference(name, error, largest, "differs in a few elements" if largest > OUTLIER * tolerance * peak else "")
