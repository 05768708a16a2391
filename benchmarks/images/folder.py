"""A folder of JPEGs through ResNet-50, to logits on the host."""

import logging
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import io
from torchvision.transforms.v2 import functional

import tensorkiln as tk
from benchmarks import peers
from benchmarks.images.figures import Figures, difference
from benchmarks.images.material import CORES, CROP_FRACTION, MEAN, STD
from benchmarks.models import MODELS
from tensorkiln.vision.files import decode

OURS = "tensorkiln"
_TOLERANCE = 3e-2


def centre_crop(image: Tensor | Image.Image, side: int) -> Tensor | Image.Image:
    return functional.center_crop(functional.resize(image, [int(side / CROP_FRACTION)], antialias=True), [side, side])


class Crops(Dataset):
    """Bytes, since normalising on the GPU leaves the workers less to do."""

    def __init__(self, paths: Sequence[Path], side: int) -> None:
        self.paths, self.side = paths, side

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, place: int) -> Tensor:
        return torch.from_numpy(np.array(centre_crop(Image.open(self.paths[place]), self.side)))


class Peers:
    """Both feed one CUDA graph of the network in FP16, with cuDNN's fused convolutions."""

    def __init__(self, paths: Sequence[Path], options: Namespace) -> None:
        model, self.device, self.batch = MODELS["resnet50"], options.device, options.batch
        self.paths, self.side, is_cuda = paths, model.lengths[options.small], options.device == "cuda"
        network = peers.half_network(model.network(options.small), self.device)
        self.input = peers.to_half(torch.zeros(self.batch, 3, self.side, self.side), self.device)
        self.network = peers.cudnn_fused(network, [self.input]) if is_cuda else partial(network, self.input)
        self.mean, self.std = (
            255 * torch.tensor(numbers, device=self.device)[:, None, None] for numbers in (MEAN, STD)
        )
        crops = Crops(paths, self.side)
        self.loader = DataLoader(crops, self.batch, num_workers=CORES, pin_memory=is_cuda, persistent_workers=True)

    def with_data_loader(self) -> np.ndarray:
        batches = (crops.to(self.device, non_blocking=True).permute(0, 3, 1, 2) for crops in self.loader)
        return torch.cat(list(map(self._classify, batches))).cpu().numpy()

    def with_gpu_decoder(self) -> np.ndarray:
        """A thread each reads, decodes and resizes. They keep a steady pace, so a third of the folder is enough."""

        def read(start: int) -> list[Tensor]:
            return [io.read_file(str(path)) for path in self.paths[start : start + self.batch]]

        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as decoder:
            files = [reader.submit(read, start) for start in range(0, len(self.paths) // 3, self.batch)]
            decoded = decoder.map(lambda batch: io.decode_jpeg(batch.result(), device=self.device), files)
            batches = (torch.stack([centre_crop(image, self.side) for image in images]) for images in decoded)
            return torch.cat(list(map(self._classify, batches))).cpu().numpy()

    def _classify(self, crops: Tensor) -> Tensor:
        torch.div(crops - self.mean, self.std, out=self.input[: len(crops)])
        return self.network()[: len(crops)].clone()


def _rate(run: Callable[[], Sequence[object]], passes: int = 2) -> tuple[float, Sequence[object]]:
    """Images a second in the best pass, and its results. The first pass starts workers and allocates."""
    rates = []
    for _ in range(passes):
        start = time.perf_counter()
        results = run()
        rates.append(len(results) / (time.perf_counter() - start))
    return max(rates), results


def measure(root: Path, options: Namespace) -> Figures:
    paths = tk.image_files(root / "photos")
    kilobytes = np.mean([path.stat().st_size for path in paths[:256]]) / 1000
    figures = Figures(f"{len(paths):,} JPEGs of {kilobytes:.0f} kB through ResNet-50, in batches of {options.batch}")
    rivals, rates, answers = Peers(paths, options), [], {}
    for name, run in (("DataLoader", rivals.with_data_loader), ("torchvision's GPU decoder", rivals.with_gpu_decoder)):
        try:
            rate, answers[name] = _rate(run)
        except Exception as error:
            figures.fail(name, error)
        else:
            rates.append(rate)
            figures.add(name, rate, "images/s")

    logger = logging.getLogger("tensorkiln.runtime")  # says which decoder is chosen, and why
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler(sys.stdout))
    with tk.load(root / "resnet50.engine") as engine:

        def ours(items: Sequence[object], decoder: str = "auto") -> list[np.ndarray]:
            return [result["logits"][0] for result in engine.map(items, decoder=decoder)]

        figures.add(f"{OURS}, with decoder='opencv'", _rate(partial(ours, paths, "opencv"))[0], "images/s")
        figures.add(
            f"{OURS}, while it chooses a decoder on its first pass",
            _rate(partial(ours, paths), passes=1)[0],
            "images/s",
        )
        our_rate, logits = _rate(partial(ours, paths), passes=1)
        errors = [difference(logits[: len(theirs)], theirs) for theirs in answers.values()]
        figures.add(OURS, our_rate, "images/s", "differs from them by " + " and ".join(f"{e:.1e}" for e in errors))
        ratio = our_rate / max(rates)
        is_met = ratio >= 2 and min(errors) < _TOLERANCE
        figures.judge("ours over the best peer", ratio, "x", is_met, "2x, with the same outputs")
        _break_down(figures, engine, ours, paths, options)
    return figures


def _break_down(figures: Figures, engine: tk.Engine, ours: Callable, paths: list[Path], options: Namespace) -> None:
    decoded = list(map(decode, paths[: options.batch]))
    half = paths[: len(paths) // 2]

    def only_decode() -> Sequence[object]:
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(lambda first: [decode(path).shape for path in half[first::CORES]], range(CORES)))
        return half

    stages = {
        "ours on images that are decoded already": partial(ours, decoded * (len(half) // len(decoded))),
        f"reading and decoding alone, on {CORES} threads": only_decode,
        "reading and decoding alone, on one": lambda: [decode(path).shape for path in paths[:128]],
        "ours with decoder='nvjpeg'": partial(ours, paths, "nvjpeg"),
    }
    for name, run in stages.items():
        try:
            figures.add(name, _rate(run, passes=1)[0], "images/s")
        except tk.Error as error:
            figures.fail(name, error)
    if options.device == "cuda":
        phases = engine.time_runs(decoded, runs=5, warmup=1)
        for phase in ("upload", "compute"):
            figures.add(f"one batch's {phase}", float(np.median(phases[phase])), "ms")
        figures.add("its first kernel, timed alone", engine.time_kernels(decoded, runs=2)[0]["ms"], "ms")
