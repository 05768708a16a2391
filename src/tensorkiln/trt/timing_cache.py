"""TensorKiln's timing cache file, held in memory."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorkiln.trt.base import Strict
from tensorkiln.trt.logger import ILogger
from tensorkiln.trt.values import IHostMemory


class ITimingCache(Strict):
    def __init__(self, serialized: bytes, logger: ILogger) -> None:
        self._content = _parse(serialized)
        if serialized and not self._content:
            logger.log(ILogger.WARNING, "The timing cache was not made by TensorKiln, so it starts anew.")

    def serialize(self) -> IHostMemory:
        return IHostMemory(json.dumps(self._content).encode() if self._content else b"")

    def combine(self, input_cache: ITimingCache, ignore_mismatch: bool) -> bool:
        """Timings are filed by GPU, so any two caches fit together."""
        ours, theirs = self._content, input_cache._content
        if ours and theirs and ours["version"] == theirs["version"]:
            self._content = ours | {"timings": theirs["timings"] | ours["timings"]}
        else:
            self._content = ours or theirs
        return True

    def reset(self) -> bool:
        self._content = {}
        return True

    @contextlib.contextmanager
    def _as_file(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
            path = Path(folder, "timings.json")
            path.write_bytes(self.serialize())
            yield path
            self._content = _parse(path.read_bytes())


def _parse(serialized: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        match content := json.loads(serialized):
            case {"format": "tensorkiln-timings", "version": _, "timings": dict()}:
                return content
    return {}
