"""The `cpu` device: ONNX Runtime."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime

from tensorkiln.errors import InputError, ModelError, OutOfMemoryError
from tensorkiln.plan.cpu_plan import CpuPlan
from tensorkiln.plan.signature import Binding
from tensorkiln.runtime.host_session import HostBackend, array_at
from tensorkiln.runtime.tensors import Signature

_FATAL_ONLY = 4  # errors come as exceptions, and need not be printed too
# ONNX's numbers for the types that ONNX Runtime can't take from NumPy by itself.
_ONNX_TYPES = {"bfloat16": 16, "float8_e4m3fn": 17, "float8_e4m3fnuz": 18, "float8_e5m2": 19, "float8_e5m2fnuz": 20}
# This one rounds the float weights of any layer that lies between two Q/DQ pairs.
_LOSSY_OPTIMIZERS = ["WeightBiasQuantization"]


def open_session(model: bytes, locations: Sequence[str], weights: Sequence[np.ndarray], optimize: bool = True) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if any(mark in model for mark in (b"uantizeLinear", b"QLinear", b"Integer")) and _products_saturate():
        options.add_session_config_entry("session.x64quantprecision", "1")  # exact, at half the speed
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    held = []
    if locations and not hasattr(options, "add_external_initializers_from_files_in_memory"):
        held = _add_initializers(options, model, dict(zip(locations, weights, strict=True)))
    elif locations:
        lengths = [weight.nbytes for weight in weights]
        options.add_external_initializers_from_files_in_memory(list(locations), list(weights), lengths)
    try:
        session = onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], disabled_optimizers=_LOSSY_OPTIMIZERS
        )
    except Exception as error:  # its exceptions have no common base
        raise ModelError(f"ONNX Runtime, which runs the 'cpu' device, refused the model: {error}") from error
    session.disable_fallback()
    session.held_weights = held
    return session


def _add_initializers(options: Any, model: bytes, files: dict[str, np.ndarray]) -> list[Any]:
    """For the releases of ONNX Runtime that Python 3.10 has. Each file holds one whole tensor."""
    import onnx

    values = {}
    for tensor in onnx.ModelProto.FromString(model).graph.initializer:
        location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if location in files and files[location].nbytes == math.prod(tensor.dims) * dtype.itemsize:
            values[tensor.name] = _ort_value(files.pop(location).view(dtype).reshape(tuple(tensor.dims)))
    if files:
        raise ModelError(
            "On the 'cpu' device, a model over 2 GB with 4-bit weights, or with weights in Constant nodes, branches or "
            f"loops, needs a newer ONNX Runtime than {onnxruntime.__version__}, and so Python 3.11 or later."
        )
    options.add_external_initializers(list(values), list(values.values()))
    return list(values.values())


@functools.cache
def _products_saturate() -> bool:
    """On x86 without VNNI, ONNX Runtime adds pairs of uint8 by int8 products in 16 bits."""
    import onnx.parser

    text = '<ir_version: 7, opset_import: ["": 13]> g (uint8[4,64] a, int8[64,16] b) => (int32[4,16] y) '
    model = onnx.parser.parse_model(text + "{ y = MatMulInteger(a, b) }").SerializeToString()
    feed = {"a": np.full((4, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)}
    (sums,) = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feed)
    return bool((sums != 64 * 255 * 127).any())


class CpuBackend(HostBackend):
    def __init__(self, plan: CpuPlan, signature: Signature) -> None:
        super().__init__(signature)
        # Its optimizer takes FP8 for unsigned, and drops a ReLU before it.
        self._session = open_session(plan.model, plan.locations, plan.weights, optimize=plan.precision != "fp8")
        self._output_names = list(signature.output_names)
        self._plain_types = all(info.dtype.name not in _ONNX_TYPES for info in signature.inputs + signature.outputs)

    def compute(self, binding: Binding, arrays: list[np.ndarray]) -> list[np.ndarray]:
        feed = dict(zip(self.signature.input_names, arrays, strict=True))
        try:
            outputs = self._session.run(self._output_names, feed) if self._plain_types else self._run_raw(feed)
        except Exception as error:
            if isinstance(error, MemoryError) or "Failed to allocate" in str(error):
                raise OutOfMemoryError(f"The host has too little memory for this run: {error}") from error
            raise InputError(f"The model can't run on these inputs: {error}") from error
        # An input that the model passes through comes back as the caller's own memory.
        return [out.copy() if any(np.may_share_memory(out, array) for array in arrays) else out for out in outputs]

    def _run_raw(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        dense = {name: np.asarray(array, order="C") for name, array in feed.items()}
        values = self._session.run_with_ort_values(self._output_names, {n: _ort_value(a) for n, a in dense.items()})
        return [
            array_at(value.data_ptr(), info.dtype, tuple(value.shape())).copy()
            for value, info in zip(values, self.signature.outputs, strict=True)
        ]


def _ort_value(array: np.ndarray) -> Any:
    if array.dtype.name not in _ONNX_TYPES:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(f"u{array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _ONNX_TYPES[array.dtype.name])
