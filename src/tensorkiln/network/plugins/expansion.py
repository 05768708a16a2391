"""Give each custom node of a model its plugin, and replace it by the composed form unless a kernel is to run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from tensorkiln.errors import ModelError
from tensorkiln.network import graphs, schemas
from tensorkiln.network.plugins import nodes
from tensorkiln.network.plugins.built_in import BUILT_IN
from tensorkiln.network.plugins.definition import Plugin
from tensorkiln.network.plugins.nodes import DOMAIN, PART_OF, PLUGIN

_WHY_NO_KERNEL = {"triton": "a Triton kernel, which needs a GPU or the emulator", "cuda": "CUDA C, which needs a GPU"}


def expand(
    model: ir.Model, plugins: Sequence[Plugin], languages: Collection[str], kept: Collection[ir.Node] = ()
) -> None:
    """Change `model`, which is normalized, for a device that runs kernels in `languages`, and the nodes in `kept`."""
    found = [node for node in graphs.all_nodes(model) if _bind(node, model, [*plugins, *BUILT_IN])]
    if not found:
        return
    if not set(found) <= set(model.graph.all_nodes()):  # in a function, types and attributes depend on the caller
        InlinePass(lambda function: all(node.op_identifier() != function.identifier() for node in found))(model)
        graphs.normalize(model)
    for node in graphs.all_nodes(model):
        model.opset_imports.setdefault(node.domain, 1)
    graphs.infer_shapes(model)
    _Expansion(model, plugins, lambda node: node in kept or node.meta[PLUGIN].kernel in languages).visit(
        list(model.graph), ()
    )
    graphs.normalize(model)
    graphs.remove_unused(model.graph)


def kernel_nodes(model: ir.Model) -> list[ir.Node]:
    """Of an expanded model."""
    return [node for node in model.graph.all_nodes() if PLUGIN in node.meta]


def _bind(node: ir.Node, model: ir.Model, plugins: Sequence[Plugin]) -> bool:
    """Whether `node` is a plugin's. One that should be, but has none, is refused."""
    if PLUGIN in node.meta:
        return True
    if fitting := [plugin for plugin in plugins if _fits(plugin, node)]:
        node.meta[PLUGIN] = min(fitting, key=lambda plugin: plugin.domain is None)
    elif not onnx.defs.has(node.op_type, node.domain) and node.op_identifier() not in model.functions:
        _refuse_if_meant_for_plugin(node, plugins)
    return bool(fitting)


def _fits(plugin: Plugin, node: ir.Node) -> bool:
    is_named = plugin.name == node.op_type and plugin.domain in (None, node.domain)
    return is_named and nodes.selectors(node) == (plugin.version, plugin.namespace)


def _refuse_if_meant_for_plugin(node: ir.Node, plugins: Sequence[Plugin]) -> None:
    """Other unknown operators may be ONNX Runtime's own, and are left to the device."""
    namesakes = [plugin for plugin in plugins if plugin.name == node.op_type]
    if namesakes or any(name.startswith("plugin_") for name in node.attributes):
        given = "; ".join(_describe(each.domain, each.version, each.namespace) for each in namesakes)
        raise ModelError(
            f"Node '{node.name}' needs the plugin '{node.op_type}' ({_describe(node.domain, *nodes.selectors(node))})"
            + (f", but there is only one with {given}" if given else "")
            + ". Define it with @tk.plugin, and pass it in plugins= or --plugin."
        )


def _describe(domain: str | None, version: str, namespace: str) -> str:
    return f"{'any domain' if domain is None else f'domain {domain!r}'}, version {version!r}, namespace {namespace!r}"


class _Expansion:
    def __init__(self, model: ir.Model, plugins: Sequence[Plugin], stays: Callable[[ir.Node], bool]) -> None:
        self._model, self._plugins, self._stays = model, [*plugins, *BUILT_IN], stays
        self._opset = model.opset_imports.setdefault("", onnx.defs.onnx_opset_version())
        self._names = graphs.Names(value.name for value in graphs.all_values(model))

    def visit(self, group: Sequence[ir.Node], callers: tuple[Plugin, ...]) -> None:
        """In order, so that each plugin sees the types that those before it lead to."""
        for node in group:
            if callers:  # a plugin that replaces a standard operator may use that one
                _bind(node, self._model, [plugin for plugin in self._plugins if plugin not in callers])
            if PLUGIN not in node.meta:
                self._pass_through(node, callers)
                continue
            if any(value is not None and value.type is None for value in node.inputs):
                graphs.infer_shapes(self._model)
            plugin = node.meta[PLUGIN]
            try:
                parts = self._keep(node, plugin) if self._stays(node) else self._replace(node, plugin)
            except ModelError as error:
                raise ModelError(f"Can't build {node.op_type} node '{node.name}': {error}.") from error
            self.visit(parts, (*callers, plugin))

    def _pass_through(self, node: ir.Node, callers: tuple[Plugin, ...]) -> None:
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                self.visit(list(attribute.value), callers)
        if not node.domain and any(value.shape is None for value in node.outputs):
            with contextlib.suppress(ModelError):  # the device says what is wrong with it
                schemas.infer_outputs(schemas.find_schema(node.op_type, self._opset), node, self._opset)

    def _keep(self, node: ir.Node, plugin: Plugin) -> list[ir.Node]:
        node.domain = DOMAIN
        self._model.opset_imports.setdefault(DOMAIN, 1)
        with contextlib.suppress(ModelError):  # it may need sizes that only the compiler knows
            signatures = nodes.kernel_signatures(plugin, node.inputs, nodes.attributes_of(node))
            for value, (kind, shape) in zip(node.outputs, signatures, strict=False):
                value.type, value.shape = value.type or kind, shape
        return []

    def _replace(self, node: ir.Node, plugin: Plugin) -> list[ir.Node]:
        if plugin.composed is None:
            raise ModelError(f"{plugin} has no composed form, only {_WHY_NO_KERNEL[plugin.kernel or '']}")
        graph, outer, results = nodes.compose(plugin, node.inputs, nodes.attributes_of(node), self._opset)
        check_outputs(plugin, node, len(results))
        parts = list(graph)
        graph.remove(parts)
        for name, weight in list(graph.initializers.items()):
            constant = ir.node("Constant", [], {"value": weight.const_value}, name=name)
            constant.outputs[0].name, constant.outputs[0].type = name, weight.type
            outer[weight] = constant.outputs[0]
            parts.insert(0, constant)
        for inner, value in outer.items():
            inner.replace_all_uses_with(value)
        for part in parts:
            part.name, part.meta[PART_OF] = f"{node.name}/{part.name}", node.meta.get(PART_OF, node.name)
            self._model.opset_imports.setdefault(part.domain, 1)
            for value in part.outputs:
                value.name = self._names.fresh(f"{node.name}/{value.name}")
        parts[-1].name = node.name  # for patterns in `layer_precisions`
        pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.name]
        for old, new in pairs:
            if old.is_graph_output() and None not in (old.dtype, new.dtype) and old.dtype != new.dtype:
                raise ModelError(f"{plugin} gives {new.dtype} for '{old.name}', which is declared as {old.dtype}")
            old.type, old.shape = new.type or old.type, old.shape if new.shape is None else new.shape
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], parts, [old for old, _ in pairs], [new for _, new in pairs]
        )
        return parts


def check_outputs(plugin: Plugin, node: ir.Node, count: int) -> None:
    if count == 0 or any(value.uses() or value.is_graph_output() for value in node.outputs[count:]):
        raise ModelError(f"{plugin} gives {count} outputs, but the node has {len(node.outputs)}")
