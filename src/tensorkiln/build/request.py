"""The options of one build, checked. Every field of a `Request` is part of the cache key."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tensorkiln.build.calibrating import Calibrating
from tensorkiln.build.images import NamedOptions
from tensorkiln.build.shapes import ProfileBounds
from tensorkiln.errors import InputError
from tensorkiln.plan.choices import read_choice
from tensorkiln.plan.program import Target
from tensorkiln.plan.targets import EMULATOR, arch_target
from tensorkiln.quantize.calibration import EIGHT_BIT
from tensorkiln.runtime.devices import gpu_target, resolve_device

FLOAT_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
PRECISIONS = (*FLOAT_PRECISIONS, *EIGHT_BIT)
MOST_EFFORT = 3


@dataclass(frozen=True)
class Request:
    """The key is this object's `repr`, so a field's `repr` must show all of its content, alike in every process."""

    target: Target | None  # None for the cpu device
    is_offline: bool  # built for an architecture, with no GPU to time on
    precision: str | None
    layer_precisions: tuple[tuple[str, str], ...]
    profiles: list[ProfileBounds]
    workspace_bytes: int | None
    effort: int
    preprocess: NamedOptions = ()
    calibration: Calibrating | None = None
    is_secret: bool = False  # nothing of the model may stay on the disk


def choose_target(device: str | None, arch: str | None) -> tuple[str | None, Target | None]:
    """The device that the engine is for, None if it is for an architecture alone, and what to compile for."""
    if arch is not None and device is None:
        return None, arch_target(arch)
    device = resolve_device(device)
    if arch is not None:
        if gpu_index(device) is None:
            raise InputError(f"arch={arch!r} builds for a GPU, so it can't go with device={device!r}.")
        return device, arch_target(arch)
    if (index := gpu_index(device)) is not None:
        return device, gpu_target(index)
    return device, EMULATOR if device == "emulator" else None


def kernel_languages(target: Target | None) -> tuple[str, ...]:
    """Those in which a plugin's kernels can run there."""
    return () if target is None else ("triton",) if target.emulated else ("triton", "cuda")


def gpu_index(device: str | None) -> int | None:
    return int(device.removeprefix("cuda:")) if device and device.startswith("cuda:") else None


def read_count(what: str, value: Any, most: int = 2**63) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= most:
        limit = f" to {most}" if most < 2**63 else ""
        raise InputError(f"Expected {what} to be a whole number from 0{limit}, but got {value!r}.")
    return int(value)


def read_layer_precisions(patterns: Mapping[str, str] | None, precision: str | None) -> tuple[tuple[str, str], ...]:
    patterns = {} if patterns is None else patterns
    if not isinstance(patterns, Mapping) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"Expected layer_precisions as a dict such as {{'/head/*': 'fp32'}}, but got {patterns!r}.")
    choices = [each for each in PRECISIONS if each in FLOAT_PRECISIONS or each == precision]
    return tuple((key, read_choice(f"the precision of '{key}'", value, choices)) for key, value in patterns.items())


def match_nodes(patterns: Iterable[tuple[str, str]], names: Sequence[str]) -> dict[str, str]:
    """The precision of each node that a pattern matches. Later patterns win."""
    known = set(names)
    precisions: dict[str, str] = {}
    for pattern, precision in patterns:
        matches = [pattern] if pattern in known else [name for name in names if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            examples = ", ".join(map(repr, names[:: max(1, len(names) // 5)][:6]))
            raise InputError(f"The layer pattern '{pattern}' matches no node. Nodes have names such as {examples}.")
        precisions |= dict.fromkeys(matches, precision)
    return precisions
