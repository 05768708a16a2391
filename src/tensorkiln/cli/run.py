"""`tensorkiln run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tensorkiln as tk
from tensorkiln.cli import arrays
from tensorkiln.cli.commands import Json
from tensorkiln.cli.display import print_json, print_table, shape_text
from tensorkiln.cli.images import ImageFlags, is_array_file, run_on_images
from tensorkiln.cli.models import BuildFlags, ModelOrEngine

Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help=".npz, .npy or, for images, .jsonl or .parquet.")
]

_SHOWN_VALUES = 6


def run(
    model: ModelOrEngine,
    inputs: arrays.InputFiles = None,
    *,
    output: Output = None,
    image_flags: ImageFlags,
    flags: BuildFlags,
    as_json: Json = False,
) -> None:
    """Run an engine or a model on arrays from files, or on images and videos."""
    given = arrays.read_arrays(list(filter(is_array_file, inputs or ())))
    others = [argument for argument in inputs or () if not is_array_file(argument)]
    with flags.open(model, lazy=image_flags.uses_ray) as engine:
        if engine.images and others:
            run_on_images(engine, others, given, output, image_flags)
            return
        if image_flags != ImageFlags():
            raise tk.InputError("--top-k and the flags like it need images, and an engine built with --preprocess.")
        if others:
            given = arrays.read_arrays(inputs or ())
        if output:
            arrays.check_destination(output, [each.name for each in engine.outputs])
        results = engine.run(engine_inputs(engine, given))
    if output:
        arrays.write_arrays(output, results)
    if as_json:
        print_json({"outputs": [_entry(name, array, with_values=not output) for name, array in results.items()]})
    else:
        rows = ((name, array.dtype, shape_text(array.shape), _first_values(array)) for name, array in results.items())
        print_table(("Output", "Type", "Shape", "Values"), rows)


def engine_inputs(engine: tk.Engine, given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return arrays.as_inputs(given, {each.name: each.dtype for each in engine.inputs})


def _entry(name: str, array: np.ndarray, with_values: bool) -> dict[str, Any]:
    entry = {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
    if with_values:
        entry["values"] = arrays.json_values(array)
    return entry


def _first_values(array: np.ndarray) -> str:
    shown = [
        f"{value:.5g}" if isinstance(value, float) else str(value) for value in array.flat[:_SHOWN_VALUES].tolist()
    ]
    return " ".join(shown) + (" ..." if array.size > _SHOWN_VALUES else "")
