"""Writing files so that nobody ever sees half of one."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], chunks: Iterable[bytes | memoryview]) -> None:
    """Replace `path` with the chunks. After any failure, the old file is unharmed."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device is written to, and never replaced
        with Path(path).open("wb") as file:
            file.writelines(chunks)
        return
    destination = Path(path).resolve()
    temporary = destination.with_name(f".tensorkiln-{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            if destination.is_file():
                temporary.chmod(destination.stat().st_mode)  # a private file stays private
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(destination)
    finally:
        temporary.unlink(missing_ok=True)
