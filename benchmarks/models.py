"""The catalogue of models, each in its full size and in a small configuration for tests."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.networks import Detector, UNet
from benchmarks.weights import randomize

SMALL_VOCABULARY = 512
NARROW = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}


@dataclass(frozen=True)
class Model:
    """How to make a network and inputs for it. Pairs are (full size, small)."""

    define: Callable[[bool], nn.Module]
    lengths: tuple[int, int]  # an image's side, or the number of tokens or audio frames
    inputs: tuple[str, ...] = ("image",)
    outputs: tuple[str, ...] = ("logits",)
    batches: tuple[int, ...] = (1, 7, 32)  # what the benchmark runs unless told otherwise

    def network(self, small: bool = False, seed: int = 0) -> nn.Module:
        network = self.define(small)
        randomize(network, tuple(self.sample(32 if small else 4, small, seed=seed + 1000).values()), seed)
        return network

    def sample(self, batch: int, small: bool = False, length: int | None = None, seed: int = 1) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return {name: _random_input(name, batch, length or self.lengths[small], generator) for name in self.inputs}


def _random_input(name: str, batch: int, length: int, generator: torch.Generator) -> Tensor:
    if name == "input_ids":
        return torch.randint(SMALL_VOCABULARY, (batch, length), generator=generator)
    if name == "attention_mask":
        used = torch.randint(length // 2, length, (batch, 1), generator=generator)
        return (torch.arange(length) < used).long()
    if name == "input_features":
        return torch.randn(batch, 80, length, generator=generator)
    # Pure noise would average out in a global pool, and every image would get the same answer.
    blobs = functional.interpolate(torch.randn(batch, 3, 4, 4, generator=generator), size=length, mode="bilinear")
    tint = torch.randn(batch, 3, 1, 1, generator=generator)
    grain = torch.rand(batch, 1, 1, 1, generator=generator) * torch.randn(blobs.shape, generator=generator)
    return 0.7 * (blobs + tint) + grain


class Transformer(nn.Module):
    """A `transformers` model that takes tensors by position and returns a plain tuple."""

    def __init__(self, name: str, config: dict[str, Any], inputs: tuple[str, ...], outputs: tuple[str, ...]) -> None:
        import transformers

        super().__init__()
        kind = _whisper_encoder() if name == "WhisperEncoder" else getattr(transformers, name)
        self.model = kind(kind.config_class(**config))
        self.inputs = tuple("pixel_values" if name == "image" else name for name in inputs)
        self.outputs = outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


def _whisper_encoder() -> Any:
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    return WhisperEncoder


def _transformer(name: str, full: dict[str, Any], narrow: dict[str, Any], **fields: Any) -> Model:
    def define(small: bool) -> nn.Module:
        return Transformer(name, narrow if small else full, model.inputs, model.outputs)

    model = Model(define, **fields)
    return model


def _torchvision(name: str, small: bool) -> nn.Module:
    from torchvision import models

    if not small:
        return models.get_model(name)
    if name == "resnet50":
        return models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], num_classes=10, width_per_group=8)
    if name == "efficientnet_b0":
        stage = models.efficientnet.MBConvConfig
        stages = [stage(1, 3, 1, 16, 8, 1), stage(6, 3, 2, 8, 16, 2), stage(6, 5, 2, 16, 24, 2)]
        return models.EfficientNet(stages, dropout=0.2, num_classes=10)
    if name == "mobilenet_v3_large":
        return models.mobilenet_v3_small(width_mult=0.5, num_classes=10)
    if name == "convnext_tiny":
        stage = models.convnext.CNBlockConfig
        return models.ConvNeXt([stage(32, 64, 1), stage(64, None, 1)], num_classes=10)
    if name == "densenet121":
        return models.DenseNet(8, (2, 2), 16, num_classes=10)
    return models.SwinTransformer([4, 4], 32, [2, 2], [1, 2], [4, 4], num_classes=10)


def _classifier(name: str, **fields: Any) -> Model:
    return Model(partial(_torchvision, name), (224, 32), **fields)


def _detr(small: bool) -> nn.Module:
    from transformers import ResNetConfig

    config: dict[str, Any] = {"num_labels": 91}
    backbone: dict[str, Any] = {}
    if small:
        backbone = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}
        config = {"num_labels": 5, "d_model": 64, "num_queries": 10}
        for part in ("encoder", "decoder"):
            config |= {f"{part}_layers": 2, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 128}
    config["backbone_config"] = ResNetConfig(**backbone)
    return Transformer("DetrForObjectDetection", config, ("image",), ("logits", "pred_boxes"))


_TEXT = {"lengths": (128, 16), "inputs": ("input_ids", "attention_mask")}
_ENCODED = ("last_hidden_state", "pooler_output")
_NARROW_BERT = NARROW | {"vocab_size": SMALL_VOCABULARY}
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_NARROW_GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 128, "vocab_size": SMALL_VOCABULARY}
_NARROW_WHISPER = {"d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 128}

HEADLINE = {
    "resnet50": _classifier("resnet50", batches=(1, 128)),
    "efficientnet_b0": _classifier("efficientnet_b0", batches=(1, 128)),
    "detector": Model(
        lambda small: Detector(64, 8, 5) if small else Detector(640),
        (640, 64),
        outputs=("boxes", "scores"),
        batches=(1, 32),
    ),
    "bert": _transformer("BertModel", {}, _NARROW_BERT, outputs=_ENCODED, batches=(1, 64), **_TEXT),
    "vit": _transformer(
        "ViTForImageClassification",
        {"num_labels": 1000},
        NARROW | {"num_labels": 10, "image_size": 32, "patch_size": 8},
        lengths=(224, 32),
        batches=(1, 64),
    ),
}
UNTUNED = {
    "mobilenet_v3": _classifier("mobilenet_v3_large"),
    "convnext": _classifier("convnext_tiny"),
    "densenet121": _classifier("densenet121"),
    "swin": _classifier("swin_t"),
    "unet": Model(lambda small: UNet((8, 16, 32) if small else (32, 64, 128, 256, 512)), (256, 32)),
    "minilm": _transformer("BertModel", _MINILM, _NARROW_BERT, outputs=_ENCODED, **_TEXT),
}
MODELS = {
    **HEADLINE,
    **UNTUNED,
    "gpt2": _transformer(
        "GPT2LMHeadModel",
        {"use_cache": False},
        _NARROW_GPT2 | {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0},
        **_TEXT,
    ),
    "detr": Model(_detr, (640, 32), outputs=("logits", "pred_boxes")),
    "whisper_encoder": _transformer(
        "WhisperEncoder",
        {},
        _NARROW_WHISPER | {"max_source_positions": 24},
        lengths=(3000, 48),
        inputs=("input_features",),
        outputs=("last_hidden_state",),
    ),
}
