"""The engines and images that are timed."""

import os
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import skimage.data
import torch

import tensorkiln as tk
from benchmarks.exports import export
from benchmarks.models import MODELS

CORES = len(os.sched_getaffinity(0))
PAD = 114
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP_FRACTION = 0.875
LETTERBOX = tk.ImageInput("rgb", "bgr", pad=PAD)
IMAGENET = tk.ImageInput("rgb", "bgr", "crop", mean=MEAN, std=STD, crop_fraction=CROP_FRACTION, antialias=True)
_DISTINCT_JPEGS = 256


def build_detector(root: Path, options: Namespace) -> str:
    path, started = _exported("detector", root, options, batch=1), time.perf_counter()
    _build(path, options, options.effort, preprocess=LETTERBOX).save(root / "detector.engine")
    if "overhead" in options.parts:
        _build(path, options, options.effort).save(root / "tensors.engine")
    return f"Built the detector in {time.perf_counter() - started:.0f} s."


def build_classifier(root: Path, options: Namespace) -> str:
    path, started = _exported("resnet50", root, options, batch=2), time.perf_counter()
    if "folder" in options.parts:
        effort = 1 if options.effort is None else options.effort  # decoding sets the pace
        shapes = {"batch": tk.Range(1, options.batch, options.batch)}
        _build(path, options, effort, preprocess=IMAGENET, shapes=shapes).save(root / "resnet50.engine")
    return f"Built ResNet-50 in {time.perf_counter() - started:.0f} s."


def _exported(name: str, root: Path, options: Namespace, batch: int) -> Path:
    model = MODELS[name]
    with torch.no_grad():
        network, sample = model.network(options.small), model.sample(batch, options.small)
        return export(model, network, sample, root / f"{name}.onnx", open_sizes=batch > 1)


def _build(path: Path, options: Namespace, effort: int | None, **settings: object) -> tk.Engine:
    settings |= {} if effort is None else {"effort": effort}
    timings = options.timing_cache or path.with_suffix(".json")
    return tk.build(path, precision="fp16", device=options.device, cache_dir=None, timing_cache=timings, **settings)


def photos(sizes: list[tuple[int, int]]) -> list[np.ndarray]:
    """BGR crops of scikit-image's photos, with grain, so that they compress as a camera's do."""
    sources = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee()]

    def make(seed: int) -> np.ndarray:
        generator, source = np.random.default_rng(seed), sources[seed % len(sources)]
        top, left = generator.integers(0, 60, 2)
        height, width = sizes[seed]
        image = cv2.resize(source[top:, left:, ::-1], (width, height), interpolation=cv2.INTER_CUBIC)
        return np.clip(image + 5 * generator.standard_normal((height, width, 1), np.float32), 0, 255).astype(np.uint8)

    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(make, range(len(sizes))))


def write_jpegs(root: Path, options: Namespace) -> str:
    """About 500 by 375, as ImageNet's are. Most files are links to a few hundred."""
    folder, count = root / "photos", options.files
    folder.mkdir()
    shorter = np.random.default_rng(0).integers(300, 451, min(count, _DISTINCT_JPEGS)).tolist()
    sizes = [(side, 500) if place % 4 else (500, side) for place, side in enumerate(shorter)]
    paths = [folder / f"{place:06}.jpg" for place in range(count)]
    for path, image in zip(paths, photos(sizes), strict=False):
        cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 92])
    for place in range(len(sizes), count):
        paths[place].hardlink_to(paths[place % len(sizes)])
    return f"Wrote {count:,} JPEGs."
