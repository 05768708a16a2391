"""An optimization profile: a range of shapes for each input."""

from __future__ import annotations

from collections.abc import Sequence

import tensorkiln as tk
from tensorkiln.trt.base import Strict, unsupported
from tensorkiln.trt.values import Dims


class IOptimizationProfile(Strict):
    extra_memory_target = 0.0

    def __init__(self) -> None:
        self._shapes: dict[str, list[Dims]] = {}

    def set_shape(self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]) -> None:
        self._shapes[input] = [Dims(min), Dims(opt), Dims(max)]

    def get_shape(self, input: str) -> list[Dims]:
        return [Dims(shape) for shape in self._shapes.get(input, ())]

    def set_shape_input(self, input: str, min: object, opt: object, max: object) -> None:
        raise unsupported(f"ranges for the values of an input ('{input}')", "Take sizes from an input's shape.")

    def __bool__(self) -> bool:
        return all(
            len(low) == len(usual) == len(high) and all(0 <= a <= b <= c for a, b, c in zip(low, usual, high))  # noqa: B905
            for low, usual, high in self._shapes.values()
        )

    def _ranges(self) -> dict[str, tk.Range]:
        return {name: tk.Range(*map(tuple, shapes)) for name, shapes in self._shapes.items()}
