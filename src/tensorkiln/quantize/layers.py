"""The layers that can run in 8 bits: convolutions and matrix products with constant weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.quantize.editing import attribute, constant, is_op, name_of, operand

PRODUCTS = ("Conv", "MatMul", "Gemm")


@dataclass(frozen=True, eq=False)
class Layer:
    node: ir.Node
    weights: np.ndarray
    axis: int  # of the weights, along which the output's channels lie

    @property
    def source(self) -> str:
        return name_of(self.node.inputs[0])

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def is_depthwise(self) -> bool:
        return self.is_conv and attribute(self.node, "group", 1) > 1 and self.weights.shape[1] == 1

    def channel_means(self, source: np.ndarray) -> np.ndarray:
        """Of each input channel."""
        if self.is_conv:
            return source.reshape(*source.shape[:2], -1).mean(2).mean(0, np.float64)
        return source.reshape(-1, source.shape[-1]).mean(0, np.float64)

    def lost_mean(self, rounded: np.ndarray, means: np.ndarray) -> np.ndarray:
        """How far each output channel falls short on average when the weights are `rounded`."""
        errors = np.moveaxis(self.weights - rounded, self.axis, 0)
        groups = attribute(self.node, "group", 1)
        errors = errors.reshape(groups, len(errors) // groups, errors.shape[1], -1).sum(3)
        return np.einsum("goi,gi->go", errors, means.reshape(groups, -1)).reshape(-1).astype(np.float32)


def find_layers(model: ir.Model) -> dict[str, Layer]:
    return {name_of(node): layer for node in model.graph if is_op(node, *PRODUCTS) and (layer := _as_layer(node))}


def _as_layer(node: ir.Node) -> Layer | None:
    weights = constant(node.inputs[1])
    if weights is None or weights.dtype != np.float32 or not weights.size or not np.isfinite(weights).all():
        return None
    if constant(node.inputs[0]) is not None or (operand(node, 2) is not None and constant(node.inputs[2]) is None):
        return None
    if node.op_type == "Conv":
        return Layer(node, weights, 0)
    is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1 and not attribute(node, "transA")
    return Layer(node, weights, 0 if attribute(node, "transB") else 1) if weights.ndim == 2 and is_plain else None
