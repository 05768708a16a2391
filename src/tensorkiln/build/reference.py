"""The answers that engines are compared with: ONNX Runtime's, and for a kernel plugin those of its NumPy reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from tensorkiln.build.cpu import serialized
from tensorkiln.errors import InputError, ModelError
from tensorkiln.network import graphs
from tensorkiln.network.plugins import expansion
from tensorkiln.network.plugins.nodes import PLUGIN, attributes_of
from tensorkiln.runtime.cpu import open_session

Arrays = dict[str, np.ndarray]


def reference(model: ir.Model) -> Callable[[Arrays], Arrays]:
    """A function from the inputs of `model`, whose composed plugins are expanded, to its outputs."""
    if not expansion.kernel_nodes(model):
        return _onnx_runtime(model)
    model = model.clone()
    names = [value.name or "" for value in model.graph.outputs]
    in_numpy = {node.name: node for node in model.graph if PLUGIN in node.meta and node.meta[PLUGIN].reference}
    for node in expansion.kernel_nodes(model):
        if node.name not in in_numpy and not node.meta[PLUGIN].composed:
            raise ModelError(
                f"Node '{node.name}' can't be verified: {node.meta[PLUGIN]} needs composed=, or outside branches and "
                "loops, reference=."
            )
    expansion.expand(model, (), languages=(), kept=set(in_numpy.values()))

    def run(feed: Arrays) -> Arrays:
        known = dict(feed)
        for name, node in in_numpy.items():
            arrays = _evaluate(model, [value.name or "" for value in node.inputs if value], known)
            plugin, inputs = node.meta[PLUGIN], [value and arrays[value.name or ""].copy() for value in node.inputs]
            try:
                results = plugin.run(plugin.reference, plugin.arguments(inputs, np.asarray), attributes_of(node))
                expansion.check_outputs(plugin, node, len(results))
            except ModelError as error:
                raise ModelError(f"The reference for node '{name}' fails: {error}.") from error
            for value, result in zip(node.outputs, results, strict=False):
                known[value.name or ""] = np.asarray(result, value.dtype.numpy() if value.dtype else None)
        return _evaluate(model, names, known)

    return run


def _evaluate(model: ir.Model, names: Sequence[str], known: Arrays) -> Arrays:
    """Some tensors, from those that are `known`. All that is computed becomes known too."""
    if wanted := [name for name in dict.fromkeys(names) if name not in known]:
        part = model.clone()
        values = {value.name: value for value in graphs.values_of(part.graph)}
        part.graph.outputs[:] = [values[name] for name in wanted]
        inputs = []
        for name, array in known.items():
            if name in values and not values[name].is_initializer():
                inputs.append(ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape))
                values[name].replace_all_uses_with(inputs[-1])
                values[name].name = f"{name} (replaced)"
        graphs.remove_unused(part.graph)
        part.graph.inputs[:] = [value for value in inputs if value.uses()]
        known |= _onnx_runtime(part)({value.name or "": known[value.name or ""] for value in part.graph.inputs})
    return {name: known[name] for name in names}


def _onnx_runtime(model: ir.Model) -> Callable[[Arrays], Arrays]:
    """Unoptimized, so that it computes each node as written."""
    data, files = serialized(model.clone())
    weights = [np.frombuffer(contents, np.uint8) for contents in files.values()]
    session = open_session(data, list(files), weights, optimize=False)
    names = [value.name or "" for value in model.graph.outputs]

    def run(feed: Arrays) -> Arrays:
        try:
            return dict(zip(names, session.run(names, feed), strict=True))
        except Exception as error:  # its exceptions have no common base
            raise InputError(f"ONNX Runtime can't run the model on these inputs: {error}") from error

    return run
