"""A 1080p frame on the host, through letterbox and a YOLO-class detector, to outputs on the host."""

import itertools
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

import tensorkiln as tk
from benchmarks import peers
from benchmarks.images.figures import Figures, difference, median_ms
from benchmarks.images.material import PAD, photos
from benchmarks.models import MODELS

OURS = "tensorkiln"
_TOLERANCE = 2e-2
Pipeline = Callable[[np.ndarray], list[np.ndarray]]


class PeerNetwork:
    """The detector in PyTorch. Making this times nothing, so it can go on beside the builds."""

    def __init__(self, options: Namespace) -> None:
        model, self.device = MODELS["detector"], options.device
        self.side = model.lengths[options.small]
        self.resized = self.side * 9 // 16, self.side
        network = peers.half_network(model.network(options.small), self.device)
        self.input = peers.to_half(torch.full((1, 3, self.side, self.side), PAD / 255), self.device)
        self.calls = {"PyTorch": partial(network, self.input)}
        if self.device == "cuda" and not options.no_compile:
            self.calls["torch.compile"] = peers.compile_without_running(network, [self.input])

    def pipelines(self, name: str) -> dict[str, Pipeline]:
        """All GPU work is one CUDA graph, and the outputs stay in FP16."""
        graphed = peers.Replay if self.device == "cuda" else lambda call: call
        staged = torch.empty((*self.resized, 3), dtype=torch.uint8, pin_memory=self.device == "cuda")
        small = staged.to(self.device)
        whole = torch.empty((1080, 1920, 3), dtype=torch.uint8, device=self.device)

        def detect(bgr: Tensor) -> list[Tensor]:
            torch.div(bgr.flip(0), 255, out=self.input[0, :, : self.resized[0]])
            return self.calls[name]()

        from_small = graphed(lambda: detect(small.permute(2, 0, 1)))
        from_whole = graphed(lambda: detect(functional.resize(whole.permute(2, 0, 1), self.resized, antialias=False)))

        def with_opencv(frame: np.ndarray) -> list[np.ndarray]:
            cv2.resize(frame, self.resized[::-1], dst=staged.numpy())
            small.copy_(staged, non_blocking=True)
            return [output.cpu().numpy() for output in from_small()]

        def with_torchvision(frame: np.ndarray) -> list[np.ndarray]:
            whole.copy_(torch.from_numpy(frame))
            return [output.cpu().numpy() for output in from_whole()]

        return {f"OpenCV, then {name}": with_opencv, f"torchvision on the GPU, then {name}": with_torchvision}


def measure(root: Path, peer: PeerNetwork) -> Figures:
    figures = Figures("A 1080p frame to the detector's outputs, host to host")
    frames = photos([(1080, 1920)] * 8)
    camera = itertools.cycle(frames)
    with tk.load(root / "detector.engine") as engine:
        pipelines: dict[str, Pipeline] = {OURS: lambda frame: list(engine.run(frame).values())}
        for name in peer.calls:
            try:
                pipelines |= peer.pipelines(name)
            except Exception as error:
                figures.fail(name, error)
        times = median_ms({name: lambda run=run: run(next(camera)) for name, run in pipelines.items()}, repeats=30)
        ours, errors = pipelines[OURS](frames[0]), []
        for name, run in pipelines.items():
            errors.append(max(map(difference, ours, run(frames[0]))))
            figures.add(name, times[name], "ms", "" if name == OURS else f"differs from ours by {errors[-1]:.1e}")
        ratio = min(ms for name, ms in times.items() if name != OURS) / times[OURS]
        is_met = ratio >= 2 and all(error < _TOLERANCE for error in errors)
        figures.judge("the best peer's latency over ours", ratio, "x", is_met, "2x, with the same outputs")
        if peer.device == "cuda":
            _break_down(figures, engine, peer, lambda: next(camera))
    return figures


def _break_down(figures: Figures, engine: tk.Engine, peer: PeerNetwork, next_frame: Callable[[], np.ndarray]) -> None:
    runs = [engine.time_runs(next_frame(), runs=1, warmup=0) for _ in range(100)]
    phases = {phase: float(np.median([run[phase] for run in runs])) for phase in runs[0]}
    figures.add("ours: gathering rows, and queueing their upload", phases["upload"], "ms")
    figures.add("ours: kernels", phases["compute"], "ms", f"{len(engine.inspect()['kernels'])} launches")
    figures.add("ours: the first kernel, timed alone", engine.time_kernels(next_frame(), runs=3)[0]["ms"], "ms")
    outputs = list(engine.run(next_frame()).values())
    figures.add("ours: download", phases["download"], "ms", f"{sum(x.nbytes for x in outputs) / 1e6:.1f} MB")
    rest = phases["latency"] - phases["upload"] - phases["compute"] - phases["download"]
    figures.add("ours: the end of the upload, launching and returning", rest, "ms")
    graphs = {name: peers.Replay(call) for name, call in peer.calls.items()}
    parts = {f"{name} alone": lambda g=graph: (g(), torch.cuda.synchronize()) for name, graph in graphs.items()}
    parts["OpenCV's resize alone"] = lambda: cv2.resize(next_frame(), peer.resized[::-1])
    for name, ms in median_ms(parts, rounds=2).items():
        figures.add(name, ms, "ms")
