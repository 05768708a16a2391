"""Puts preprocessing in front of a graph, as an elementwise function, so that it joins the first layer's copy."""

from __future__ import annotations

import numpy as np

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Graph, Tensor, scope
from tensorkiln.plan.images import TABLE_FIELDS, ImagePort
from tensorkiln.plan.program import TensorSpec


def with_preprocessing(graph: Graph, inputs: tuple[TensorSpec, ...], images: tuple[ImagePort, ...]) -> Graph:
    """The graph with a table of images in place of each of these inputs."""
    if not images:
        return graph
    names = {tensor: spec.name for tensor, spec in zip(graph.inputs, inputs, strict=True)}
    ports = {port.name: port for port in images}
    tables: dict[Tensor, Tensor] = {}

    def rule(tensor: Tensor, original: Tensor) -> Tensor | None:
        if original not in names or (port := ports.get(names[original])) is None:
            return None
        tables[original] = ops.placeholder((tensor.shape[0], len(TABLE_FIELDS)), dtypes.INT64)
        with scope(origins=(f"preprocess {port.name}",)):
            return _sampled(tables[original], port, tensor.dtype)

    with scope(effects=[]):
        new = graph.rewritten(rule)
    tensors = (tables.get(original, x) for original, x in zip(graph.inputs, new.inputs, strict=True))
    return Graph(tuple(tensors), new.outputs, new.effects)


def _sampled(table: Tensor, port: ImagePort, dtype: np.dtype) -> Tensor:
    options, batch = port.options, table.shape[0]
    y, x, channel = (1, 2, 3) if port.channels_last else (2, 3, 1)

    def field(place: int) -> Tensor:
        return ops.view(table, (batch, 1, 1, 1), lambda image, *_: (image, place))

    def per_channel(numbers: object) -> Tensor:
        extents = [options.channels if axis == channel else 1 for axis in range(4)]
        return ops.constant(np.array(numbers, np.float32).reshape(extents))

    values = ops.apply(
        f"sample {options.antialias or 'opencv'} {options.model_channels}",
        *map(field, range(len(TABLE_FIELDS))),
        *(ops.positions(port.shape(batch), axis) for axis in (y, x, channel)),
        ops.scalar(port.height),
        *map(per_channel, (options.pad, *options.gains_and_offsets())),
    )
    if not dtypes.is_float(dtype):
        least, greatest = dtypes.limits(dtype)
        values = ops.apply("min", ops.apply("max", ops.apply("round", values), float(least)), float(greatest))
    return ops.cast(values, dtype)
