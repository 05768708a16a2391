"""The folder of engines that were built before."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.errors import EngineFileError, InputError
from tensorkiln.network.files import PathLike

if TYPE_CHECKING:
    from tensorkiln.runtime.engine import Engine

log = logging.getLogger(__name__)

DEFAULT_LIMIT_GB = 10
_ENGINE_NAME = re.compile(r"[0-9a-f]{32}\.engine")
_LEFTOVER_NAME = re.compile(r"[0-9a-f]{32}\.lock|\.tensorkiln-\w+\.tmp")
_LEFTOVER_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Entry:
    path: Path
    nbytes: int
    last_used: float  # seconds since the epoch


class Cache:
    """Engines by key, and the timing cache. Any number of processes may share one."""

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder = Path(folder or os.environ.get("TENSORKILN_CACHE") or _user_cache_folder()).expanduser()
        self.limit_bytes = _limit_bytes()
        self.timings = self.folder / "timings.json"
        self._engines = self.folder / "engines"

    def entries(self) -> list[Entry]:
        """The cached engines, the last used first."""
        found = [entry for entry in self._files() if _ENGINE_NAME.fullmatch(entry.path.name)]
        return sorted(found, key=lambda entry: -entry.last_used)

    def clear(self) -> None:
        """Remove the engines and timings. Other files in the folder stay."""
        try:
            for path in (*(entry.path for entry in self.entries()), *self._leftovers(), self.timings):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise EngineFileError(f"Can't clear the cache '{self.folder}': {error.strerror}.") from error

    def is_writable(self) -> bool:
        with contextlib.suppress(OSError):
            self._create()
        return self.folder.is_dir() and os.access(self.folder, os.W_OK)

    def usable_timings(self) -> Path | None:
        """A timing file that can't be used costs time, and never the build."""
        from tensorkiln.compiler.tuning.timing_cache import TimingCache

        try:
            TimingCache(self.timings)
        except InputError as error:
            log.warning("%s Timings are not kept until it is removed, as by `tensorkiln cache clear`.", error)
            return None
        return self.timings if self.is_writable() else None

    def find(self, key: str, load: Callable[[Path], Engine]) -> Engine | None:
        path = self._path(key)
        if not os.access(path, os.R_OK):
            return None
        try:
            engine = load(path)
        except EngineFileError as error:
            log.warning("Building again, since the cached engine is unusable. %s", error)
            with contextlib.suppress(OSError):
                path.unlink()
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        log.info("Loaded the cached engine %s", path)
        return engine

    @contextlib.contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Let one process at a time build `key`. That only saves work: writes are atomic without it."""
        from filelock import FileLock

        path = self._path(key).with_suffix(".lock")
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                self._create()
                stack.enter_context(FileLock(path))
            yield

    def store(self, key: str, engine: Engine) -> None:
        try:
            self._create()
            engine.save(self._path(key))
            self._trim()
        except (OSError, EngineFileError) as error:
            log.warning("The engine was not cached in '%s'. %s", self.folder, error)

    def _create(self) -> None:
        # Engines hold weights, which other users may have no right to read.
        self._engines.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _path(self, key: str) -> Path:
        return self._engines / f"{key}.engine"

    def _files(self) -> Iterator[Entry]:
        with contextlib.suppress(OSError):
            for path in self._engines.iterdir():
                with contextlib.suppress(FileNotFoundError):  # another process may remove it meanwhile
                    status = path.stat()
                    yield Entry(path, status.st_size, status.st_mtime)

    def _leftovers(self) -> list[Path]:
        """Old locks, and the temporary files of processes that were killed."""
        old = (entry.path for entry in self._files() if entry.last_used < time.time() - _LEFTOVER_SECONDS)
        return [path for path in old if _LEFTOVER_NAME.fullmatch(path.name)]

    def _trim(self) -> None:
        kept = 0
        for entry in self.entries():
            if kept + entry.nbytes <= self.limit_bytes:
                kept += entry.nbytes
            else:
                log.info("Removing %s, to keep the cache under TENSORKILN_CACHE_GB.", entry.path)
                entry.path.unlink(missing_ok=True)
        for path in self._leftovers():
            path.unlink(missing_ok=True)


def _user_cache_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("tensorkiln", appauthor=False)


def _limit_bytes() -> int:
    text = os.environ.get("TENSORKILN_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        raise InputError(f"Expected TENSORKILN_CACHE_GB to be a number of gigabytes, but got {text!r}.")
    return int(float(text) * 1e9)
