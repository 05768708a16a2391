"""What `engine.run` adds to the work itself."""

import itertools
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime
import torch

import tensorkiln as tk
from benchmarks.images.figures import Figures, median_ms
from benchmarks.images.material import photos

MOST_MICROSECONDS = 20


def gpu_overhead(root: Path) -> Figures:
    figures = Figures("engine.run on GPU arrays, over a bare launch of the detector's own graph, each with a wait")
    frames = [torch.from_numpy(frame).cuda() for frame in photos([(1080, 1920)] * 2)]
    with tk.load(root / "tensors.engine") as engine:
        _compare(figures, "a tensor", engine, [torch.rand(engine.inputs[0].shape, device="cuda") for _ in range(2)])
    with tk.load(root / "detector.engine") as engine:
        _compare(figures, "an image", engine, frames)
    return figures


def _compare(figures: Figures, kind: str, engine: tk.Engine, arrays: list[Any]) -> None:
    from tensorkiln.runtime.cuda.graph import Graph

    with mock.patch.object(Graph, "launch", autospec=True, side_effect=Graph.launch) as launch:
        engine.run(arrays[0])  # the graph writes to this run's outputs, which the engine keeps for the next
    graph, stream = launch.call_args.args
    wait, turns = torch.cuda.current_stream().synchronize, itertools.cycle(arrays)
    times = median_ms(
        {
            "bare": lambda: (graph.launch(stream), wait()),
            "in the same buffer": lambda: (engine.run(arrays[0]), wait()),
            "in another buffer each time": lambda: (engine.run(next(turns)), wait()),
        },
        repeats=60,
    )
    bare = times.pop("bare")
    figures.add(f"the graph for {kind}", 1e3 * bare, "us")
    for name, ms in times.items():
        added = 1e3 * (ms - bare)
        figures.judge(f"added for {kind} {name}", added, "us", added <= MOST_MICROSECONDS, f"{MOST_MICROSECONDS} us")


def cpu_overhead(root: Path) -> Figures:
    figures, path = Figures("ResNet-50 on the CPU, at batch 1"), root / "resnet50.onnx"
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    with tk.build(path, device="cpu", shapes={"batch": 1}, cache_dir=None) as engine:
        inputs = engine.sample_inputs()
        np.testing.assert_allclose(engine.run(inputs)["logits"], session.run(None, inputs)[0], atol=1e-3)
        calls = {"ONNX Runtime": lambda: session.run(None, inputs), "tensorkiln": lambda: engine.run(inputs)}
        times = median_ms(calls, rounds=5, repeats=15)
    for name, ms in times.items():
        figures.add(name, ms, "ms")
    excess = 100 * (times["tensorkiln"] / times["ONNX Runtime"] - 1)
    figures.judge("ours is slower by", excess, "%", excess <= 5, "5%")
    return figures
