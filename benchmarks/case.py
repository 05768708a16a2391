"""One model at one batch size: set up every contender, check it, and time it."""

import copy
import functools
import math
import os
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import tensorkiln as tk
from benchmarks import onnx_peers, peers, report
from benchmarks.exports import export
from benchmarks.floor import Work, measure_ceilings
from benchmarks.models import MODELS
from benchmarks.timing import synchronize, time_in_rounds
from tensorkiln.runtime.workers import shared_pool

TOLERANCES = {"fp16": 1e-2, "bf16": 5e-2, "int8": 0.15, "fp8": 0.15}
CALIBRATION_SAMPLES = 16
PEER_TOLERANCE = 5e-2  # looser than ours, since dropping a peer could only flatter us


def as_tensors(outputs: Any) -> list[Tensor]:
    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    arrays = outputs if isinstance(outputs, list | tuple) else [outputs]
    return [array if isinstance(array, Tensor) else torch.from_dlpack(array) for array in arrays]


def relative_error(outputs: list[Tensor], reference: list[Tensor]) -> float:
    """The worst output's relative L2 error; NaN if any holds a NaN."""
    errors = []
    for output, expected in zip(outputs, reference, strict=True):
        if output.shape != expected.shape:
            raise ValueError(f"an output has the shape {tuple(output.shape)}, not {tuple(expected.shape)}")
        errors.append((output.double() - expected.double()).norm() / expected.double().norm())
    return torch.stack(errors).max().item()


def describe_failure(error: Exception) -> dict[str, str]:
    if isinstance(error, peers.NotApplicable):
        return {"status": "skipped", "reason": str(error)}
    trace = "".join(traceback.format_exception(error))
    return {"status": "failed", "reason": f"{type(error).__name__}: {error}", "traceback": trace}


def build_cold(path: Path, options: Namespace, **settings: Any) -> tuple[tk.Engine, float]:
    """An engine, and the seconds of its build. All caches start empty, but for a timing cache that was asked for."""
    settings |= {} if options.effort is None else {"effort": options.effort}
    shared_pool().close()  # running workers would keep their folder, and have done their imports
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder):
        start = time.perf_counter()
        engine = tk.build(path, device=options.device, cache_dir=None, timing_cache=options.timing_cache, **settings)
        seconds = time.perf_counter() - start
        shared_pool().close()
    return engine, seconds


class Case:
    """Making a case times nothing, so several can be made at once. `measure` needs the machine to itself."""

    def __init__(self, name: str, batch: int, options: Namespace, folder: Path, length: int | None = None) -> None:
        self.name, self.batch, self.options = name, batch, options
        self.device = "cuda" if options.device == "cuda" else "cpu"
        self.model = MODELS[name]
        self.network = self.model.network(options.small)
        self.sample = self.model.sample(batch, options.small, length)
        self.path = export(self.model, self.network, self.sample, folder / "model.onnx")
        self.inputs = {key: tensor.to(self.device) for key, tensor in self.sample.items()}
        self.engines: dict[str, tk.Engine] = {}

        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        with FlopCounterMode(display=False) as counter:
            self.reference = as_tensors(copy.deepcopy(self.network).to(self.device)(*self.inputs.values()))
        self.work = Work.of(self.network, counter.get_total_flops(), [*self.inputs.values(), *self.reference])

        torch.backends.cudnn.benchmark = True
        self.half = peers.half_network(self.network, self.device)
        self.half_inputs = [peers.to_half(tensor, self.device) for tensor in self.sample.values()]
        self.compiled: peers.Call | Exception | None = None
        if "compile" in options.peers and self.device == "cuda":
            try:
                self.compiled = peers.compile_without_running(self.half, self.half_inputs)
            except Exception as error:
                self.compiled = error
        synchronize()

    def measure(self) -> dict[str, Any]:
        ceilings = measure_ceilings(self.device)
        rows = {peer: {"contender": peer, "tolerance": PEER_TOLERANCE} for peer in self.options.peers}
        for precision in self.options.precisions:
            name = f"tensorkiln-{precision}"
            rows[name] = {"contender": name, "precision": precision, "tolerance": TOLERANCES[precision]}
            rows[name] |= self.work.floors(precision, ceilings)

        calls, first_outputs = {}, {}
        for name, row in rows.items():
            try:
                call = self._engine_call(row) if "precision" in row else self._peer_call(name)
                first_outputs[name] = self._check(call, row)
                calls[name] = call
            except Exception as error:
                row |= describe_failure(error)
            report.print_progress(self.name, self.batch, row)

        for name, figures in time_in_rounds(calls, self.options.rounds).items():
            try:
                if "failure" in figures:
                    raise figures["failure"]
                # A second look catches what goes wrong only after many calls, such as a race.
                last_outputs = self._check(calls[name], rows[name])
                rows[name] |= figures | {"same_bits": all(map(torch.equal, first_outputs[name], last_outputs))}
                if self.options.profile and name in self.engines:
                    rows[name] |= self._profile(self.engines[name])
            except Exception as error:
                rows[name] |= describe_failure(error)
        report.add_ratios(list(rows.values()))
        card = torch.cuda.get_device_name() if self.device == "cuda" else "CPU"
        return {"card": card, "ceilings": ceilings, "work": asdict(self.work), "rows": list(rows.values())}

    def _check(self, call: peers.Call, row: dict[str, Any]) -> list[Tensor]:
        result = call()
        synchronize()
        outputs = [tensor.clone() for tensor in as_tensors(result)]
        error = relative_error(outputs, self.reference)
        if row.get("status") != "wrong":
            row |= {"error": error, "status": "ok" if error <= row["tolerance"] else "wrong"}
        return outputs

    def _engine_call(self, row: dict[str, Any]) -> peers.Call:
        precision, calibration = row["precision"], None
        if precision in ("int8", "fp8"):
            seeds = range(100, 100 + math.ceil(CALIBRATION_SAMPLES / self.batch))
            batches = (_to_numpy(self.model.sample(self.batch, self.options.small, seed=seed)) for seed in seeds)
            # The guard is off: with random weights, what it moved would say nothing of a real model's speed.
            calibration = tk.Calibration(batches, tolerance=None)
        engine, row["build_s"] = build_cold(self.path, self.options, precision=precision, calibration=calibration)
        details = engine.inspect()
        row |= {"kernels": len(details["kernels"]), "arena_bytes": details["arena_bytes"]}
        if details["live_bytes"]:
            row["arena_over_live"] = details["arena_bytes"] / details["live_bytes"]
        self.engines[row["contender"]] = engine
        inputs = self.inputs if self.device == "cuda" else _to_numpy(self.sample)
        return lambda: engine.run(inputs)

    def _profile(self, engine: "tk.Engine") -> dict[str, Any]:
        try:
            return {"profile": engine.time_kernels(_to_numpy(self.sample))}
        except Exception as error:  # the row's own figures still stand
            return {"reason": f"no profile: {error!r}"}

    def _peer_call(self, name: str) -> peers.Call:
        eager = functools.partial(self.half, *self.half_inputs)
        if name != "eager" and self.device != "cuda":
            raise peers.NotApplicable("needs a GPU")
        if name == "compile" and isinstance(self.compiled, Exception):
            raise self.compiled
        makers: dict[str, Callable[[], peers.Call]] = {
            "eager": lambda: eager,
            "graphs": lambda: peers.Replay(eager),
            "compile": lambda: peers.Replay(self.compiled),
            "max-autotune": lambda: peers.max_autotune(self.half, self.half_inputs),
            "cudnn-fused": lambda: peers.cudnn_fused(self.half, self.half_inputs),
            "tensorrt": lambda: self._onnx_peer(onnx_peers.tensorrt),
            "onnxruntime": lambda: self._onnx_peer(onnx_peers.onnx_runtime),
        }
        return makers[name]()

    def _onnx_peer(self, make: Callable[..., peers.Call]) -> peers.Call:
        inputs = {key: tensor.contiguous() for key, tensor in zip(self.sample, self.half_inputs, strict=True)}
        outputs = {
            key: torch.full(expected.shape, torch.nan, dtype=torch.float16, device=self.device)
            for key, expected in zip(self.model.outputs, self.reference, strict=True)
        }
        return make(self.path, inputs, outputs)


def _to_numpy(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in tensors.items()}
