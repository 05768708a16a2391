"""PyTorch at its best for inference: FP16, channels-last, BatchNorm folded, static buffers."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse as fold_batch_norms

from benchmarks.fused_convs import fuse_convs
from benchmarks.models import Transformer

Call = Callable[[], Any]  # starts one inference and returns its outputs, without waiting
LEAN_ATTENTION = "lean"


class NotApplicable(Exception):
    """The peer is not installed, or has nothing to offer for this model."""


def to_half(tensor: Tensor, device: str) -> Tensor:
    tensor = tensor.to(device, torch.float16 if tensor.is_floating_point() else tensor.dtype)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def half_network(network: nn.Module, device: str) -> nn.Module:
    """A copy that is ready for inputs from `to_half`."""
    if any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()):
        network = fold_batch_norms(network)
    else:
        network = copy.deepcopy(network)
    if isinstance(network, Transformer):
        _use_lean_attention(network.model.config)
    return network.to(device, torch.float16, memory_format=torch.channels_last).eval().requires_grad_(False)


def _use_lean_attention(config: Any) -> None:
    """Keep `transformers` from slowing an encoder down.

    Left alone, it waits for the GPU to look at the mask. When compiled or captured it makes a square mask even where
    nothing is masked, which rules out flash attention and is converted again in every layer.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    AttentionInterface.register(LEAN_ATTENTION, sdpa_attention_forward)
    AttentionMaskInterface.register(LEAN_ATTENTION, _additive_padding_mask)
    config._attn_implementation = LEAN_ATTENTION


def _additive_padding_mask(attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
    if attention_mask is None:
        return None
    return (~attention_mask[:, None, None, :].bool()).half() * torch.finfo(torch.float16).min


class Replay:
    """A call, captured as a CUDA graph."""

    def __init__(self, call: Call) -> None:
        self.call = call  # keeps alive the weights and inputs that the graph reads
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # also restores the current stream if the capture fails
            for _ in range(3):
                call()  # libraries tune and allocate in their first calls
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.outputs = call()

    def __call__(self) -> Any:
        self.graph.replay()
        return self.outputs


class _Compiled(Exception):
    pass


def compile_without_running(network: nn.Module, inputs: Sequence[Tensor]) -> Call:
    """Do torch.compile's work on the CPU now, and leave its first run for later.

    The first run times kernels to choose among them, so it must wait until nothing else uses the GPU.
    """
    may_run = False

    def backend(graph: fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        compiled = torch._inductor.compile(graph, examples)

        def run(*arguments: Tensor) -> Any:
            if not may_run:
                raise _Compiled
            return compiled(*arguments)

        return run

    module = torch.compile(network, backend=backend, dynamic=False)
    with contextlib.suppress(_Compiled):
        module(*inputs)
    may_run = True
    return lambda: module(*inputs)


def max_autotune(network: nn.Module, inputs: Sequence[Tensor]) -> Call:
    module = torch.compile(network, mode="max-autotune-no-cudagraphs", dynamic=False)
    return Replay(lambda: module(*inputs))


def cudnn_fused(network: nn.Module, inputs: Sequence[Tensor]) -> Call:
    if not isinstance(network, fx.GraphModule) or not fuse_convs(fused := copy.deepcopy(network)):
        raise NotApplicable("no conv is followed by a ReLU")
    return Replay(lambda: fused(*inputs))
