"""Rows of arrays as a Parquet file, written in groups."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln as tk

_GROUP_BYTES = 1 << 25
_GROUP_ROWS = 1 << 14


class ParquetRows:
    def __init__(self, path: Path) -> None:
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise tk.InputError("Parquet needs pyarrow. Install it with: pip install 'tensorkiln[ray]'") from error
        self._arrow, self._path = pyarrow, path
        self._writer: Any = None
        self._rows: list[dict[str, Any]] = []
        self._bytes = 0

    def add(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        self._bytes += sum(getattr(value, "nbytes", 0) for value in row.values())
        if self._bytes >= _GROUP_BYTES or len(self._rows) >= _GROUP_ROWS:
            self._flush()

    def close(self) -> None:
        if self._rows or self._writer is None:
            self._flush()
        self._writer.close()

    def _flush(self) -> None:
        rows, self._rows, self._bytes = self._rows, [], 0
        table = self._arrow.table({name: self._column([row[name] for row in rows]) for name in (*rows, {})[0]})
        self._writer = self._writer or self._arrow.parquet.ParquetWriter(self._path, table.schema)
        self._writer.write_table(table)

    def _column(self, values: list[Any]) -> Any:
        """An array is a list for each axis, so that its shape may differ from row to row."""
        if not isinstance(values[0], np.ndarray):
            return self._arrow.array(values)
        flat = np.concatenate([array.ravel() for array in values])
        is_narrow_float = flat.dtype.kind in "fV" and flat.itemsize < 4
        column = self._arrow.array(flat.astype(np.float32) if is_narrow_float else flat)
        for axis in reversed(range(values[0].ndim)):
            lengths = np.repeat([x.shape[axis] for x in values], [math.prod(x.shape[:axis]) for x in values])
            column = self._arrow.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), column)
        return column
