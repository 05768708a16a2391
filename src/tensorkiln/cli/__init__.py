"""The command line. It uses public names only."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli import bench, cache, engines, run, trtexec, verify
from tensorkiln.cli.commands import as_command

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for function in (engines.build, run.run, bench.bench, verify.verify, engines.inspect, cache.cache):
    app.command()(as_command(function))
app.command("exec", context_settings=trtexec.SETTINGS)(trtexec.trtexec)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tensorkiln {tk.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile a neural network into a tuned GPU engine, and run it."""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="tensorkiln")
    except tk.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
