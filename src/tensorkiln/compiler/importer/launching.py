"""What the callers of hand-written kernels share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.compiler.graph import ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.kernels.code import power_of_two
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size


def launch(name: str, inputs: Sequence[Tensor], results: Sequence[Any], **options: Any) -> list[Tensor]:
    """`ops.custom` for "module.function" in `kernels.device`."""
    module, function = name.split(".")
    source = f"from tensorkiln.compiler.kernels.device.{module} import {function}"
    return ops.custom(source, function, inputs, results, **options)


def covering(size: Size, least: int = 1, most: int = 1 << 62) -> int:
    """The first power of two that `size` never exceeds, held between two other powers of two."""
    return min(max(power_of_two(sizes.highest(size)), least), most)
