"""A folder of JPEGs through ResNet-50, to logits on the host."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import io
from torchvision.transforms.v2 import functional

import tensorkiln as tk
from benchmarks import peers
from benchmarks.images import first_pass
from benchmarks.images.figures import Figures, difference, rate, rate_and_load
from benchmarks.images.material import CORES, CROP_FRACTION, MEAN, STD
from benchmarks.models import MODELS
from tensorkiln.vision.files import decode, read_bytes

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
    """Both feed one CUDA graph of the network in FP16, with cuDNN's fused convolutions.

    They keep a steady pace, so a third of the folder is enough: a whole number of batches for each worker.
    """

    def __init__(self, paths: Sequence[Path], options: Namespace) -> None:
        model, self.device, self.batch = MODELS["resnet50"], options.device, options.batch
        self.paths = paths[: -(-len(paths) // (3 * CORES * self.batch)) * CORES * self.batch]
        self.side, is_cuda = model.lengths[options.small], options.device == "cuda"
        network = peers.half_network(model.network(options.small), self.device)
        self.input = peers.to_half(torch.zeros(self.batch, 3, self.side, self.side), self.device)
        self.network = peers.cudnn_fused(network, [self.input]) if is_cuda else partial(network, self.input)
        self.mean, self.std = (
            255 * torch.tensor(numbers, device=self.device)[:, None, None] for numbers in (MEAN, STD)
        )
        crops = Crops(self.paths, self.side)
        self.loader = DataLoader(crops, self.batch, num_workers=CORES, pin_memory=is_cuda, persistent_workers=True)

    def with_data_loader(self) -> np.ndarray:
        batches = (crops.to(self.device, non_blocking=True).permute(0, 3, 1, 2) for crops in self.loader)
        return torch.cat(list(map(self._classify, batches))).cpu().numpy()

    def with_gpu_decoder(self) -> np.ndarray:
        """A thread each reads, decodes and resizes."""

        def read(start: int) -> list[Tensor]:
            return [io.read_file(str(path)) for path in self.paths[start : start + self.batch]]

        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as decoder:
            files = [reader.submit(read, start) for start in range(0, len(self.paths), self.batch)]
            decoded = decoder.map(lambda batch: io.decode_jpeg(batch.result(), device=self.device), files)
            batches = (torch.stack([centre_crop(image, self.side) for image in images]) for images in decoded)
            return torch.cat(list(map(self._classify, batches))).cpu().numpy()

    def _classify(self, crops: Tensor) -> Tensor:
        torch.div(crops - self.mean, self.std, out=self.input[: len(crops)])
        return self.network()[: len(crops)].clone()


def _logits(engine: tk.Engine, items: Sequence[object], decoder: str = "auto") -> list[np.ndarray]:
    return [result["logits"][0] for result in engine.map(items, decoder=decoder)]


def measure(root: Path, options: Namespace) -> Figures:
    paths = tk.image_files(root / "photos")
    kilobytes = np.mean([path.stat().st_size for path in paths[:256]]) / 1000
    figures = Figures(f"{len(paths):,} JPEGs of {kilobytes:.0f} kB through ResNet-50, in batches of {options.batch}")
    logger = logging.getLogger("tensorkiln.runtime")  # says whether nvJPEG is used, and why not
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler(sys.stdout))
    with tk.load(root / "resnet50.engine") as engine:
        ours = partial(_logits, engine, paths)
        ours()
        first_pass.wait_for_decoders()
        our_rate, logits = rate(ours)
        figures.add(OURS, our_rate, "images/s")
        _break_down(figures, engine, paths, options)
    first_rate = first_pass.in_new_process(root / "resnet50.engine", root / "photos")
    figures.add(f"{OURS}, on a new process's first pass", first_rate, "images/s")

    rivals, rates, errors = Peers(paths, options), [], []
    for name, run in (("torchvision's GPU decoder", rivals.with_gpu_decoder), ("DataLoader", rivals.with_data_loader)):
        try:
            first_rate, (their_rate, theirs) = rate(run, passes=1)[0], rate(run, passes=1)
        except Exception as error:
            figures.fail(name, error)
        else:
            rates.append(max(first_rate, their_rate))
            errors.append(difference(logits[: len(theirs)], theirs))
            figures.add(name, rates[-1], "images/s", f"differs from ours by {errors[-1]:.1e}")
            figures.add(f"{name}, on its first {len(theirs):,}", first_rate, "images/s")
    ratio = our_rate / max(rates)
    is_met = ratio >= 2 and min(errors) < _TOLERANCE
    figures.judge("ours over the best peer", ratio, "x", is_met, "2x, with the same outputs")
    return figures


def _break_down(figures: Figures, engine: tk.Engine, paths: list[Path], options: Namespace) -> None:
    decoded, some = list(map(decode, paths[: options.batch])), paths[: len(paths) // 4]

    def only(step: Callable[[Path], Sized], threads: int) -> Sequence[object]:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda first: [len(step(path)) for path in some[first::threads]], range(threads)))
        return some

    def with_threads(threads: int) -> Sequence[object]:
        with mock.patch("tensorkiln.runtime.mapping.usable_cores", lambda: threads):
            return _logits(engine, some, "opencv")

    fewer = sorted({CORES * 3 // 4, CORES // 2} - {0})
    stages = {
        "ours with decoder='opencv'": partial(_logits, engine, some, "opencv"),
        "ours on images that are decoded already": partial(
            _logits, engine, decoded * (len(some) // len(decoded)), "opencv"
        ),
        **{f"ours with decoder='opencv', on {n} threads": partial(with_threads, n) for n in fewer},
        "reading files alone, on one thread": partial(only, read_bytes, 1),
        f"reading and decoding alone, on {CORES} threads": partial(only, decode, CORES),
    }
    for name, run in stages.items():
        run()
        images_a_second, load = rate_and_load(run)
        figures.add(name, images_a_second, "images/s", load)
    if options.device == "cuda":
        figures.add("one batch's compute", float(np.median(engine.time_runs(decoded, 5, 1)["compute"])), "ms")
