"""Runs the float model, and records what quantization needs to know of its tensors."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import numpy as np
import onnx_ir as ir

from tensorkiln.errors import InputError
from tensorkiln.quantize.editing import Editor, attribute, is_op, name_of, with_outputs
from tensorkiln.quantize.histogram import Histogram
from tensorkiln.quantize.layers import PRODUCTS, Layer
from tensorkiln.quantize.recording import Arrays

Run = Callable[[Arrays], Mapping[str, np.ndarray]]
# Makes a model ready to run on the calibration samples.
Opener = Callable[[ir.Model], AbstractContextManager[Run]]

_MOST_THREADS = 8


def observe(
    model: ir.Model,
    tensors: Collection[str],
    layers: Mapping[str, Layer],
    batches: Iterable[Arrays],
    open_model: Opener,
    needs_bins: bool,
) -> tuple[dict[str, Histogram], dict[str, np.ndarray]]:
    """A histogram of each of `tensors`, and the mean of each input channel of each layer."""
    histograms = {name: Histogram(needs_bins) for name in tensors}
    readers: dict[str, list[str]] = {name: [] for name in tensors}
    for name, layer in layers.items():
        readers.setdefault(layer.source, []).append(name)
    sums: dict[str, np.ndarray] = {}
    sizes = dict.fromkeys(layers, 0)

    def record(tensor: str, values: np.ndarray) -> None:
        if not (histograms.get(tensor) or Histogram(has_bins=False)).add(values):
            raise InputError(f"On the calibration data, the model computes NaN or infinity in '{tensor}'.")
        for name in readers[tensor] if values.size else ():
            sums[name] = sums.get(name, 0) + layers[name].channel_means(values) * values.size
            sizes[name] += values.size

    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    with open_model(with_outputs(model, list(readers))) as run, ThreadPoolExecutor(threads) as pool:
        for batch in batches:
            outputs = run(batch)
            list(pool.map(record, outputs.keys(), outputs.values()))
    return histograms, {name: (sums[name] / sizes[name]).astype(np.float32) for name in layers if name in sums}


def count_multiplications(model: ir.Model, inputs: Arrays, open_model: Opener) -> dict[str, int]:
    """Of each convolution and matrix product, with constant weights or without. Only a run knows all shapes."""
    editor = Editor(model)
    products = [node for node in editor.graph if is_op(node, *PRODUCTS, "ConvTranspose")]
    operands = {node: (node.inputs[0], node.inputs[1], node.outputs[0]) for node in products}
    shapes = {node: [editor.add("Shape", "shape", value) for value in operands[node]] for node in products}
    editor.graph.outputs[:] = [value for values in shapes.values() for value in values]
    for value in editor.graph.outputs:
        value.type = ir.TensorType(ir.DataType.INT64)
    with open_model(editor.finished()) as run:
        found = run(inputs)

    def count(node: ir.Node) -> int:
        source, weights, result = (found[name_of(value)].tolist() for value in shapes[node])
        if node.op_type in ("Conv", "ConvTranspose"):
            return math.prod(result if node.op_type == "Conv" else source) * math.prod(weights[1:])
        return math.prod(result) * source[0 if attribute(node, "transA") else -1]

    return {name_of(node): count(node) for node in products}
