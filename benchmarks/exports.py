"""Export the catalogue's models to ONNX: `python -m benchmarks.exports --small --open --out DIR bert vit`."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.models import MODELS, Model

EXPORTERS = ("torchscript", "dynamo")
TEXT_INPUTS = ("input_ids", "attention_mask")


def open_axes(name: str) -> dict[int, str]:
    return {0: "batch", 1: "sequence"} if name in TEXT_INPUTS else {0: "batch"}


def export(
    model: Model,
    network: nn.Module,
    sample: dict[str, Tensor],
    path: Path,
    exporter: str = "torchscript",
    open_sizes: bool = False,
) -> Path:
    """Write one ONNX file. With `open_sizes`, its inputs have the dimensions "batch" and, for text, "sequence".

    Open sizes need a sample whose batch is at least 2, since the dynamo exporter takes a 1 for a constant.
    """
    tensors = tuple(sample.values())
    options: dict[str, Any]
    if exporter == "dynamo":
        # The exporter's optimizer deletes additions of small constants.
        options = {"dynamo": True, "optimize": False, "external_data": False, "verbose": False}
        if open_sizes:
            shapes = tuple(open_axes(name) for name in sample)
            options["dynamic_shapes"] = (shapes,) if hasattr(network, "inputs") else shapes
    else:
        options = {"dynamo": False, "opset_version": 17}
        if open_sizes:
            options["dynamic_axes"] = {name: open_axes(name) for name in (*model.inputs, *model.outputs)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # tracing warns at every Python condition on a shape
        torch.onnx.export(
            network, tensors, str(path), input_names=list(model.inputs), output_names=list(model.outputs), **options
        )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exports", description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--out", type=Path, required=True, help="folder for each NAME.onnx and its inputs, NAME.npz")
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--small", action="store_true", help="few and narrow layers")
    parser.add_argument("--open", action="store_true", help="leave the batch and the sequence length open")
    parser.add_argument("--batch", type=int, default=2)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        model = MODELS[name]
        network, sample = model.network(options.small), model.sample(options.batch, options.small)
        for exporter in options.exporters:
            path = options.out / f"{name}_{exporter}_{'open' if options.open else 'static'}.onnx"
            export(model, network, sample, path, exporter, options.open)
            np.savez(path.with_suffix(".npz"), **{key: tensor.numpy() for key, tensor in sample.items()})
            print(path, flush=True)


if __name__ == "__main__":
    main()
