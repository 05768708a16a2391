"""The importer's operators for the nodes of kernel plugins."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.compiler import precision
from tensorkiln.compiler.graph import constants, dtypes, ops
from tensorkiln.compiler.graph.primitives import Custom, Op
from tensorkiln.compiler.graph.tensor import Tensor, current_scope
from tensorkiln.compiler.importer.registry import OperatorTable, Site
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.plugins.cuda_kernel import CudaC
from tensorkiln.compiler.plugins.cuda_source import entry_source
from tensorkiln.errors import ModelError
from tensorkiln.network.plugins import nodes
from tensorkiln.network.plugins.definition import Plugin
from tensorkiln.network.plugins.expansion import check_outputs, kernel_nodes
from tensorkiln.network.plugins.launcher import WARP, Buffer, CudaKernel, Launch, trace, working_type
from tensorkiln.plan import sizes

_DEFAULT_WARPS, _DEFAULT_STAGES = 4, 3  # Triton's own

# Is told all that a plugin's function has decided, as objects whose `repr` shows it whole, or as arrays.
Recorder = Callable[..., None]


def kernel_operators(model: ir.Model, options: Options, record: Recorder = lambda *facts: None) -> OperatorTable:
    by_name = {node.name: node for node in kernel_nodes(model)}

    def operator(*inputs: Tensor | None, node: Site, **_: Any) -> list[Tensor]:
        return _import(by_name[node.name], inputs, options, record)

    return {(node.domain, node.op_type): operator for node in by_name.values()}


def _import(node: ir.Node, inputs: tuple[Tensor | None, ...], options: Options, record: Recorder) -> list[Tensor]:
    plugin: Plugin = node.meta[nodes.PLUGIN]
    pins = (options.node_precisions.get(name) for name in current_scope().origins)
    preferred = precision.STORED_AS.get(next(filter(None, pins), options.precision or ""))
    tensors: dict[Buffer, Tensor] = {}
    own_types: dict[np.dtype, np.dtype] = {}

    def as_buffer(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        tensors[buffer := Buffer(x.shape, working_type(plugin, x.dtype, preferred))] = x
        own_types.setdefault(buffer.dtype, x.dtype)
        return buffer

    def places(items: Sequence[Any]) -> list[int]:
        return [list(tensors).index(x) for x in items if isinstance(x, Buffer)]

    arguments = plugin.arguments(inputs, _array_of)
    launcher, results = trace(plugin, [as_buffer(x) for x in arguments], nodes.attributes_of(node))
    check_outputs(plugin, node, len(results))
    for requirement in launcher.requirements:
        ops.require_equal(*requirement)
    name = "plugin_" + re.sub(r"[^A-Za-z0-9]+", "_", plugin.name).strip("_")
    for launch in launcher.launches:
        _check_workspace(launch, options.workspace_bytes)
        op = _add_launch(name, placed := _with_weights(launch, tensors), tensors)
        record(op, places(placed.given), *(x for x in launch.given if isinstance(x, np.ndarray)))
    record(launcher.requirements, places(results))

    def in_models_type(buffer: Buffer, value: ir.Value) -> Tensor:
        dtype = own_types.get(buffer.dtype, buffer.dtype)
        if value.dtype is not None and dtypes.is_float(dtype) and dtypes.is_float(value.dtype.numpy()):
            dtype = value.dtype.numpy()
        return ops.cast(tensors[buffer], dtype)

    return list(map(in_models_type, results, node.outputs))


def _array_of(x: Tensor) -> np.ndarray | None:
    value = constants.computed(x).value
    return None if value is None else value.astype(x.dtype, copy=False)


def _check_workspace(launch: Launch, limit: int | None) -> None:
    scratch = [buffer for buffer, room in launch.written.items() if not room.is_output]
    needed = sum(sizes.highest(buffer.size) * buffer.dtype.itemsize for buffer in scratch)
    if limit is not None and needed > limit:
        raise ModelError(f"the plugin's workspace is {needed:,} bytes, and workspace_bytes allows {limit:,}")


def _with_weights(launch: Launch, tensors: dict[Buffer, Tensor]) -> Launch:
    """Arrays among the arguments become weights of the engine."""

    def placed(argument: Any) -> Any:
        if not isinstance(argument, np.ndarray):
            return argument
        tensors[buffer := Buffer(argument.shape, argument.dtype)] = ops.constant(argument.copy())
        return buffer

    keywords = {key: placed(argument) for key, argument in launch.keywords.items()}
    return replace(launch, arguments=tuple(map(placed, launch.arguments)), keywords=keywords)


def _add_launch(name: str, launch: Launch, tensors: dict[Buffer, Tensor]) -> Op:
    read = list(dict.fromkeys(x for x in launch.given if isinstance(x, Buffer) and x not in launch.written))
    open_sizes = list(dict.fromkeys(x for x in launch.given if isinstance(x, sizes.Expr)))
    for buffer in (*read, *launch.written):
        if buffer.dtype not in dtypes.TRITON_NAMES:
            raise ModelError(f"a kernel can't take a tensor of {buffer.dtype}")
    parameters: list[Buffer | sizes.Expr] = [*read, *launch.written, *open_sizes]
    kind: type[Custom]
    settings: dict[str, Any]
    if isinstance(launch.kernel, CudaKernel):
        source, warps = entry_source(name, launch, parameters), launch.kernel.threads // WARP
        kind, settings = CudaC, {"shared_bytes": launch.kernel.shared_bytes}
    else:
        from tensorkiln.compiler.plugins.triton_source import adapter_source

        source, warps = adapter_source(name, launch, parameters), launch.keywords.get("num_warps", _DEFAULT_WARPS)
        kind, settings = Custom, {"stages": launch.keywords.get("num_stages", _DEFAULT_STAGES)}
    results = ops.custom(
        source,
        name,
        [tensors[buffer] for buffer in read],
        [(buffer.shape, buffer.dtype) for buffer in launch.written],
        launch.grid,
        open_sizes,
        warps,
        input_types=[buffer.dtype for buffer in read],
    )
    (plain,) = results[0].inputs
    node = replace(plain, op=kind(**(vars(plain.op) | settings)))
    tensors.update((buffer, replace(y, inputs=(node,))) for buffer, y in zip(launch.written, results, strict=True))
    return node.op
