"""Writes a placement into a model: as Q/DQ nodes, or behind switches for the guard to try."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.quantize.editing import Editor, bias_reader, constant, is_op, operand, set_operand
from tensorkiln.quantize.grids import Grid, weight_grid
from tensorkiln.quantize.layers import Layer
from tensorkiln.quantize.placement import Placement, Site

# Leaves the products room in a 32-bit sum.
_LARGEST_INTEGER_BIAS = 2**30

Switches = dict[Site | str, str]  # for each site and each layer's weights, the input that turns its rounding on


@dataclass(frozen=True)
class Rewriter:
    model: ir.Model
    layers: Mapping[str, Layer]
    grids: Mapping[str, Grid]  # by tensor
    means: Mapping[str, np.ndarray]  # of each layer's input channels, for bias correction
    precision: str
    per_channel: bool
    has_integer_biases: bool  # as ONNX Runtime's kernels need

    def quantized(self, placement: Placement) -> ir.Model:
        editor = Editor(self.model)
        rounded = {name: self._round(editor, name) for name in dict.fromkeys(placement.sites.values())}
        for (node, place), tensor in placement.sites.items():
            editor.nodes[node].replace_input_with(place, rounded[tensor])
        for name in placement.layers:
            self._quantize_weights(editor, name, self.has_integer_biases and (name, 0) in placement.sites)
        return editor.finished()

    def switchable(self, placement: Placement) -> tuple[ir.Model, Switches]:
        """One model that computes what any part of the placement would, so that trying a part needs no build."""
        editor = Editor(self.model)
        switches: Switches = {}

        def choose(key: Site | str, on: ir.Graph, off: ir.Graph) -> ir.Value:
            switches[key] = editor.fresh("switch")
            switch = ir.val(switches[key], ir.DataType.BOOL, [])
            editor.graph.inputs.append(switch)
            for branch in (on, off):
                branch.outputs.append(branch[-1].outputs[0])
                branch.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
            return editor.add("If", "chosen", switch, then_branch=on, else_branch=off)

        for (name, place), tensor in placement.sites.items():
            on, off = _branch(), _branch()
            self._round(editor, tensor, on)
            editor.add("Identity", "exact", editor.values[tensor], into=off)
            editor.nodes[name].replace_input_with(place, choose((name, place), on, off))
        for name in placement.layers:
            node, layer, on, off = editor.nodes[name], self.layers[name], _branch(), _branch()
            grid = self._weight_grid(layer)
            weights = editor.weight("rounded", grid.rounded(layer.weights))
            source, _, *bias = node.inputs
            editor.add(node.op_type, "exact", *node.inputs, into=off, **node.attributes)
            product = editor.add(node.op_type, "rounded", source, weights, *bias, into=on, **node.attributes)
            if (shift := self._correction(name, grid)) is not None:
                shift = shift.reshape(-1, *[1] * (layer.weights.ndim - 2))
                editor.add("Add", "corrected", product, editor.weight("shift", shift), into=on)
            editor.take_over(node.outputs[0], choose(name, on, off))
        return editor.finished(), switches

    def _round(self, editor: Editor, tensor: str, into: ir.Graph | None = None) -> ir.Value:
        parameters = _parameters(editor, tensor, self.grids[tensor])
        levels = editor.add("QuantizeLinear", f"{tensor}/quantize", editor.values[tensor], *parameters, into=into)
        return editor.add("DequantizeLinear", f"{tensor}/dequantize", levels, *parameters, into=into)

    def _weight_grid(self, layer: Layer, least_scale: np.ndarray | float = 0.0) -> Grid:
        return weight_grid(layer.weights, layer.axis if self.per_channel else None, self.precision, least_scale)

    def _correction(self, name: str, grid: Grid) -> np.ndarray | None:
        layer = self.layers[name]
        return layer.lost_mean(grid.rounded(layer.weights), self.means[name]) if name in self.means else None

    def _quantize_weights(self, editor: Editor, name: str, is_integer_kernel: bool) -> None:
        node, layer = editor.nodes[name], self.layers[name]
        holder, place = _bias_site(node)
        bias = constant(operand(holder, place))
        channels = (layer.weights.shape[layer.axis],)
        is_integer = is_integer_kernel and node.op_type != "MatMul" and (bias is None or bias.shape == channels)
        step = self.grids[layer.source].scale if is_integer else None
        least_scale = 0.0 if step is None or bias is None else np.abs(bias) / step / _LARGEST_INTEGER_BIAS
        grid = self._weight_grid(layer, least_scale)
        node.replace_input_with(1, _dequantized(editor, f"{name}/weight", layer.weights, grid))

        if (shift := self._correction(name, grid)) is not None:
            bias = shift if bias is None else bias + shift
        if bias is None:
            return
        if step is not None:
            scale = np.asarray(step * grid.scale)
            bias_grid = Grid(scale, np.zeros(scale.shape, np.int32), 0 if scale.ndim else None)
            set_operand(node, 2, _dequantized(editor, f"{name}/bias", bias, bias_grid))
        elif holder.op_type == "MatMul":
            corrected = editor.add("Add", f"{name}/correct", node.outputs[0], editor.weight(f"{name}/bias", bias))
            editor.take_over(node.outputs[0], corrected)
        elif shift is not None:
            set_operand(holder, place, editor.weight(f"{name}/bias", bias))


def _bias_site(node: ir.Node) -> tuple[ir.Node, int]:
    """A MatMul's bias is in the Add that follows it."""
    found = bias_reader(node.outputs[0]) if node.op_type == "MatMul" else None
    return found if found and is_op(found[0], "Add") else (node, 2)


def _branch() -> ir.Graph:
    return ir.Graph([], [], nodes=[], name="branch")


def _parameters(editor: Editor, name: str, grid: Grid) -> tuple[ir.Value, ir.Value]:
    return editor.weight(f"{name}/scale", grid.scale), editor.weight(f"{name}/zero_point", grid.zero_point)


def _dequantized(editor: Editor, name: str, values: np.ndarray, grid: Grid) -> ir.Value:
    levels = editor.weight(f"{name}/levels", grid.quantize(values))
    return editor.add(
        "DequantizeLinear", f"{name}/dequantize", levels, *_parameters(editor, name, grid), axis=grid.axis
    )
