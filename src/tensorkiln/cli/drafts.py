"""Output files, which get their names only once they are whole."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensorkiln as tk


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A path to write in its place, in a folder that also has room for scratch files."""
    destination = path.resolve()  # a link stays a link
    if destination.exists() and not destination.is_file():
        raise tk.InputError(f"Can't write the outputs to '{path}': it is no plain file.")
    try:
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".tensorkiln-") as folder:
            yield (draft := Path(folder, "draft"))
            if destination.exists():
                shutil.copymode(destination, draft)  # a private file stays private
            draft.replace(destination)
    except OSError as error:
        raise tk.InputError(f"Can't write the outputs to '{path}': {error.strerror or error}.") from error
