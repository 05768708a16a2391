"""The arrays that `tensorkiln exec` runs on."""

from __future__ import annotations

import fnmatch
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln as tk
from tensorkiln.cli.trtexec.report import say, shape_text


def by_input(flags: Namespace, flag: str, names: Sequence[str]) -> dict[str, Any]:
    """A flag's entries, with wildcards in its names resolved."""
    given: Mapping[str, Any] = getattr(flags, flag) or {}
    found: dict[str, Any] = {}
    for pattern, value in given.items():
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not matches:
            raise tk.InputError(f"--{flag} names '{pattern}', but the inputs are {', '.join(map(repr, names))}.")
        found |= {name: given.get(name, value) for name in matches}
    return found


def make_inputs(engine: tk.Engine, flags: Namespace) -> dict[str, np.ndarray]:
    names = [info.name for info in engine.inputs]
    shapes = by_input(flags, "shapes", names)
    if flags.batch:
        shapes = {info.name: (flags.batch, *info.ranges[0].opt[1:]) for info in engine.inputs}
    inputs, files = engine.sample_inputs(shapes), by_input(flags, "loadInputs", names)
    for name, array in inputs.items():
        if name in files:
            inputs[name] = _read_like(array, files[name], name)
        say(f"Input {name} with dimensions {shape_text(array.shape)}: {files.get(name, 'made-up values')}")
    return inputs


def _read_like(array: np.ndarray, path: Path, name: str) -> np.ndarray:
    try:
        if (nbytes := path.stat().st_size) == array.nbytes:
            return np.frombuffer(path.read_bytes(), array.dtype).reshape(array.shape)
    except OSError as error:
        raise tk.InputError(f"Can't read the input '{path}': {error.strerror}.") from error
    raise tk.InputError(
        f"Input '{name}' is {array.dtype} {array.shape}, which takes {array.nbytes:,} raw bytes, but '{path}' has "
        f"{nbytes:,}."
    )
