"""Export classifiers with their published weights: `python -m benchmarks.pretrained --out DIR resnet50`."""

import argparse
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Classifier:
    repository: str  # on huggingface.co
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


SIDE = 224
CLASSIFIERS = {
    "resnet50": Classifier("microsoft/resnet-50"),
    "efficientnet_b0": Classifier("timm/efficientnet_b0.ra_in1k"),
    "vit": Classifier("google/vit-base-patch16-224", (0.5,) * 3, (0.5,) * 3),
}


def export(name: str, path: Path) -> None:
    import torch

    repository = CLASSIFIERS[name].repository
    if repository.startswith("timm/"):
        import timm

        network = timm.create_model(f"hf_hub:{repository}", pretrained=True)
    else:
        from transformers import AutoModelForImageClassification

        network = AutoModelForImageClassification.from_pretrained(repository)
    names = {"input_names": ["image"], "output_names": ["logits"]}
    axes = {"image": {0: "batch"}, "logits": {0: "batch"}}
    sample = torch.zeros(2, 3, SIDE, SIDE)
    torch.onnx.export(network.eval(), (sample,), str(path), dynamo=False, opset_version=20, dynamic_axes=axes, **names)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("models", nargs="+", choices=CLASSIFIERS)
    parser.add_argument("--out", type=Path, required=True, help="folder for each NAME.onnx")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        export(name, options.out / f"{name}.onnx")


if __name__ == "__main__":
    main()
