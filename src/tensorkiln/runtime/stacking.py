"""Joins items along their first axis, and shares the outputs out again."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensorkiln.runtime.backend import Outputs
from tensorkiln.runtime.images import ImageOutputs, with_transforms

# By input: an array, or a list of pictures.
Loaded = dict[str, Any]
_DLPACK_HOST_DEVICES = (1, 3)  # plain and pinned
_ON_HOST = (str, np.ndarray, bytes, os.PathLike)


def is_on_gpu(item: Any) -> bool:
    if isinstance(item, _ON_HOST):
        return False
    if isinstance(item, Mapping | list | tuple):
        return any(map(is_on_gpu, item.values() if isinstance(item, Mapping) else item))
    if hasattr(item, "__dlpack_device__"):
        return item.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES
    return hasattr(item, "__cuda_array_interface__") or hasattr(item, "cudaPtr")


def copied(item: Any) -> Any:
    """`item`, sharing no memory that its source could change."""
    if isinstance(item, Mapping):
        return {name: copied(value) for name, value in item.items()}
    if type(item) in (list, tuple):
        return list(map(copied, item))
    if isinstance(item, bytearray | memoryview):
        return bytes(item)
    if isinstance(item, np.ndarray):
        return item.copy("K")
    if hasattr(item, "getbands"):  # Pillow's
        with suppress(OSError, ValueError):  # a broken one fails again in its turn
            return item.copy()
    return item.clone() if hasattr(item, "clone") else item


def groups(items: Sequence[Loaded], most_rows: int) -> Iterator[list[Loaded]]:
    """Runs of items that fit in one batch."""
    group: list[Loaded] = []
    group_kind, group_rows = None, 0
    for item in items:
        kind, rows = _kind(item), row_count(item)
        if group and (kind is None or kind != group_kind or group_rows + rows > most_rows):
            yield group
            group, group_rows = [], 0
        group.append(item)
        group_kind, group_rows = kind, group_rows + rows
    if group:
        yield group


def stacked(group: Sequence[Loaded]) -> Loaded:
    return {
        name: [x for item in group for x in item[name]]
        if type(first) is list
        else np.concatenate([item[name] for item in group])
        for name, first in group[0].items()
    }


def shared_out(outputs: Outputs, counts: Iterable[int]) -> list[Outputs]:
    """The outputs of items that have these numbers of rows."""
    spans = list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(counts, initial=0))))

    def split(whole: Mapping[str, Any]) -> list[dict[str, Any]]:
        parts: list[dict[str, Any]] = [{} for _ in spans]
        for name, value in whole.items():
            for part, span in zip(parts, spans, strict=True):
                part[name] = value[span]
        return parts

    if isinstance(outputs, ImageOutputs):
        return list(map(with_transforms, split(outputs), split(outputs.transforms_by_input)))
    return split(outputs)


def row_count(item: Loaded) -> int:
    """0 unless all its inputs have the same number."""
    counts = {len(value) if type(value) is list or value.ndim else 0 for value in item.values()}
    return counts.pop() if len(counts) == 1 else 0


def _kind(item: Loaded) -> list[Any] | None:
    return [value.shape[1:] for value in item.values() if type(value) is not list] if row_count(item) else None
