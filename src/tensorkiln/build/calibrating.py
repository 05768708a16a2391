"""`calibration=`, read as far as it can be without the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.quantize.cache_file import cache_fingerprint
from tensorkiln.quantize.calibration import EIGHT_BIT, Calibration
from tensorkiln.quantize.recording import Recording


@dataclass(frozen=True)
class Calibrating:
    settings: Calibration
    recording: Recording | None

    def __repr__(self) -> str:
        """Part of the engine's key. It shows the cache as it is now, since a build may write it."""
        path = self.settings.cache_path
        return repr((self.settings, self.recording and self.recording.fingerprint, path and cache_fingerprint(path)))


@contextmanager
def read_calibration(given: Any, precision: str | None, takes_images: bool) -> Iterator[Calibrating | None]:
    if given is None:
        yield None
        return
    if precision not in EIGHT_BIT:
        raise InputError(f"Calibration goes with the precision 'int8' or 'fp8', but the precision is {precision!r}.")
    settings = given if isinstance(given, Calibration) else Calibration(given)
    recording = None if settings.data is None else Recording(settings.data, takes_images)
    try:
        yield Calibrating(settings, recording)
    finally:
        if recording:
            recording.close()
