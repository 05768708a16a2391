"""A torch.fx rewrite that hands conv + ReLU, and conv + add + ReLU, to cuDNN as single calls."""

import operator

import torch
from torch import Tensor, fx, nn


class FusedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias
        self.geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if shortcut is None:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, *self.geometry)
        return torch.cudnn_convolution_add_relu(x, self.weight, shortcut, 1.0, self.bias, *self.geometry)


def fuse_convs(network: fx.GraphModule) -> int:
    """Rewrite a network whose BatchNorms are folded, in place. Returns the number of convs fused."""
    graph = network.graph
    count = 0
    for relu in [node for node in graph.nodes if _is_relu(network, node)]:
        source = relu.args[0]
        if _conv_of(network, source):
            conv_node, shortcuts = source, []
        elif source.target in (operator.add, operator.iadd, torch.add) and len(source.users) == 1:
            conv_node, *shortcuts = sorted(source.args, key=lambda term: _conv_of(network, term) is None)
        else:
            continue
        conv = _conv_of(network, conv_node)
        if conv is None or not all(isinstance(shortcut, fx.Node) for shortcut in shortcuts):
            continue
        for shortcut in shortcuts:
            _take_bias(conv, _conv_of(network, shortcut))
        name = f"fused_conv_{count}"
        network.add_submodule(name, FusedConv(conv))
        with graph.inserting_before(relu):
            relu.replace_all_uses_with(graph.call_module(name, (conv_node.args[0], *shortcuts)))
        for node in dict.fromkeys([relu, source, conv_node]):
            graph.erase_node(node)
        count += 1
    network.recompile()
    return count


def _is_relu(network: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_module":
        return isinstance(network.get_submodule(node.target), nn.ReLU)
    return node.target in (torch.relu, nn.functional.relu)


def _conv_of(network: fx.GraphModule, node: object) -> nn.Conv2d | None:
    """The node's dense conv, if only one other node reads it. Depthwise convs are left to their own kernels."""
    if not isinstance(node, fx.Node) or node.op != "call_module" or len(node.users) != 1:
        return None
    layer = network.get_submodule(node.target)
    return layer if isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.padding_mode == "zeros" else None


def _take_bias(conv: nn.Conv2d, shortcut: nn.Conv2d | None) -> None:
    """PyTorch adds a plain conv's bias in a kernel of its own; the fused conv adds it for nothing."""
    if shortcut is not None and shortcut.bias is not None and conv.bias is not None:
        conv.bias = nn.Parameter(conv.bias + shortcut.bias, requires_grad=False)
        shortcut.bias = None
