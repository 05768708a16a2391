"""What a caller can ask of the compiler."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tensorkiln.plan.images import ImagePort
from tensorkiln.plan.program import Target

# Called with a stage's name, the steps done and the steps in all.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Options:
    target: Target
    precision: str | None = None  # "fp32", "tf32", "fp16" or "bf16"; None keeps the model's types
    node_precisions: Mapping[str, str] = field(default_factory=dict)  # by exact node name
    gpu: int | None = None  # the GPU to time tactics on; None chooses them by rule
    effort: int = 2  # 0 times nothing; 1 to 3 time ever more tactics
    given_sizes: frozenset[str] = frozenset()  # open sizes with the user's own range, whose ends are worth tuning for
    workspace_bytes: int | None = None  # the most scratch memory that one kernel may use
    timing_cache: Path | None = None  # a JSON file, read and updated
    is_secret: bool = False  # kernels hold the model's scalars, so they then stay out of Triton's own cache
    images: tuple[ImagePort, ...] = ()  # the inputs that take images
    progress: Progress = lambda stage, done, total: None
