"""From a file and flags to an engine."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import tensorkiln as tk
from tensorkiln.cli.display import progress_bars
from tensorkiln.cli.preprocess import PREPROCESS_HELP, parse_preprocess

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file, or a Caffe .prototxt or .caffemodel.")]
ModelOrEngine = Annotated[Path, typer.Argument(metavar="MODEL", help="An engine, or a model to build one from.")]

_SHAPE_HELP = (
    "A size or shape, or MIN:OPT:MAX of them, for an input or a dimension: input=8x3x224x224, batch=1:8:64. "
    "A name that comes again starts another profile."
)
_PRECISION_HELP = "fp32, tf32, fp16, bf16, int8 or fp8. Default: the model's types."
_CALIBRATION_HELP = "For 8 bits: typical inputs, as an image folder, or a .npy or .npz file or a folder of them."
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


def _option(help: str, metavar: str) -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False)


@dataclasses.dataclass
class BuildFlags:
    precision: Annotated[str | None, _option(_PRECISION_HELP, "TYPE")] = None
    device: Annotated[str | None, _option("cuda, cuda:N, cpu or emulator. Default: the GPU, if any.", "NAME")] = None
    shape: Annotated[list[str] | None, _option(_SHAPE_HELP, "NAME=SHAPE")] = None
    preprocess: Annotated[list[str] | None, _option(PREPROCESS_HELP, "OPTIONS")] = None
    calibration: Annotated[Path | None, _option(_CALIBRATION_HELP, "PATH")] = None
    calibration_cache: Annotated[Path | None, _option("A calibration cache in TensorRT's format.", "FILE")] = None
    calibration_method: Annotated[str | None, _option("mse (default), entropy, minmax or percentile.", "NAME")] = None
    calibration_tolerance: Annotated[float | None, _option("The largest relative error in 8 bits.", "ERROR")] = None
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Put only the weights in 8 bits.")] = False
    layer_precision: Annotated[list[str] | None, _option("Such as '/head/*=fp32'.", "PATTERN=TYPE")] = None
    plugin: Annotated[list[Path] | None, _option("A Python file that defines plugins. It is run.", "FILE.py")] = None
    workspace: Annotated[str | None, _option("The most scratch memory for a kernel, such as 512M.", "BYTES")] = None
    effort: Annotated[int | None, _option("0 times no kernels, and 3 the most. Default: 2.", "0..3")] = None
    timing_cache: Annotated[Path | None, _option("Where to remember kernel timings.", "FILE")] = None
    cache_dir: Annotated[Path | None, _option("Default: $TENSORKILN_CACHE or your cache folder.", "FOLDER")] = None
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache.")] = False
    weights: Annotated[Path | None, _option("Caffe's weights. Default: named as the prototxt.", "FILE")] = None
    mean: Annotated[str | None, _option("For Caffe: a .binaryproto, or such as 104,117,123.", "MEAN")] = None
    blob: Annotated[list[str] | None, _option("For Caffe: a blob to return. Default: the last.", "NAME")] = None

    def model(self, path: Path) -> Path | tk.Network:
        if path.suffix.lower() in (".prototxt", ".caffemodel") or self.weights:
            prototxt = _sibling(path, ".prototxt") if path.suffix.lower() == ".caffemodel" else path
            weights = self.weights or _sibling(path, ".caffemodel")
            return tk.from_caffe(prototxt, weights, _parse_mean(self.mean), self.blob)
        if self.mean or self.blob:
            raise tk.InputError(f"--mean and --blob apply to Caffe models, but '{path}' is no .prototxt.")
        return path

    def options(self) -> dict[str, Any]:
        """The keywords for `tk.build`."""
        given = {
            "precision": self.precision,
            "device": self.device,
            "shapes": parse_shapes(self.shape) if self.shape else None,
            "preprocess": parse_preprocess(self.preprocess) if self.preprocess else None,
            "calibration": self._calibration(),
            "layer_precisions": dict(_pair(text, "PATTERN=TYPE") for text in self.layer_precision or ()) or None,
            "plugins": self.plugin or None,
            "workspace_bytes": None if self.workspace is None else _parse_bytes(self.workspace),
            "effort": self.effort,
            "timing_cache": self.timing_cache,
        }
        cache_dir = None if self.no_cache else self.cache_dir or tk.Cache().folder
        return {name: value for name, value in given.items() if value is not None} | {"cache_dir": cache_dir}

    def _calibration(self) -> tk.Calibration | None:
        flags: dict[str, Any] = {
            "data": self.calibration,
            "cache": self.calibration_cache,
            "method": self.calibration_method,
            "tolerance": self.calibration_tolerance,
            "weights_only": self.weights_only or None,
        }
        given = {name: value for name, value in flags.items() if value is not None}
        return tk.Calibration(**given) if given else None

    def build(self, path: Path, arch: str | None = None) -> tk.Engine:
        with progress_bars() as progress:
            return tk.build(self.model(path), arch=arch, progress=progress, **self.options())

    def open(self, path: Path, *, takes_shape: bool = False, lazy: bool = False) -> tk.Engine:
        """Load an engine, or build one from a model."""
        if not is_engine(path):
            return self.build(path)
        self.refuse_for_engine(path, *(("device", "shape") if takes_shape else ("device",)))
        return tk.load(path, device=self.device, lazy=lazy)

    def refuse_for_engine(self, path: Path, *allowed: str) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name not in allowed and value != field.default and value != []:
                flag = field.name.replace("_", "-")
                raise tk.InputError(f"--{flag} applies when a model is built, but '{path}' is already an engine.")


def is_engine(path: Path) -> bool:
    if path.suffix.lower() == ".engine":
        return True
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(10)[8:] == b'{"'  # the start of a safetensors header
    except OSError:
        return False  # whatever reads it next says why


def parse_shapes(texts: Sequence[str]) -> list[dict[str, Any]]:
    profiles: list[dict[str, Any]] = [{}]
    for text in texts:
        name, value = _pair(text, "NAME=SHAPE")
        corners = [re.split("[x,]", corner) for corner in value.lower().replace(" ", "").split(":")]
        if len(corners) not in (1, 3) or not all(size.isdecimal() for corner in corners for size in corner):
            raise tk.InputError(f"Expected a shape such as input=1x3x224x224 or batch=1:8:64, but got '{text}'.")
        is_size = all(len(corner) == 1 for corner in corners)
        parsed = [int(corner[0]) if is_size else tuple(map(int, corner)) for corner in corners]
        if name in profiles[-1]:
            profiles.append({})
        profiles[-1][name] = parsed[0] if len(parsed) == 1 else tk.Range(*parsed)
    return profiles


def _sibling(path: Path, suffix: str) -> Path:
    """The other file of a Caffe model."""
    candidates = [path, path.with_suffix(suffix), path.with_suffix(suffix.upper())]
    return next((each for each in candidates if each.suffix.lower() == suffix and each.exists()), candidates[1])


def _parse_mean(text: str | None) -> list[float] | str | None:
    try:
        return None if text is None else [float(number) for number in text.split(",")]
    except ValueError:
        return text


def _pair(text: str, form: str) -> tuple[str, str]:
    # Names may hold any character, and values hold no "=".
    name, _, value = text.rpartition("=")
    if not name:
        raise tk.InputError(f"Expected {form}, but got '{text}'.")
    return name, value


def _parse_bytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]?)i?b?", text.lower())):
        raise tk.InputError(f"Expected a number of bytes such as 65536, 512M or 2G, but got '{text}'.")
    return int(float(match[1]) * _UNITS[match[2]])
