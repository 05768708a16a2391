"""Single samples in an order that their content decides, so that the caller's order and batches change nothing."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
import xxhash

from tensorkiln.errors import InputError
from tensorkiln.plan.signature import TensorInfo
from tensorkiln.quantize.recording import UNNAMED, Arrays, Spool, Stored, digest
from tensorkiln.runtime.tensors import host_array, in_order

log = logging.getLogger(__name__)

_MOST_HELD_ASIDE = 32
_HELD_ASIDE_ONE_IN = 5
# Every activation of a batch is in memory at once, so batches are small.
_BATCH_ELEMENTS = 2**20
_LARGEST_BATCH = 8

Sample = dict[str, Stored]


class Samples:
    def __init__(self, batches: Iterable[Arrays], inputs: Sequence[ir.Value], batch_size: int | None) -> None:
        self._inputs = inputs
        self._batch_size = batch_size
        self._spool = Spool()
        self._model_batch = _batch_of(inputs)
        keyed = [
            (digest(sample), {name: self._spool.write(array) for name, array in sample.items()})
            for sample in self._regrouped(row for batch in batches for row in self._rows(self._checked(batch)))
        ]
        if not keyed:
            raise InputError("The calibration data holds no samples: its batches are empty.")
        keyed.sort(key=lambda entry: entry[0])
        if len(keyed) > 1 and keyed[0][0] == keyed[-1][0]:
            log.warning("All %d calibration samples are the same, so ranges and checks hold only for it.", len(keyed))
        self.all = [sample for _, sample in keyed]
        self.fingerprint = xxhash.xxh3_128_hexdigest("".join(key for key, _ in keyed).encode())

    def split(self) -> tuple[list[Sample], list[Sample]]:
        """Those to calibrate on, and those to check on. A lone sample has to serve as both."""
        count = min(_MOST_HELD_ASIDE, math.ceil(len(self.all) / _HELD_ASIDE_ONE_IN))
        return self.all[count:] or self.all, self.all[:count]

    def batches(self, samples: Sequence[Sample]) -> Iterator[Arrays]:
        for _, group in itertools.groupby(sorted(samples, key=_shapes), _shapes):
            alike = list(group)
            size = self._size_for(alike[0])
            for start in range(0, len(alike), size):
                yield _joined([self._read(sample) for sample in alike[start : start + size]])

    def count_in(self, batch: Arrays) -> int:
        return min(map(len, batch.values())) if self._model_batch is None else 1

    def bounds(self) -> dict[str, tuple[list[int], list[int]]]:
        """For each input, the smallest and the largest shape of any batch."""
        found = {}
        for name in self.all[0]:
            shapes = np.array([sample[name].shape for sample in self.all], np.int64)
            low, high = shapes.min(0).tolist(), shapes.max(0).tolist()
            if self._model_batch is None:
                high[0] = max(map(self._size_for, self.all))
            found[name] = low, high
        return found

    def close(self) -> None:
        self._spool.close()

    def _read(self, sample: Sample) -> Arrays:
        return {name: self._spool.read(stored) for name, stored in sample.items()}

    def _size_for(self, sample: Sample) -> int:
        if self._model_batch is not None or any(shape[0] != 1 for shape in _shapes(sample)):
            return 1
        elements = sum(map(math.prod, _shapes(sample)))
        return self._batch_size or max(1, min(_LARGEST_BATCH, _BATCH_ELEMENTS // max(elements, 1)))

    def _checked(self, batch: Arrays) -> Arrays:
        names = tuple(value.name or "" for value in self._inputs)
        if UNNAMED in batch and len(names) > 1:
            raise InputError(f"Expected each calibration batch as a dict with the inputs {list(names)}.")
        given = [batch[UNNAMED]] if UNNAMED in batch else in_order(batch, names, "calibration inputs")
        return dict(zip(names, map(self._fitted, given, self._inputs), strict=True))

    def _fitted(self, array: np.ndarray, value: ir.Value) -> np.ndarray:
        dtype = (value.dtype or ir.DataType.FLOAT).numpy()
        if array.dtype.kind == "f" and dtype.kind not in "iub":
            array = array.astype(dtype, copy=False)  # digits that the model drops change no range
        array = host_array(array, TensorInfo(value.name or "", dtype, (), ()))
        if value.shape is None:
            return array
        declared = _declared(value)
        if self._model_batch != 0:
            array = array[None] if array.ndim == len(declared) - 1 else array
            declared[0] = None
        if array.ndim != len(declared) or any(n not in (None, m) for n, m in zip(declared, array.shape, strict=True)):
            raise InputError(f"Input '{value.name}' has the shape {value.shape}, but its samples have {array.shape}.")
        return array

    def _rows(self, batch: Arrays) -> list[Arrays]:
        counts = {len(array) for array in batch.values()} if self._model_batch != 0 else set()
        if len(counts) != 1:
            return [batch]
        return [{name: array[row : row + 1] for name, array in batch.items()} for row in range(counts.pop())]

    def _regrouped(self, rows: Iterator[Arrays]) -> Iterator[Arrays]:
        """A model with a fixed batch takes whole batches only, so the last is filled with repeats."""
        size = self._model_batch or 1
        waiting: dict[object, list[Arrays]] = {}
        for row in rows:
            key = tuple(array.shape for array in row.values())
            waiting.setdefault(key, []).append(row)
            if len(waiting[key]) == size:
                yield _joined(waiting.pop(key))
        for group in waiting.values():
            yield _joined(list(itertools.islice(itertools.cycle(group), size)))


def _batch_of(inputs: Sequence[ir.Value]) -> int | None:
    """The model's own batch size, or None if it is open. 0 means that the first axis does not count samples."""
    shapes = [list(value.shape or ()) for value in inputs]
    if not all(shapes) or max(map(len, shapes), default=0) < 2:
        return 0
    leading = {_declared(value)[0] for value in inputs}
    names = {str(shape[0]) for shape in shapes if not isinstance(shape[0], int)} - {"None", "?"}
    # Such as the nodes of a graph, which also size its adjacency matrix.
    recurs = any(str(size) in names for shape in shapes for size in shape[1:])
    return 0 if recurs or len(leading) > 1 else leading.pop()


def _declared(value: ir.Value) -> list[int | None]:
    return [size if isinstance(size, int) and size >= 0 else None for size in value.shape or ()]


def _shapes(sample: Sample) -> list[tuple[int, ...]]:
    return [stored.shape for stored in sample.values()]


def _joined(rows: Sequence[Arrays]) -> Arrays:
    return rows[0] if len(rows) == 1 else {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
