"""Which nodes read which tensors in 8 bits.

A tensor has one Q/DQ pair, for all the readers that take it. On the GPU only a layer's input needs one, since all that
follows the product runs in its epilogue. ONNX Runtime's integer convolutions and sums need one on their result too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from tensorkiln.quantize.calibration import Span
from tensorkiln.quantize.editing import attribute, constant, is_op, name_of, only_reader
from tensorkiln.quantize.layers import Layer

Site = tuple[str, int]  # a node's name, and the place of one of its inputs

# These may read a tensor in 8 bits when a layer does, so that it is not stored twice.
_SHARERS = ("Add", "Sum", "Mul", "MaxPool", "Concat", "Resize", "AveragePool", "GlobalAveragePool", "Shape")
# Sharing a scale may cost a tensor one bit.
_MOST_WIDENING = 2


@dataclass
class Placement:
    layers: list[str] = field(default_factory=list)  # whose weights are in 8 bits
    sites: dict[Site, str] = field(default_factory=dict)  # the tensor that is rounded at each
    # The sites where a node's own choice of 8 bits loses something. These nodes are what the guard can move.
    costs: dict[str, set[Site]] = field(default_factory=lambda: defaultdict(set))

    def round_at(self, node: ir.Node, place: int, for_sake_of: ir.Node | None) -> None:
        site = name_of(node), place
        self.sites[site] = name_of(node.inputs[place])
        if for_sake_of is not None:
            self.costs[name_of(for_sake_of)].add(site)


@dataclass(frozen=True)
class Placer:
    graph: ir.Graph
    layers: Mapping[str, Layer]
    for_cpu: bool
    folds_relu: bool  # whether a range can start at zero, and so do a ReLU's work

    def place(
        self,
        skipped: Collection[str],
        has_span: Callable[[str], bool] = lambda tensor: True,
        have_one_scale: Callable[[str, str], bool] = lambda source, result: True,
    ) -> Placement:
        """Without the last two, this gives every site that could be of use."""
        placement = Placement()
        stored: set[ir.Value | None] = set()
        for name, layer in self.layers.items():
            if name not in skipped and has_span(layer.source):
                placement.layers.append(name)
                placement.round_at(layer.node, 0, layer.node)
                stored.add(layer.node.inputs[0])
        if self.for_cpu:
            for node in self.graph:
                is_conv = node.op_type == "Conv" and (name_of(node), 0) in placement.sites
                is_sum = is_op(node, "Add") and node.name not in skipped and stored.issuperset(node.inputs)
                if (is_conv or is_sum) and has_span(name_of(result := self._activated(node))):
                    stored.add(result)
                    own_inputs = [(node, place) for place in range(2 if is_sum else 0)]
                    for reader, place in (*own_inputs, *result.uses()):
                        if reader.graph is self.graph:
                            placement.round_at(reader, place, node)
        for node in reversed(self.graph):
            for result in node.outputs:
                if result in stored and self._share(result, placement, skipped) and node.name not in skipped:
                    for place, source in moved_inputs(node):
                        if have_one_scale(name_of(source), name_of(result)):
                            placement.round_at(node, place, None)
                            stored.add(source)
        return placement

    def _activated(self, node: ir.Node) -> ir.Value:
        reader = only_reader(node.outputs[0])
        is_folded = self.folds_relu and reader is not None and is_op(reader, "Relu", "Clip")
        return (reader if reader and is_folded else node).outputs[0]

    def _share(self, value: ir.Value, placement: Placement, skipped: Collection[str]) -> bool:
        """Have all readers take the 8-bit tensor, if they all can. Otherwise the float one is stored anyway."""
        others = [use for use in value.uses() if (use.node.name, use.idx) not in placement.sites]
        if value.is_graph_output() or not all(
            node.graph is self.graph and is_op(node, *_SHARERS) and node.name not in skipped for node, _ in others
        ):
            return False
        for node, place in others:
            placement.round_at(node, place, None if node.op_type == "Shape" else node)
        return True


def moved_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The inputs that a node only picks values from. Rounding these or its result, at one scale, is the same."""
    picks = is_op(node, "MaxPool") or (is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest")
    inputs = node.inputs if is_op(node, "Concat") else node.inputs[:1] if picks and len(node.outputs) == 1 else ()
    return [(place, value) for place, value in enumerate(inputs) if value is not None and constant(value) is None]


def unify_spans(
    graph: ir.Graph, placement: Placement, spans: Mapping[str, Span], fixed: Collection[str]
) -> dict[str, Span]:
    """`spans`, with one range on both sides of MaxPool, Concat and Resize where that costs little."""
    groups = {name: [name] for name in placement.sites.values() if name in spans}
    followers: set[str] = set()  # tensors that are read by such a node alone, and whose own range is of no account

    def hull(names: list[str]) -> Span:
        lows, highs = zip(*(spans[name] for name in names if name not in followers), strict=True)
        return min(lows), max(highs)

    def tolerates(name: str, span: Span) -> bool:
        if name in fixed:
            return span == spans[name]
        return name in followers or span[1] - span[0] <= _MOST_WIDENING * (spans[name][1] - spans[name][0])

    for node in reversed(graph):
        for place, value in moved_inputs(node):
            source, result = name_of(value), name_of(node.outputs[0])
            if (name_of(node), place) not in placement.sites or result not in groups:
                continue
            if only_reader(value) is node and source not in fixed:
                followers.add(source)
                groups[source] = [source]
            if source in groups and groups[source] is not groups[result]:
                merged = groups[source] + groups[result]
                if all(tolerates(name, hull(merged)) for name in merged):
                    groups |= dict.fromkeys(merged, merged)
    return {name: hull(group) for name, group in groups.items() if not followers.issuperset(group)}
