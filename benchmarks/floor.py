"""The times below which no implementation can go much: one by arithmetic, one by bytes."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.timing import time_burst

WEIGHT_BYTES = {"fp16": 2, "bf16": 2, "int8": 1, "fp8": 1}


@dataclass(frozen=True)
class Work:
    flops: int  # of convs, matmuls and attention
    weights: int  # without embedding tables, of which only a few rows are read
    io_bytes: int

    @classmethod
    def of(cls, network: nn.Module, flops: int, inputs_and_outputs: Iterable[Tensor]) -> "Work":
        layers = [layer for layer in network.modules() if not isinstance(layer, nn.Embedding)]
        weights = sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))
        return cls(flops, weights, sum(tensor.nbytes for tensor in inputs_and_outputs))

    def floors(self, precision: str, ceilings: dict[str, float]) -> dict[str, float]:
        """Inputs, outputs and weights move once. Tensor cores are taken to be twice as fast in 8 bits."""
        width = WEIGHT_BYTES[precision]
        return {
            "floor_arithmetic_ms": self.flops / (ceilings["fp16_tflops"] * 1e9 * 2 / width),
            "floor_bytes_ms": (self.weights * width + self.io_bytes) / (ceilings["copy_gb_per_s"] * 1e6),
        }


def measure_ceilings(device: str) -> dict[str, float]:
    """The card's rates in a large FP16 matmul, and in a copy (bytes read plus bytes written)."""
    side = 8192 if device == "cuda" else 128
    left, right, product = torch.randn(3, side, side, dtype=torch.float16, device=device)
    source, copy = torch.randn(2, 2 * side * side, dtype=torch.float16, device=device)
    matmul_ms = min(time_burst(lambda: torch.mm(left, right.T, out=product), 5) for _ in range(3))
    copy_ms = min(time_burst(lambda: copy.copy_(source), 20) for _ in range(3))
    return {"fp16_tflops": 2 * side**3 / matmul_ms / 1e9, "copy_gb_per_s": 2 * source.nbytes / copy_ms / 1e6}
