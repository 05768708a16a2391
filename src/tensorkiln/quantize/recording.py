"""Calibration data, read once into a temporary file that can be read many times."""

from __future__ import annotations

import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tensorkiln.errors import InputError
from tensorkiln.plan.images import ImagePort
from tensorkiln.vision.files import image_files, read_bytes
from tensorkiln.vision.host import all_pictures, to_tensor

Arrays = dict[str, np.ndarray]

# What a lone array is filed under until the model's input is known. ONNX allows no tensor this name.
UNNAMED = ""
_ARRAY_ENDINGS = (".npy", ".npz")
_ENCODED = np.dtype("S1")  # marks the bytes of an image file
_IN_MEMORY_BYTES = 2**26


@dataclass(frozen=True)
class Stored:
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Spool:
    """Arrays in a file without a name, which vanishes with this object."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115

    def write(self, array: np.ndarray) -> Stored:
        try:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(array.tobytes())
        except OSError as error:
            raise InputError(f"Calibration data can't be kept in {tempfile.gettempdir()}: {error.strerror}.") from error
        return Stored(offset, array.shape, array.dtype)

    def read(self, stored: Stored) -> np.ndarray:
        self._file.seek(stored.offset)
        nbytes = int(np.prod(stored.shape)) * stored.dtype.itemsize
        return np.frombuffer(self._file.read(nbytes), stored.dtype).reshape(stored.shape)

    def close(self) -> None:
        self._file.close()


def digest(arrays: Arrays) -> str:
    hashed = xxhash.xxh3_128()
    for name, array in sorted(arrays.items()):
        hashed.update(ascii((name, array.dtype.name, array.shape)).encode())
        hashed.update(array.tobytes())
    return hashed.hexdigest()


class Recording:
    """Batches as the caller gave them. The model need not be known, so a cached engine is found without parsing it."""

    def __init__(self, data: Any, takes_images: bool) -> None:
        self._spool = Spool()
        self._batches: list[dict[str, Stored | Path]] = []
        digests: list[str] = []
        for batch in _batches(data, takes_images):
            given = batch if isinstance(batch, Mapping) else {UNNAMED: batch}
            files = {name: Path(value) for name, value in given.items() if isinstance(value, str | os.PathLike)}
            arrays = {name: _as_array(value, name, len(digests), takes_images) for name, value in given.items()}
            digests.append(digest(arrays))
            self._batches.append({name: files.get(name) or self._spool.write(arrays[name]) for name in given})
        if not digests:
            raise InputError("The calibration data holds no samples. A generator can be read only once.")
        self.fingerprint = xxhash.xxh3_128_hexdigest("".join(sorted(digests)).encode())

    def tensors(self, images: Sequence[ImagePort]) -> Iterator[Arrays]:
        """The batches, with images turned into the model's inputs as its engine will."""
        ports = {port.name: port for port in images} | dict(zip([UNNAMED], images, strict=False))
        for batch in self._batches:
            yield {name: self._tensor(entry, name, ports.get(name)) for name, entry in batch.items()}

    def close(self) -> None:
        self._spool.close()

    def _tensor(self, entry: Stored | Path, name: str, port: ImagePort | None) -> np.ndarray:
        if isinstance(entry, Path):
            image: Any = entry
        elif entry.dtype == _ENCODED:
            image = self._spool.read(entry).tobytes()
        elif port is None or entry.dtype != np.uint8:
            return self._spool.read(entry)
        else:
            image = self._spool.read(entry)
        if port is None:
            raise InputError(f"The calibration data has an image for '{name}', which preprocess= does not name.")
        pictures = all_pictures(image, port)
        return to_tensor(pictures, port, len(pictures))


def _batches(data: Any, takes_images: bool) -> Iterable[Any]:
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if not path.exists():
            raise InputError(f"The calibration data '{data}' does not exist.")
        if takes_images and path.suffix.lower() not in _ARRAY_ENDINGS:
            return image_files(path) if path.is_dir() else [path]
        files = [path] if path.is_file() else sorted(path.glob("[!.]*"))
        if not (files := [file for file in files if file.suffix.lower() in _ARRAY_ENDINGS]):
            raise InputError(
                f"The calibration data '{data}' has no .npy or .npz files. For images, the build needs preprocess=."
            )
        return map(_load, files)
    if isinstance(data, Mapping | bytes) or hasattr(data, "shape"):
        return [data]
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise InputError(f"Expected calibration data as a folder or an iterable of inputs, but got {data!r}.")
    return data


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            arrays = {UNNAMED: content} if isinstance(content, np.ndarray) else dict(content)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"The calibration file '{path}' can't be read as arrays of numbers: {error}") from error
    return arrays["arr_0"] if list(arrays) == ["arr_0"] else arrays


def _as_array(value: Any, name: str, number: int, takes_images: bool) -> np.ndarray:
    what = f"'{name}' in calibration batch {number}" if name else f"calibration batch {number}"
    if isinstance(value, str | os.PathLike | bytes):
        if not takes_images:
            raise InputError(f"Expected an array as {what}. For image files, the build needs preprocess=.")
        return np.frombuffer(value if isinstance(value, bytes) else read_bytes(value), _ENCODED)
    try:
        array = np.asarray(_on_host(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected an array, or a dict of arrays by input, as {what}: {error}") from error
    if array.dtype.kind in "OUS":
        raise InputError(f"Expected an array, or a dict of arrays by input, as {what}, but got {type(value).__name__}.")
    if np.isnan(array).any():  # infinity may be an attention mask, which no layer reads
        raise InputError(f"There is NaN in {what}, which no range can hold.")
    return array


def _on_host(value: Any) -> Any:
    if hasattr(value, "detach"):  # PyTorch
        return (value.float() if value.is_floating_point() else value).detach().cpu()
    if hasattr(value, "__cuda_array_interface__"):
        return value.numpy() if hasattr(value, "numpy") else value.get()
    return value
