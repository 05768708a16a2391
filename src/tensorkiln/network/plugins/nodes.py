"""One node of a plugin: its attributes, its composed form, and the types of its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.errors import ModelError
from tensorkiln.network import schemas
from tensorkiln.network.builder import Builder
from tensorkiln.network.network import Network
from tensorkiln.network.plugins.definition import Plugin
from tensorkiln.network.plugins.launcher import Buffer, trace, working_type
from tensorkiln.network.tensor import Operand, Tensor
from tensorkiln.plan import sizes

# Keys in a node's `meta`, which copies of a model keep and files don't.
PLUGIN = "tensorkiln.plugin"
PART_OF = "tensorkiln.part_of"  # the name of the plugin's node that this one helps to replace
DOMAIN = "tensorkiln.plugins"

_SELECTORS = {"plugin_version": "1", "plugin_namespace": ""}
_ANY_SIZE = 2**31 - 1

Inputs = Sequence[ir.Value | None]
Signature = tuple[ir.TypeProtocol | None, ir.Shape | None]


def selectors(node: ir.Node) -> tuple[str, ...]:
    """The version and the namespace that `node` asks for."""
    return tuple(str(node.attributes[key].value) if key in node.attributes else x for key, x in _SELECTORS.items())


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {
        name: attribute.value.numpy() if attribute.type == ir.AttributeType.TENSOR else attribute.value
        for name, attribute in node.attributes.items()
        if name not in _SELECTORS
    }


def constant_of(value: ir.Value) -> ir.TensorProtocol | None:
    # PyTorch stores equal weights once, and gives the others through Identity.
    while (node := value.producer()) and node.op_type == "Identity" and node.inputs[0]:
        value = node.inputs[0]
    return ir.convenience.get_const_tensor(value)


def _array_of(value: ir.Value) -> np.ndarray | None:
    return None if (tensor := constant_of(value)) is None else tensor.numpy()


def compose(
    plugin: Plugin, inputs: Inputs, attributes: Mapping[str, Any], opset: int
) -> tuple[ir.Graph, dict[ir.Value, ir.Value], list[ir.Value]]:
    """The composed form in a graph of its own, what that graph's inputs stand for, and the results."""
    assert plugin.composed
    network = Network(opset=opset)
    outer: dict[ir.Value, ir.Value] = {}

    def inner(argument: Any) -> Any:
        if not isinstance(argument, ir.Value):
            return argument
        value = ir.Value(name=f"#{len(outer)}", type=argument.type, shape=argument.shape)
        value.const_value = constant_of(argument)
        outer[value] = argument
        return Tensor(network, value)

    results = plugin.run(plugin.composed, [network, *map(inner, plugin.arguments(inputs, _array_of))], attributes)
    for result in results:
        if not isinstance(result, Tensor) or result.network is not network:
            raise ModelError(f"{plugin} must return tensors of the network it is given, but returned {result!r:.200}")
    return network.model.graph, outer, [network.op("Identity", result).value for result in results]


def kernel_signatures(plugin: Plugin, inputs: Inputs, attributes: Mapping[str, Any]) -> list[Signature]:
    """What follows from the shapes that ONNX knows. The compiler, which knows more, asks the plugin again."""
    names: dict[sizes.Size, str | None] = {}
    own_types: dict[np.dtype, np.dtype] = {}

    def size_of(extent: int | ir.SymbolicDim) -> sizes.Size:
        if isinstance(extent, int):
            return extent
        symbol = sizes.symbol(extent.value or f"#{len(names)}", 1, 1, _ANY_SIZE)
        names[symbol] = extent.value
        return symbol

    def buffer(argument: Any) -> Any:
        if not isinstance(argument, ir.Value):
            return argument
        if argument.shape is None or argument.dtype is None:
            raise ModelError(f"the shape of '{argument.name}' is unknown, so {plugin} needs outputs=")
        dtype = working_type(plugin, argument.dtype.numpy(), None)
        own_types.setdefault(dtype, argument.dtype.numpy())
        return Buffer(tuple(map(size_of, argument.shape)), dtype)

    _, results = trace(plugin, [buffer(x) for x in plugin.arguments(inputs, _array_of)], attributes)
    # An open size's range is not known yet, so a number may have come from `largest`.
    is_fixed = not names
    known = {extent for x in inputs if x and x.shape for extent in x.shape if isinstance(extent, int)}
    return [
        (
            ir.TensorType(ir.DataType.from_numpy(own_types.get(y.dtype, y.dtype))),
            ir.Shape([n if isinstance(n, int) and (is_fixed or n in known) else names.get(n) for n in y.shape]),
        )
        for y in results
    ]


def add_node(
    plugin: Plugin,
    network: Builder,
    operands: Sequence[Operand | None],
    attributes: Mapping[str, Any],
    name: str | None,
    outputs: int | None,
) -> tuple[Tensor, ...]:
    tensors = [x if x is None or isinstance(x, Tensor) else network.constant(_as_array(x)) for x in operands]
    inputs = [x.value if x else None for x in tensors]
    signatures: Sequence[Signature] = []
    try:
        settings = plugin.read_attributes(attributes)
        if plugin.kernel is None:
            signatures = [(y.type, y.shape) for y in compose(plugin, inputs, attributes, network.opset)[2]]
        elif outputs is None or all(x is None or x.shape is not None for x in inputs):
            signatures = kernel_signatures(plugin, inputs, attributes)
    except ModelError as error:
        raise ModelError(f"Can't add a {plugin.name} node: {error}.") from error
    domain = plugin.domain or DOMAIN
    results = network.op(plugin.name, *tensors, outputs=outputs or len(signatures), name=name, domain=domain)
    node = results[0].value.producer()
    assert node
    node.domain, node.meta[PLUGIN] = domain if plugin.domain is None else plugin.domain, plugin
    stored = {key: settings[key] for key in attributes if settings[key] is not None}
    for key, setting in {**stored, "plugin_version": plugin.version, "plugin_namespace": plugin.namespace}.items():
        is_empty = isinstance(setting, list) and not setting
        node.attributes[key] = schemas.make_attribute(key, setting, ir.AttributeType.INTS if is_empty else None)
    for result, signature in zip(results, signatures, strict=False):
        result.value.type, result.value.shape = signature
    return results


def _as_array(operand: Any) -> np.ndarray:
    """Python's floats become float32."""
    array = np.asarray(operand)
    return array.astype(np.float32) if array.dtype == np.float64 and array is not operand else array
