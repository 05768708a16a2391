"""Label a photo with a pretrained ResNet-50, put together with TensorKiln's layer API.

The first run downloads the weights (100 MB) from huggingface.co.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import tensorkiln as tk

REPOSITORY = "microsoft/resnet-50"
SIZE = 224
CROP_SHARE = 0.875
MEAN = np.array([0.485, 0.456, 0.406]).reshape(3, 1, 1)
STD = np.array([0.229, 0.224, 0.225]).reshape(3, 1, 1)


def resnet(weights: dict[str, np.ndarray], depths: list[int]) -> tk.Network:
    """A bottleneck ResNet from RGB bytes to probabilities. `weights` has the names that Transformers gives them."""
    net = tk.Network()

    def conv_norm(x: tk.Tensor, name: str, stride: int = 1) -> tk.Tensor:
        kernel = weights[f"{name}.convolution.weight"]
        x = net.conv(x, kernel, stride=stride, padding=kernel.shape[-1] // 2, name=name)
        norm = (weights[f"{name}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
        return net.batch_norm(x, *norm)

    def bottleneck(x: tk.Tensor, name: str, stride: int, is_first: bool) -> tk.Tensor:
        shortcut = conv_norm(x, f"{name}.shortcut", stride) if is_first else x
        x = net.relu(conv_norm(x, f"{name}.layer.0"))
        x = net.relu(conv_norm(x, f"{name}.layer.1", stride))
        return net.relu(conv_norm(x, f"{name}.layer.2") + shortcut)

    pixels = net.input("pixels", (1, SIZE, SIZE, 3), np.uint8)
    x = (net.transpose(net.cast(pixels, np.float32), (0, 3, 1, 2)) / 255 - MEAN) / STD
    x = net.relu(conv_norm(x, "resnet.embedder.embedder", stride=2))
    x = net.max_pool(x, 3, stride=2, padding=1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            x = bottleneck(x, f"resnet.encoder.stages.{stage}.layers.{block}", stride, is_first=block == 0)
    x = net.flatten(net.global_average_pool(x))
    x = net.linear(x, weights["classifier.1.weight"], weights["classifier.1.bias"])
    net.output(net.softmax(x, name="probabilities"))
    return net


def download(name: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(REPOSITORY, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(REPOSITORY, name))


def read_photo(path: Path | None) -> np.ndarray:
    if path is None:
        from skimage import data

        photo = Image.fromarray(data.chelsea())  # a cat, by Stefan van der Walt (CC0)
    else:
        photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    centre = ImageOps.fit(photo, (SIZE, SIZE), Image.Resampling.BICUBIC, bleed=(1 - CROP_SHARE) / 2)
    return np.asarray(centre)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="default: a cat that comes with scikit-image")
    parser.add_argument("--device", help="default: the GPU, or the CPU if there is none")
    parser.add_argument("--precision", default="fp16")
    arguments = parser.parse_args()

    pixels = read_photo(arguments.photo)
    config = json.loads(download("config.json").read_text(encoding="utf-8"))
    network = resnet(load_file(download("model.safetensors")), config["depths"])

    print(f"Building {REPOSITORY} ...", flush=True)
    started = time.perf_counter()
    # A network in memory is cached only on request, since its weights may be secret.
    engine = tk.build(network, precision=arguments.precision, device=arguments.device, cache_dir=tk.Cache().folder)
    print(f"Ready on {engine.device} in {engine.precision}, after {time.perf_counter() - started:.1f} s.\n")

    probabilities = engine.run(pixels)["probabilities"][0]
    for label in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[label]:7.1%}  {config['id2label'][str(label)]}")

    latency = np.median(engine.time_runs(pixels, runs=10, warmup=3, seconds=1)["latency"])
    print(f"\n{latency:.2f} ms for one image, copies included: {1000 / latency:,.0f} images/s.")


if __name__ == "__main__":
    try:
        main()
    except (tk.Error, OSError) as error:
        sys.exit(f"error: {error}")
