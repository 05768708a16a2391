"""Tables, JSON and progress bars. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

_WIDE = 10_000


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    # Names come from models, so they are never markup. Into a pipe, each row is one line.
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _WIDE).print(table)


def shape_text(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def bytes_text(nbytes: int) -> str:
    from rich.filesize import decimal

    return decimal(nbytes)


def nodes_text(nodes: Sequence[str], most: int = 3) -> str:
    return ", ".join(nodes[:most]) + (f" and {len(nodes) - most} more" if len(nodes) > most else "")


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None] | None]:
    """A callback that shows one bar for each stage, or None where nobody watches."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def report(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage)
            bars.update(tasks[stage], completed=done, total=total)

        yield report
