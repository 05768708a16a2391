"""ONNX's standard back-end interface: `prepare(model).run(inputs)`.

An engine is built at the first run, for its shapes, with the inputs that give sizes or axes as constants. A run with
other shapes or other such values builds again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend import base

from tensorkiln.build.api import build
from tensorkiln.errors import Error, InputError, ModelError
from tensorkiln.network.network import Network
from tensorkiln.runtime.devices import resolve_device
from tensorkiln.runtime.engine import Engine

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
# By operator, the places of the inputs that give sizes, axes or modes.
SIZE_INPUTS: dict[str, Sequence[int]] = {
    **dict.fromkeys((f"Reduce{name}" for name in _REDUCTIONS), (1,)),
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "CumProd", "CumSum", "Expand", "OneHot", "Reshape"), (1,)),
    **dict.fromkeys(("SequenceAt", "SequenceErase", "Split", "SplitToSequence", "Squeeze", "Tile", "TopK"), (1,)),
    **dict.fromkeys(("Unpack", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("Col2Im", "DFT", "Dropout"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    **dict.fromkeys(("MaxUnpool", "SequenceInsert"), (2,)),
    "MelWeightMatrix": range(5),
    "Range": range(3),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
_LONGEST_SIZE_INPUT = 64


def _size_inputs(graph: ir.Graph) -> set[str | None]:
    """The names of all values whose content reaches one of SIZE_INPUTS."""
    pending = [
        value
        for node in graph.all_nodes()
        for place, value in enumerate(node.inputs)
        if place in SIZE_INPUTS.get(node.op_type, ())
    ]
    found = set()
    while pending:
        value = pending.pop()
        if value is not None and value not in found:
            found.add(value)
            if (node := value.producer()) is not None and node.op_type not in ("Shape", "Size"):
                pending += node.inputs[:1] if node.op_type == "CastLike" else node.inputs
                bodies = [each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]
                pending += [output for body in bodies for output in body.outputs]
    return {value.name for value in found}


def with_constants(network: Network, values: Mapping[str, np.ndarray]) -> Network:
    """A copy in which these inputs are weights."""
    model = network.model.clone()
    for value in [value for value in model.graph.inputs if value.name in values]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(values[value.name or ""].copy(), name=value.name)
        model.graph.register_initializer(value)
    return Network(model)


class PreparedModel(base.BackendRep):
    def __init__(self, model: onnx.ModelProto, device: str, options: Mapping[str, Any]) -> None:
        self._network = Network(model)
        self._options = {**options, "device": device}
        graph = self._network.model.graph
        for value in (*graph.inputs, *graph.outputs):
            if not isinstance(value.type, ir.TensorType | None):
                raise ModelError(f"'{value.name}' is a sequence or an optional, but an engine's must be tensors.")
        self._names = [value.name or "" for value in graph.inputs]
        self._size_inputs = _size_inputs(graph)
        self._built: tuple[object, Engine] | None = None

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """From a dict, a list in the model's order, or one array. The outputs go by place and by name."""
        arrays = self._by_name(inputs)
        fixed = {
            name: array
            for name, array in arrays.items()
            if name in self._size_inputs and array.size <= _LONGEST_SIZE_INPUT
        }
        free = {name: array for name, array in arrays.items() if name not in fixed}
        shapes = {name: array.shape for name, array in free.items()}
        key = shapes, {name: (array.shape, array.tobytes()) for name, array in fixed.items()}
        built = self._built
        if built is None or built[0] != key:
            built = self._built = key, build(with_constants(self._network, fixed), shapes=shapes, **self._options)
        outputs = built[1].run(free)
        names = [value.name or "" for value in self._network.model.graph.outputs]
        return base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))

    def _by_name(self, inputs: Any) -> dict[str, np.ndarray]:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self._names):
                raise InputError(f"Expected {len(self._names)} inputs, {self._names}, but got {len(listed)}.")
            inputs = dict(zip(self._names, listed, strict=True))
        if inputs.keys() != set(self._names):
            raise InputError(f"Expected the inputs {self._names}, but got {list(inputs)}.")
        return {name: as_array(inputs[name]) for name in self._names}


def as_array(value: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


class Backend(base.Backend):
    """Devices are "CUDA", "CUDA:1", "CPU" and "EMULATOR". Its default and other keywords are those of `tk.build`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str | None = None, **kwargs: Any) -> PreparedModel:
        # ONNX's test runner passes each case's tolerances along.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return PreparedModel(model, resolve_device(device and device.lower()), options)

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str | None = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str | None = None, outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(as_array, inputs), strict=True))
        described = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.pop("opset_version", None) or onnx.defs.get_schema(node.op_type).since_version
        graph = onnx.helper.make_graph([node], node.op_type, described, outputs)
        model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
        return cls.run_model(model, arrays, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            resolve_device(device.lower())
        except Error:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
