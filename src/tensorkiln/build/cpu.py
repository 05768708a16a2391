"""Engines for the cpu device, which hands the model to ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tensorkiln.build.profiles import element_type
from tensorkiln.network import graphs, onnx_file
from tensorkiln.network.weights import replace_tensors
from tensorkiln.plan import sizes
from tensorkiln.plan.images import ImagePort
from tensorkiln.plan.program import TensorSpec
from tensorkiln.runtime.engine import Engine

# After these, the sizes that a model declares are often just those that its exporter happened to see.
_SIZED_BY_DATA = frozenset(["Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"])
_ANY_SIZE = 2**62
_IR_VERSION = 10
# ONNX Runtime needs shapes and axes inside the model.
_EXTERNAL_BYTES = 1024


def cpu_engine(
    model: ir.Model,
    profiles: Sequence[tuple[TensorSpec, ...]],
    precision: str | None,
    metadata: dict[str, Any],
    images: tuple[ImagePort, ...] = (),
) -> Engine:
    specs = [(inputs, _output_specs(model, inputs)) for inputs in profiles]
    # ONNX Runtime folds what follows from fixed sizes, but it also checks them against branches that never run.
    can_fix_sizes = len(profiles) == 1 and not any(True for _ in model.graph.subgraphs())
    model = _with_inputs(model, profiles[0]) if can_fix_sizes else model.clone()
    if any(value.dtype and value.dtype.name.startswith("FLOAT8") for value in graphs.all_values(model)):
        precision = "fp8"
    if by_data := [value.name for value in model.graph.outputs if _is_sized_by_data(value)]:
        metadata = metadata | {"sized_by_data": by_data}
    data, external = serialized(model)
    return Engine.from_onnx(data, specs, precision or "fp32", external, metadata, images)


def serialized(model: ir.Model) -> tuple[bytes, dict[str, bytes]]:
    """The model as ONNX Runtime takes it, and the files of weights that don't fit in it. This changes `model`."""
    # New onnx releases stamp every model with an IR version that ONNX Runtime may not know yet.
    model.ir_version = min(model.ir_version, _IR_VERSION)
    external = _move_weights_out(model) if onnx_file.needs_external_weights(model) else {}
    return ir.to_proto(model).SerializeToString(), external


def _with_inputs(model: ir.Model, inputs: Sequence[TensorSpec]) -> ir.Model:
    model = model.clone()
    graphs.forget_shapes(model.graph)
    for value, spec in zip(model.graph.inputs, inputs, strict=True):
        value.shape = ir.Shape([size if isinstance(size, int) else str(size) for size in spec.shape])
    return model


def _is_sized_by_data(value: ir.Value) -> bool:
    return not _SIZED_BY_DATA.isdisjoint(node.op_type for node in graphs.upstream(value))


def _output_specs(model: ir.Model, inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    inferred = _with_inputs(model, inputs)
    graphs.infer_shapes(inferred)
    known: dict[object, sizes.Size] = {}
    for value, spec in zip(model.graph.inputs, inputs, strict=True):
        known |= {str(size): size for size in spec.shape if not isinstance(size, int)}
        known |= {str(name): size for name, size in zip(value.shape or (), spec.shape, strict=False)}

    def describe(declared: ir.Value, found: ir.Value) -> TensorSpec:
        shapes = [found.shape] if found.shape is not None else []
        rank = len(shapes[0] if shapes else declared.shape or ())
        if not _is_sized_by_data(declared) and declared.shape is not None and len(declared.shape) == rank:
            shapes.append(declared.shape)

        def size_at(axis: int) -> sizes.Size:
            for size in (shape[axis] for shape in shapes):
                if isinstance(size, int) and size >= 0:
                    return size
                if not isinstance(size, int) and size.value in known:
                    return known[size.value]
            return sizes.symbol(f"{declared.name}[{axis}]", 0, 0, _ANY_SIZE)

        return TensorSpec(declared.name or "", element_type(found), tuple(map(size_at, range(rank))))

    return tuple(map(describe, model.graph.outputs, inferred.graph.outputs))


def _move_weights_out(model: ir.Model) -> dict[str, bytes]:
    files: dict[str, bytes] = {}

    def move(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING or tensor.nbytes < _EXTERNAL_BYTES:
            return tensor
        location = f"weight{len(files)}"
        files[location] = tensor.tobytes()
        shape = ir.Shape(tensor.shape.numpy())
        return ir.ExternalTensor(location, 0, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or location)

    replace_tensors(model, move)
    return files
