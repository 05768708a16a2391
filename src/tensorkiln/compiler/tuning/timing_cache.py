"""Remembers which tactic won, so that later builds time nothing again."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from filelock import FileLock

from tensorkiln.errors import InputError
from tensorkiln.plan.files import write_atomically

log = logging.getLogger(__name__)

_FORMAT, _VERSION = "tensorkiln-timings", 1
_MOST_ENTRIES = 50_000

Times = dict[str, float | None]  # microseconds by tactic; None for one that can't be used


class TimingCache:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._known = self._read()
        self._new: dict[str, Times] = {}

    def get(self, key: str) -> Times:
        return self._known.get(key, {})

    def put(self, key: str, times: Times) -> None:
        self._known[key] = self._new[key] = times

    def save(self) -> None:
        """Merges with what other builds have saved meanwhile."""
        if self._path is None or not self._new:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self._path}.lock"):
                entries = list((self._read() | self._new).items())[-_MOST_ENTRIES:]
                text = json.dumps({"format": _FORMAT, "version": _VERSION, "timings": dict(entries)})
                write_atomically(self._path, [text.encode()])
        except OSError as error:
            log.warning("The timing cache %s was not saved: %s", self._path, error)

    def _read(self) -> dict[str, Times]:
        try:
            text = self._path.read_bytes() if self._path and self._path.exists() else b""
        except OSError as error:
            raise InputError(f"The timing cache {self._path} can't be read: {error.strerror}.") from None
        if not text:
            return {}
        if _FORMAT.encode() not in text[:256]:  # so it must not be overwritten either
            raise InputError(f"Expected a TensorKiln timing cache at {self._path}, but it is another kind of file.")
        try:
            content = json.loads(text)
            timings = content["timings"].items() if content["version"] == _VERSION else ()
            return {
                key: {name: None if us is None else float(us) for name, us in times.items()} for key, times in timings
            }
        except (ValueError, KeyError, TypeError, AttributeError):
            log.warning("The timing cache %s is damaged, and starts anew.", self._path)
            return {}
