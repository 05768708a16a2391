"""`tensorkiln cache`."""

from __future__ import annotations

from datetime import datetime
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

import tensorkiln as tk
from tensorkiln.cli.commands import Json
from tensorkiln.cli.display import bytes_text, print_json, print_table


class Action(str, Enum):
    show = "show"
    clear = "clear"


def cache(
    action: Annotated[Action, typer.Argument()] = Action.show,
    cache_dir: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Another cache than the default.")] = None,
    as_json: Json = False,
) -> None:
    """Show or clear the cache of engines and kernel timings."""
    store = tk.Cache(cache_dir)
    if action == Action.clear:
        store.clear()
    engines: list[dict[str, Any]] = [
        {
            "file": str(entry.path),
            "bytes": entry.nbytes,
            "last_used": datetime.fromtimestamp(entry.last_used).isoformat(" ", "seconds"),
            **_describe(entry.path),
        }
        for entry in store.entries()
    ]
    used = sum(engine["bytes"] for engine in engines)
    if as_json:
        print_json({"folder": str(store.folder), "bytes": used, "limit_bytes": store.limit_bytes, "engines": engines})
        return
    print(f"{store.folder}: {len(engines)} engines, {bytes_text(used)} of at most {bytes_text(store.limit_bytes)}")
    if engines:
        rows = ((e["model"], e["device"], e["precision"], bytes_text(e["bytes"]), e["last_used"]) for e in engines)
        print_table(("Model", "Device", "Precision", "Size", "Last used"), rows)


def _describe(path: Path) -> dict[str, Any]:
    try:
        report = tk.inspect(path)
    except tk.EngineFileError:
        return {"model": "(damaged)", "device": None, "precision": None}
    return {"model": report["metadata"].get("model"), "device": report["device"], "precision": report["precision"]}
