"""TensorRT's calibrator classes, as a source of data for `tk.Calibration`."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln as tk
from tensorkiln.trt.context import address_of
from tensorkiln.trt.enums import CalibrationAlgoType, Choice
from tensorkiln.trt.translation import ADDED, UNNAMED

log = logging.getLogger(__name__)

Inputs = Mapping[str, tuple[Sequence[int], np.dtype]]


class IInt8Calibrator:
    _algorithm = CalibrationAlgoType.ENTROPY_CALIBRATION_2

    def get_algorithm(self) -> Choice:
        return self._algorithm

    def get_batch_size(self) -> int:
        return 1

    def get_batch(self, names: list[str]) -> Sequence[int] | None:
        """The device's address of each input, or None at the end."""
        return None

    def read_calibration_cache(self) -> Any:
        return None

    def write_calibration_cache(self, cache: memoryview) -> None:
        pass


class IInt8EntropyCalibrator2(IInt8Calibrator):
    pass


class IInt8EntropyCalibrator(IInt8Calibrator):
    _algorithm = CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8MinMaxCalibrator(IInt8Calibrator):
    _algorithm = CalibrationAlgoType.MINMAX_CALIBRATION


class IInt8LegacyCalibrator(IInt8Calibrator):
    _algorithm = CalibrationAlgoType.LEGACY_CALIBRATION

    def get_quantile(self) -> float:
        return 0.9999


def build_calibrated(
    build: Callable[[tk.Calibration], tk.Engine],
    calibrator: IInt8Calibrator,
    inputs: Inputs,
    ranges: Mapping[str, float] | None,
    device: str,
    is_parsed: bool,
) -> tk.Engine:
    """As in TensorRT, a calibrator that has a cache is asked for no batches, unless we made it for other weights."""
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        path = Path(folder, "calibration.cache")
        # A calibrator keeps only the cache's bytes, so they must hold the fingerprint and the guard's choices too.
        settings = {"cache": path, "single_file": True, "ranges": ranges, **_method(calibrator)}
        if cached := calibrator.read_calibration_cache():
            text = cached.encode() if isinstance(cached, str) else bytes(cached)
            # Layers that a script adds one by one have the numbers that TensorRT gave them.
            path.write_bytes(text if is_parsed else text.replace(UNNAMED.encode(), ADDED.encode()))
            try:
                return build(tk.Calibration(**settings))
            except tk.StaleCacheError:
                log.warning("Calibrating again: the calibrator's cache was made for other weights or layers.")
                path.unlink()
        engine = build(tk.Calibration(_batches(calibrator, inputs, device), **settings))
        if path.exists():
            calibrator.write_calibration_cache(memoryview(path.read_bytes()))
        return engine


def _method(calibrator: Any) -> dict[str, Any]:
    algorithm = calibrator.get_algorithm()
    if algorithm is CalibrationAlgoType.LEGACY_CALIBRATION:
        return {"method": "percentile", "percentile": 100 * calibrator.get_quantile()}
    return {"method": "minmax" if algorithm is CalibrationAlgoType.MINMAX_CALIBRATION else "entropy"}


def _batches(calibrator: IInt8Calibrator, inputs: Inputs, device: str) -> Iterator[dict[str, np.ndarray]]:
    if not (addresses := calibrator.get_batch(list(inputs))):
        raise tk.InputError("The calibrator has no cache for this network, and its get_batch gave no batch.")
    while addresses:
        if len(addresses) != len(inputs):
            raise tk.InputError(f"get_batch must give an address for each of {list(inputs)}, but gave {addresses}.")
        # TensorRT calibrates in FP32, so that is what calibrators hold for a 16-bit input.
        yield {
            name: tk.read_memory(address_of(at), shape, dtype if dtype.kind in "iub" else "f4", device).astype(dtype)
            for at, (name, (shape, dtype)) in zip(addresses, inputs.items(), strict=True)
        }
        addresses = calibrator.get_batch(list(inputs))
