"""An engine, by TensorRT 10's tensor names and 8's binding indices."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

import tensorkiln as tk
from tensorkiln.trt import enums
from tensorkiln.trt.base import Only, Strict, alias, item, unsupported
from tensorkiln.trt.enums import Choice, TensorIOMode
from tensorkiln.trt.execution import IExecutionContext
from tensorkiln.trt.logger import ILogger
from tensorkiln.trt.values import DataType, Dims, IHostMemory, data_type, open_as_minus_one

METADATA_KEY = "trt"
Key = str | int  # a tensor's name, or a binding's index


def _same_for_all(answer: Any) -> Callable[..., Any]:
    def get(self: ICudaEngine, name: Key = 0, profile_index: int = 0, *, index: Key | None = None) -> Any:
        self._info(name if index is None else index)
        return answer

    return get


class ICudaEngine(Strict):
    """`native` is the `tk.Engine` behind it. As in TensorRT 8, the bindings repeat for each profile."""

    refittable = Only(False, "")
    engine_capability = Only(enums.EngineCapability.STANDARD, "")
    profiling_verbosity = Only(enums.ProfilingVerbosity.DETAILED, "")
    hardware_compatibility_level = Only(enums.HardwareCompatibilityLevel.NONE, "")
    num_aux_streams = streamable_weights_size = Only(0, "")

    def __init__(self, engine: tk.Engine, logger: ILogger) -> None:
        self._engine, self._logger = engine, logger
        self._infos = {info.name: info for info in (*engine.inputs, *engine.outputs)}
        self._names = [info.name for info in (*engine.inputs, *engine.outputs)]
        self._input_names = self._names[: len(engine.inputs)]
        self._lead = int(engine.metadata.get(METADATA_KEY, {}).get("implicit_batch", False))

    native = property(lambda self: self._engine)
    name = property(lambda self: self._engine.metadata.get("model") or "")
    num_io_tensors = property(lambda self: len(self._names))
    num_optimization_profiles = property(lambda self: len(self._engine.outputs[0].ranges))
    num_bindings = property(lambda self: self.num_io_tensors * self.num_optimization_profiles)
    num_layers = property(lambda self: len(self._engine.inspect()["kernels"]))
    device_memory_size = property(lambda self: self._engine.inspect()["arena_bytes"])
    device_memory_size_v2 = alias("device_memory_size")
    has_implicit_batch_dimension = property(lambda self: bool(self._lead))
    max_batch_size = property(lambda self: self._engine.inputs[0].ranges[0].max[0] if self._lead else 1)

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._engine.to_bytes())

    def create_execution_context(self, strategy: Choice | None = None) -> IExecutionContext:
        if strategy is enums.ExecutionContextAllocationStrategy.USER_MANAGED:
            raise unsupported(str(strategy), "Each context has its own memory.")
        return IExecutionContext(self)

    def create_engine_inspector(self) -> EngineInspector:
        return EngineInspector(self)

    def get_tensor_name(self, index: int) -> str:
        return item(self._names, index)

    def get_tensor_mode(self, name: str) -> Choice:
        if name in self._input_names:
            return TensorIOMode.INPUT
        return TensorIOMode.OUTPUT if name in self._infos else TensorIOMode.NONE

    def get_tensor_shape(self, name: Key) -> Dims:
        return open_as_minus_one(self._info(name).shape[self._lead :])

    def get_tensor_dtype(self, name: Key) -> DataType:
        return data_type(self._info(name).dtype, self._info(name).name)

    def get_tensor_profile_shape(self, name: Key, profile_index: int) -> list[Dims]:
        """The min, opt and max shapes. Outputs have them too."""
        return [Dims(shape[self._lead :]) for shape in self._info(name).ranges[self._profile(profile_index)]]

    def get_tensor_bytes_per_component(self, name: Key, profile_index: int = 0) -> int:
        return self._info(name).dtype.itemsize

    def get_tensor_format_desc(self, name: Key, profile_index: int = 0) -> str:
        return f"Row major linear {self._info(name).dtype} format (kLINEAR)"

    get_tensor_format = get_binding_format = _same_for_all(enums.TensorFormat.LINEAR)
    get_tensor_location = get_location = _same_for_all(enums.TensorLocation.DEVICE)
    get_tensor_vectorized_dim = get_binding_vectorized_dim = _same_for_all(-1)
    get_tensor_components_per_element = get_binding_components_per_element = _same_for_all(1)
    is_shape_inference_io = is_shape_binding = _same_for_all(False)
    is_execution_binding = _same_for_all(True)
    get_binding_bytes_per_component = get_tensor_bytes_per_component
    get_binding_format_desc = get_tensor_format_desc

    def get_binding_name(self, index: int) -> str | None:
        if not 0 <= index < self.num_bindings:
            return None
        profile, place = divmod(index, len(self._names))
        return self._names[place] + (f" [profile {profile}]" if profile else "")

    def get_binding_index(self, name: str) -> int:
        return next((index for index in range(self.num_bindings) if self.get_binding_name(index) == name), -1)

    def get_binding_shape(self, index: Key = 0, *, name: str | None = None) -> Dims:
        return self.get_tensor_shape(name or index)

    def get_binding_dtype(self, index: Key = 0, *, name: str | None = None) -> DataType:
        return self.get_tensor_dtype(name or index)

    def binding_is_input(self, index: Key = 0, *, name: str | None = None) -> bool:
        return self._info(name or index).name in self._input_names

    def get_profile_shape(self, profile_index: int, binding: Key) -> list[Dims]:
        return self.get_tensor_profile_shape(binding, profile_index)

    def __len__(self) -> int:
        return self.num_io_tensors

    def __iter__(self) -> Iterator[str]:
        """Each tensor once, as in TensorRT 10. A script would take another profile's bindings for more outputs."""
        return iter(self._names)

    def __getitem__(self, key: Key) -> Any:
        if isinstance(key, str):
            return self.get_binding_index(key)
        return self.get_binding_name(range(self.num_bindings)[key])

    def _info(self, key: Key) -> Any:
        if key in self._infos:
            return self._infos[key]
        index = self.get_binding_index(key) if isinstance(key, str) else key
        if not 0 <= index < self.num_bindings:
            raise tk.InputError(f"The engine has no tensor {key!r}. It has {self._names}.")
        return self._infos[self._names[index % len(self._names)]]

    def _profile(self, index: int) -> int:
        if not 0 <= index < self.num_optimization_profiles:
            raise tk.InputError(f"The engine has no profile {index}: it has {self.num_optimization_profiles}.")
        return index


class EngineInspector(Strict):
    """Each kernel launch counts as a layer."""

    execution_context = None

    def __init__(self, engine: ICudaEngine) -> None:
        kernels = engine.native.inspect()["kernels"]
        self._layers = [{"Name": " + ".join(each["nodes"]), "LayerType": each["name"], **each} for each in kernels]
        self._bindings = list(map(engine.get_binding_name, range(engine.num_bindings)))

    def get_layer_information(self, layer_index: int, format: Choice) -> str:
        layer = self._layers[layer_index]
        if format is enums.LayerInformationFormat.JSON:
            return json.dumps(layer)
        return f"Name: {layer['Name']}, LayerType: {layer['name']}, Precision: {layer['precision']}\n"

    def get_engine_information(self, format: Choice) -> str:
        if format is enums.LayerInformationFormat.JSON:
            return json.dumps({"Layers": self._layers, "Bindings": self._bindings})
        return "".join(self.get_layer_information(index, format) for index in range(len(self._layers)))
