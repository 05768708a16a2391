"""Results of images as JSON Lines, Parquet or .npz, written as they come."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import numpy as np

import tensorkiln as tk
from tensorkiln.cli import arrays
from tensorkiln.cli.drafts import draft_of
from tensorkiln.cli.parquet import ParquetRows

_DEFAULT_K = 5
_BUFFER_BYTES = 1 << 20


class Source(NamedTuple):
    file: str
    frame: int | None


class Ranking:
    """The best classes in an engine's only output."""

    def __init__(self, engine: tk.Engine, k: int | None, labels: Path | None, softmax: bool) -> None:
        shapes = [each.ranges[0].max[1:] for each in engine.outputs]
        classes = math.prod(shapes[0])
        if len(shapes) > 1 or classes not in shapes[0]:
            found = {each.name: each.shape for each in engine.outputs}
            raise tk.InputError(f"--top-k and --labels need one output with a score for each class, but got {found}.")
        self.labels = None if labels is None else _read_labels(labels)
        if self.labels is not None and len(self.labels) != classes:
            raise tk.InputError(f"The model has {classes} classes, but '{labels}' has {len(self.labels)} lines.")
        self._k, self._softmax = k or _DEFAULT_K, softmax

    def best(self, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        scores = next(iter(outputs.values())).astype(np.float32).ravel()
        if self._softmax:
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        # Sorting all would take longer than a GPU does for the image. Ties and NaNs stay in, and sort as they would.
        costs = -scores
        last = min(self._k, len(costs)) - 1
        candidates = np.flatnonzero(~(costs > np.partition(costs, last)[last]))
        classes = candidates[np.argsort(costs[candidates], kind="stable")[: self._k]]
        found: dict[str, np.ndarray] = {"class": classes, "score": scores[classes]}
        return found if self.labels is None else found | {"label": np.array([self.labels[n] for n in classes])}


def _read_labels(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise tk.InputError(f"Can't read the labels '{path}': {error.strerror}.") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise tk.InputError(f"The labels '{path}' must be saved as UTF-8, but are in another encoding.")
    return [line.strip() for line in text.rstrip().split("\n")] if text.strip() else []


@contextlib.contextmanager
def open_results(path: Path | None, ranking: Ranking | None) -> Iterator[Callable[[Source, Any], None]]:
    """A function that takes one result. A file gets its name only once it is whole."""
    if path is None:
        stream = sys.stdout  # a progress bar swaps it
        yield lambda source, outputs: _write_line(stream, source, outputs, ranking)
        return
    if path.suffix.lower() not in (".jsonl", ".parquet", ".npz"):
        raise tk.InputError(f"Expected an output for images that ends in .jsonl, .parquet or .npz, but got '{path}'.")
    with draft_of(path) as draft:
        if path.suffix.lower() == ".jsonl":
            with draft.open("w", _BUFFER_BYTES, encoding="utf-8") as file:
                yield lambda source, outputs: _write_line(file, source, outputs, ranking)
        elif path.suffix.lower() == ".parquet":
            with contextlib.closing(ParquetRows(draft)) as rows:
                yield lambda source, outputs: rows.add(_row(source, outputs, ranking))
        else:
            with contextlib.closing(_Archive(draft.parent, ranking)) as archive:
                yield archive.add
            archive.save(draft)


def _write_line(file: TextIO, source: Source, outputs: Any, ranking: Ranking | None) -> None:
    line: dict[str, Any] = {name: value for name, value in source._asdict().items() if value is not None}
    if ranking:
        best = {name: arrays.json_values(values) for name, values in ranking.best(outputs).items()}
        line["top"] = [dict(zip(best, entry, strict=True)) for entry in zip(*best.values(), strict=True)]
    else:
        line["transform"] = vars(outputs.transforms[0])
        line["outputs"] = {name: arrays.json_values(array) for name, array in outputs.items()}
    print(json.dumps(line), file=file)


def _row(source: Source, outputs: Any, ranking: Ranking | None) -> dict[str, Any]:
    # Parquet's text is UTF-8, which a file's name need not be.
    file = os.fsencode(source.file).decode(errors="backslashreplace")
    row = {"source/file": file, "source/frame": source.frame or 0}
    if ranking:
        return row | ranking.best(outputs)
    row["source/transform"] = np.array(_transform_fields(outputs), np.int64)
    return row | outputs


def _transform_fields(outputs: Any) -> tuple[int, ...]:
    return tuple(vars(outputs.transforms[0]).values())  # dataclasses.astuple would copy each, slowly


class _Archive:
    """Outputs wait in files, since together they may not fit in memory."""

    def __init__(self, folder: Path, ranking: Ranking | None) -> None:
        self._folder, self._ranking = folder, ranking
        self._sources: list[Source] = []
        self._transforms: list[tuple[int, ...]] = []
        self._shapes: dict[str, list[tuple[int, ...]]] = {}
        self._dtypes: dict[str, np.dtype] = {}
        self._files: list[BinaryIO] = []

    def add(self, source: Source, outputs: Any) -> None:
        self._sources.append(source)
        self._transforms.append(_transform_fields(outputs))
        if self._ranking:
            outputs = {name: array[None] for name, array in self._ranking.best(outputs).items() if name != "label"}
        for place, (name, array) in enumerate(outputs.items()):
            self._shapes.setdefault(name, []).append(array.shape)
            self._dtypes[name] = array.dtype
            if place == len(self._files):
                self._files.append((self._folder / str(place)).open("wb", _BUFFER_BYTES))
            self._files[place].write(array.tobytes())

    def close(self) -> None:
        for file in self._files:
            file.close()

    def save(self, path: Path) -> None:
        members = {
            "source/file": np.array([source.file for source in self._sources], str),
            "source/frame": np.array([source.frame or 0 for source in self._sources], np.int64),
            "source/transform": np.array(self._transforms, np.int64),
        }
        for place, (name, shapes) in enumerate(self._shapes.items()):
            file, dtype = self._folder / str(place), self._dtypes[name]
            values = np.memmap(file, dtype, "r") if file.stat().st_size else np.empty(0, dtype)
            if set(shapes) == {(1, *shapes[0][1:])}:
                members[name] = values.reshape(len(shapes), *shapes[0][1:])
            else:
                parts = np.split(values, np.cumsum(list(map(math.prod, shapes[:-1])), dtype=np.int64))
                members |= {f"{name}/{n}": part.reshape(shapes[n]) for n, part in enumerate(parts)}
        if self._ranking and self._ranking.labels and "class" in members:
            members["label"] = np.array(self._ranking.labels)[members["class"]]
        arrays.write_archive(path, members)
