"""What a `cpu` engine holds in place of a plan."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.plan.images import ImagePort
from tensorkiln.plan.program import Program


@dataclass(frozen=True)
class CpuPlan:
    precision: str
    programs: tuple[Program, ...]  # only their inputs and outputs matter
    model: bytes  # ONNX
    locations: tuple[str, ...] = ()  # the external files that the model names
    weights: tuple[np.ndarray, ...] = ()  # their contents, as flat uint8
    images: tuple[ImagePort, ...] = ()
