"""TensorKiln: turn a network into a tuned GPU engine, and run it."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

# A public name has one line here, for type checkers, and one in the table below.
if TYPE_CHECKING:
    from tensorkiln.build.api import build as build
    from tensorkiln.build.cache import Cache as Cache
    from tensorkiln.build.differences import Verification as Verification
    from tensorkiln.build.plugin_check import check_plugin as check_plugin
    from tensorkiln.build.quantizing import quantize as quantize
    from tensorkiln.build.shapes import Range as Range
    from tensorkiln.build.verify import verify as verify
    from tensorkiln.cluster.stage import map_dataset as map_dataset
    from tensorkiln.cluster.stage import map_on_ray as map_on_ray
    from tensorkiln.cluster.start import start_ray as start_ray
    from tensorkiln.errors import DeviceError as DeviceError
    from tensorkiln.errors import EngineFileError as EngineFileError
    from tensorkiln.errors import Error as Error
    from tensorkiln.errors import InputError as InputError
    from tensorkiln.errors import ModelError as ModelError
    from tensorkiln.errors import OutOfMemoryError as OutOfMemoryError
    from tensorkiln.errors import StaleCacheError as StaleCacheError
    from tensorkiln.network.caffe.convert import from_caffe as from_caffe
    from tensorkiln.network.caffe.reading import read_caffe_mean as read_caffe_mean
    from tensorkiln.network.network import Network as Network
    from tensorkiln.network.plugins.definition import Plugin as Plugin
    from tensorkiln.network.plugins.definition import plugin as plugin
    from tensorkiln.network.plugins.launcher import Buffer as Buffer
    from tensorkiln.network.plugins.launcher import CudaKernel as CudaKernel
    from tensorkiln.network.plugins.launcher import Launcher as Launcher
    from tensorkiln.network.tensor import Tensor as Tensor
    from tensorkiln.plan.images import ImageInput as ImageInput
    from tensorkiln.quantize.calibration import Calibration as Calibration
    from tensorkiln.runtime.backend import Pending as Pending
    from tensorkiln.runtime.context import Context as Context
    from tensorkiln.runtime.cuda.array import DeviceArray as DeviceArray
    from tensorkiln.runtime.devices import resolve_device as resolve_device
    from tensorkiln.runtime.engine import Engine as Engine
    from tensorkiln.runtime.loading import inspect as inspect
    from tensorkiln.runtime.loading import load as load
    from tensorkiln.runtime.raw import PairedBuffer as PairedBuffer
    from tensorkiln.runtime.raw import Stream as Stream
    from tensorkiln.runtime.raw import read_memory as read_memory
    from tensorkiln.vision.files import Video as Video
    from tensorkiln.vision.files import image_files as image_files
    from tensorkiln.vision.host import preprocess as preprocess
    from tensorkiln.vision.transform import Transform as Transform

# Names load on first use, so that running an engine imports neither the compiler nor onnx.
_MODULES = {
    "Buffer": "network.plugins.launcher",
    "Cache": "build.cache",
    "Calibration": "quantize.calibration",
    "Context": "runtime.context",
    "CudaKernel": "network.plugins.launcher",
    "DeviceArray": "runtime.cuda.array",
    "DeviceError": "errors",
    "Engine": "runtime.engine",
    "EngineFileError": "errors",
    "Error": "errors",
    "ImageInput": "plan.images",
    "InputError": "errors",
    "Launcher": "network.plugins.launcher",
    "ModelError": "errors",
    "Network": "network.network",
    "OutOfMemoryError": "errors",
    "PairedBuffer": "runtime.raw",
    "Pending": "runtime.backend",
    "Plugin": "network.plugins.definition",
    "Range": "build.shapes",
    "StaleCacheError": "errors",
    "Stream": "runtime.raw",
    "Tensor": "network.tensor",
    "Transform": "vision.transform",
    "Verification": "build.differences",
    "Video": "vision.files",
    "build": "build.api",
    "check_plugin": "build.plugin_check",
    "from_caffe": "network.caffe.convert",
    "image_files": "vision.files",
    "inspect": "runtime.loading",
    "load": "runtime.loading",
    "map_dataset": "cluster.stage",
    "map_on_ray": "cluster.stage",
    "plugin": "network.plugins.definition",
    "preprocess": "vision.host",
    "quantize": "build.quantizing",
    "read_caffe_mean": "network.caffe.reading",
    "read_memory": "runtime.raw",
    "resolve_device": "runtime.devices",
    "start_ray": "cluster.start",
    "verify": "build.verify",
}

__all__ = list(_MODULES)
__version__ = "0.1.0"

# ONNX Runtime's Linux wheels send telemetry unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `build` would otherwise hide the function `build`.
        if not (name in _MODULES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray and Dask pickle the modules that a function uses, and know only plain ones.
        return importlib.import_module, (__name__,)

    def __dir__(self) -> list[str]:
        return [*__all__, "__version__"]


sys.modules[__name__].__class__ = _Package
