"""Flags that commands share. Typer has no groups of options, so a dataclass of them is spread into a signature."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import tensorkiln as tk

LOG_LEVELS = ("debug", "info", "warning", "error")

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
LogLevel = Annotated[str, typer.Option(envvar="TENSORKILN_LOG_LEVEL", metavar="LEVEL", help=", ".join(LOG_LEVELS))]


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """`function` with --log-level, and with one flag for each field of a parameter that is a dataclass."""
    own = _parameters(function)
    groups = {each.name: each.annotation for each in own if dataclasses.is_dataclass(each.annotation)}

    @functools.wraps(function)
    def command(log_level: str, **flags: Any) -> None:
        _start_logging(log_level)
        # A shell leaves the ~ in --output=~/file.
        flags = {name: value.expanduser() if isinstance(value, Path) else value for name, value in flags.items()}
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in dataclasses.fields(group)})  # type: ignore[operator]
        function(**flags)

    spread = [flag for each in own for flag in (_parameters(each.annotation) if each.name in groups else [each])]
    spread.append(
        inspect.Parameter("log_level", inspect.Parameter.KEYWORD_ONLY, default="warning", annotation=LogLevel)
    )
    command.__annotations__ = {each.name: each.annotation for each in spread}
    command.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    return command


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters]


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar swaps sys.stderr, to print above itself.
        print(f"{record.levelname.lower()}: {self.format(record)}", file=sys.stderr)


def _start_logging(level: str) -> None:
    if level.lower() not in LOG_LEVELS:
        raise tk.InputError(f"Expected the log level to be one of {', '.join(LOG_LEVELS)}, but got {level!r}.")
    logger = logging.getLogger("tensorkiln")
    logger.setLevel(level.upper())
    logger.handlers = [_Handler()]
