"""Tensors in .npy and .npz files."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tensorkiln as tk
from tensorkiln.cli.drafts import draft_of

InputFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUTS",
        help="NAME=FILE.npy for each input, or a .npz of them by name. A model's only input needs no name. "
        "For `run` with an engine that takes images: images, folders of them and videos.",
        show_default=False,
    ),
]

# What a lone array is filed under until the model's input is known. ONNX allows no tensor this name.
_UNNAMED = ""
_IMAGE_HINT = "Image files are for `run`, with an engine that was built with --preprocess."


def read_arrays(arguments: Sequence[str]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for argument in arguments:
        name, path = _split(argument)
        for key, array in _read(path, name).items():
            if key in arrays:
                raise tk.InputError(f"Input '{key}' is given twice." if key else "Name each input: NAME=FILE.npy.")
            arrays[key] = array
    return arrays


def as_inputs(arrays: Mapping[str, np.ndarray], dtypes: Mapping[str, np.dtype | None]) -> dict[str, np.ndarray]:
    """`arrays` under the names of a model's inputs, whose types are `dtypes`."""
    if _UNNAMED in arrays:
        if len(arrays) > 1 or len(dtypes) != 1:
            raise tk.InputError(f"Name each input, as NAME=FILE.npy. The model takes {', '.join(map(repr, dtypes))}.")
        arrays = dict(zip(dtypes, arrays.values(), strict=True))
    return {
        name: array.astype(dtypes[name]) if array.dtype == np.float32 and _is_exotic(dtypes.get(name)) else array
        for name, array in arrays.items()
    }


def _is_exotic(dtype: np.dtype | None) -> bool:
    """NumPy's files can't hold bfloat16 and its like, so those travel as float32."""
    return dtype is not None and dtype.type.__module__ != "numpy"


def _split(argument: str) -> tuple[str, Path]:
    """Both a name and a path may hold "=", so the split is where a file is left."""
    cuts = [("", argument), *((argument[:i], argument[i + 1 :]) for i, sign in enumerate(argument) if sign == "=")]
    name, path = next((cut for cut in cuts if Path(cut[1]).expanduser().exists()), cuts[:2][-1])
    return name, Path(path).expanduser()


def _read(path: Path, name: str) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            arrays = {name: content} if isinstance(content, np.ndarray) else dict(content)
    except IsADirectoryError as error:
        raise tk.InputError(f"The input '{path}' is a folder. {_IMAGE_HINT}") from error
    except OSError as error:
        raise tk.InputError(f"Can't read the input '{path}': {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise tk.InputError(
            f"Expected a .npy or .npz file of numbers, but '{path}' is not one, or is cut. {_IMAGE_HINT}"
        ) from error
    if name and len(arrays) > 1:
        raise tk.InputError(f"Expected one array for '{name}', but '{path}' holds {', '.join(map(repr, arrays))}.")
    if arrays and (name or list(arrays) == ["arr_0"]):  # np.savez's name for an array that has none
        return {name: arrays.popitem()[1]}
    return arrays


def json_values(array: np.ndarray) -> Any:
    """Nested lists, with None for NaN and infinities, which JSON lacks."""
    if array.dtype.kind == "U" or np.isfinite(array).all():
        return array.tolist()
    return np.where(np.isfinite(array), array.astype(object), None).tolist()  # type: ignore[call-overload]


def check_destination(path: Path, names: Sequence[str]) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise tk.InputError(f"Expected an output file that ends in .npy or .npz, but got '{path}'.")
    if path.suffix.lower() == ".npy" and len(names) > 1:
        raise tk.InputError(f"A .npy file holds one array, but the outputs are {', '.join(names)}. Use a .npz file.")


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with draft_of(path) as draft:
        if path.suffix.lower() == ".npy":
            with draft.open("wb") as file:
                np.save(file, _plain(*arrays.values()))
        else:
            write_archive(draft, arrays)


def write_archive(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez takes names as keywords, and so mistakes a tensor called "file" for its own.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _plain(array))


def _plain(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if _is_exotic(array.dtype) else array
