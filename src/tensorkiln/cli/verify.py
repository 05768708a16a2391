"""`tensorkiln verify`."""

from __future__ import annotations

from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli import arrays
from tensorkiln.cli.commands import Json
from tensorkiln.cli.display import print_json, progress_bars
from tensorkiln.cli.models import BuildFlags, Model

Tolerance = Annotated[float | None, typer.Option(min=0, help="The relative L2 error allowed. Default: by precision.")]


def verify(
    model: Model,
    inputs: arrays.InputFiles = None,
    *,
    tolerance: Tolerance = None,
    seed: Annotated[int, typer.Option(min=0, help="For the inputs that are not given, which are random.")] = 0,
    flags: BuildFlags,
    as_json: Json = False,
) -> None:
    """Compare a model's engine with ONNX Runtime. If they differ, name the first wrong node and exit with 1."""
    source = flags.model(model)
    if given := arrays.read_arrays(inputs or ()):
        given = arrays.as_inputs(given, {each.name: each.dtype for each in tk.Network(source).inputs})
    with progress_bars() as progress:
        result = tk.verify(source, given or None, tolerance=tolerance, seed=seed, progress=progress, **flags.options())
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)
    if not result.ok:
        raise typer.Exit(1)
