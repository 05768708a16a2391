"""Random weights that keep activations near 1 and let every layer show in the output.

Libraries' own initial values hide faults: they start biases, heads and layer scales at or near zero, and BatchNorm as
the identity.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

NORMS = (nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm)


@torch.no_grad()
def randomize(network: nn.Module, sample: Sequence[Tensor], seed: int) -> None:
    """Redraw every parameter, and take BatchNorm's statistics from `sample`."""
    generator = torch.Generator().manual_seed(seed)
    for layer in network.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            _draw(layer, name, parameter, generator)
    network.eval().requires_grad_(False)
    batch_norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    if batch_norms:
        for layer in batch_norms:
            layer.train().momentum = 1.0
        network(*sample)
        network.eval()


def _draw(layer: nn.Module, name: str, parameter: Tensor, generator: torch.Generator) -> None:
    if isinstance(layer, nn.BatchNorm2d):
        # A positive shift keeps a deep random network out of the chaos that would blow up FP16's rounding.
        low, high = (0.4, 0.8) if name == "weight" else (-0.1, 0.9)
        parameter.uniform_(low, high, generator=generator)
    elif name.endswith("bias"):
        parameter.normal_(0, 0.1, generator=generator)
    elif isinstance(layer, NORMS):
        parameter.uniform_(0.7, 1.3, generator=generator)
    elif name.endswith("weight") and not isinstance(layer, nn.Embedding):
        # At full gain, a dozen attention layers would make all tokens alike.
        gain = 0.7 if isinstance(layer, nn.Linear) else 1.0
        parameter.normal_(0, gain * parameter[0].numel() ** -0.5, generator=generator)
    else:  # embeddings, class tokens, position tables, layer scales
        parameter.normal_(0, 0.5, generator=generator)
