"""The batch sizes that an engine takes, and whether its outputs can be shared out among the batch."""

from __future__ import annotations

from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.plan.cpu_plan import CpuPlan
from tensorkiln.plan.program import Plan
from tensorkiln.plan.sizes import highest, lowest


class Batches:
    """For the first axis of one input."""

    def __init__(self, plan: Plan | CpuPlan, name: str) -> None:
        sizes = [(*spec.shape, 1)[0] for program in plan.programs for spec in program.inputs if spec.name == name]
        self._ranges = [(lowest(size), highest(size)) for size in sizes]
        self.most = max(map(highest, sizes))
        self.has_rows = all(
            spec.shape[:1] == (size,)
            for program, size in zip(plan.programs, sizes, strict=True)
            for spec in program.inputs + program.outputs
        )

    def holding(self, count: int) -> int:
        """The batch that `count` images run in."""
        sizes = [max(low, count) for low, high in self._ranges if count <= high]
        if not sizes:
            raise InputError(
                f"This engine takes at most {self.most} images at once, but got {count}. Use engine.map for more."
            )
        if min(sizes) != count and not self.has_rows:
            raise InputError(
                f"This engine takes {min(sizes)} images at once, but got {count}. The batch can't be padded, since "
                "not every input and output has a row for each image."
            )
        return min(sizes)


def first_rows(array: Any, count: int) -> Any:
    if hasattr(array, "__getitem__"):
        return array[:count]
    array.shape = (count, *array.shape[1:])  # a DeviceArray, which nobody else has seen yet
    return array
