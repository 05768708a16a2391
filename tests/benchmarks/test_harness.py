import json
import subprocess
import sys
import time
from pathlib import Path

import onnxruntime
import pytest

torch = pytest.importorskip("torch")
for package in ("torchvision", "transformers", "matplotlib"):
    pytest.importorskip(package)

from benchmarks import peers, timing  # noqa: E402
from benchmarks.__main__ import parse_options  # noqa: E402
from benchmarks.case import Case, as_tensors, relative_error  # noqa: E402
from benchmarks.exports import export  # noqa: E402
from benchmarks.fused_convs import fuse_convs  # noqa: E402
from benchmarks.models import HEADLINE, MODELS, UNTUNED  # noqa: E402
from benchmarks.onnx_peers import half_model  # noqa: E402

ROOT = Path(__file__).parents[2]


def half_setup(name):
    network, sample = MODELS[name].network(small=True), MODELS[name].sample(3, small=True).values()
    inputs = [peers.to_half(tensor, "cpu") for tensor in sample]
    return peers.half_network(network, "cpu"), inputs, as_tensors(network(*sample))


@pytest.mark.parametrize("name", [*HEADLINE, *UNTUNED])
def test_the_peers_network_is_right_and_the_check_can_tell_inputs_apart(name):
    half, inputs, reference = half_setup(name)
    assert relative_error(as_tensors(half(*inputs)), reference) < 5e-3
    assert relative_error([tensor.roll(1, 0) for tensor in reference], reference) > 0.1


@pytest.mark.parametrize("name", [*HEADLINE, *UNTUNED])
def test_the_onnx_peers_model_is_right_in_fp16(name, tmp_path):
    model = MODELS[name]
    network, sample = model.network(small=True), model.sample(2, small=True)
    session = onnxruntime.InferenceSession(half_model(export(model, network, sample, tmp_path / "model.onnx")))
    inputs = {key: peers.to_half(tensor, "cpu").contiguous().numpy() for key, tensor in sample.items()}
    outputs = as_tensors(session.run(None, inputs))
    assert all(output.dtype == torch.float16 for output in outputs)
    assert relative_error(outputs, as_tensors(network(*sample.values()))) < 5e-3


def test_models_are_seeded():
    first, second = (MODELS["swin"].network(small=True).state_dict() for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(("name", "count"), [("resnet50", 13), ("unet", 10), ("efficientnet_b0", 0)])
def test_fusing_convs_keeps_the_values(name, count, monkeypatch):
    def conv_add_relu(x, weight, shortcut, alpha, bias, *geometry):
        return (torch.conv2d(x, weight, bias, *geometry) + alpha * shortcut).relu()

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", conv_add_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *arguments: torch.conv2d(*arguments).relu())
    half, inputs, reference = half_setup(name)
    assert fuse_convs(half) == count
    assert relative_error(as_tensors(half(*inputs)), reference) < 5e-3


def test_compiling_ahead_runs_nothing_and_compiles_once(monkeypatch):
    events = []

    def compile_graph(graph, examples):
        events.append("compile")
        return lambda *arguments: events.append("run") or graph(*arguments)

    monkeypatch.setattr(torch._inductor, "compile", compile_graph)
    half, inputs, reference = half_setup("bert")
    call = peers.compile_without_running(half, inputs)
    assert events == ["compile"]
    assert relative_error(as_tensors(call()), reference) < 5e-3
    assert events == ["compile", "run"]


def test_a_contender_that_raises_does_not_stop_the_timing(monkeypatch):
    monkeypatch.setattr(timing, "BURST_MS", 1)
    results = timing.time_in_rounds({"broken": lambda: 1 / 0, "slow": lambda: time.sleep(0.002)}, rounds=2)
    assert isinstance(results["broken"]["failure"], ZeroDivisionError)
    assert results["slow"]["ms"] >= 2
    assert len(results["slow"]["rounds_ms"]) == 2


@pytest.mark.gpu
def test_work_on_another_stream_is_inside_the_timed_region():
    stream, matrix = torch.cuda.Stream(), torch.randn(4096, 4096, device="cuda")

    def on_another_stream():
        with torch.cuda.stream(stream):
            return matrix @ matrix

    results = timing.time_in_rounds({"here": lambda: matrix @ matrix, "there": on_another_stream}, rounds=2)
    assert results["there"]["ms"] > results["here"]["ms"] / 2


def test_wrong_and_failed_contenders_are_reported_in_their_rows(tmp_path):
    options = parse_options(["--device", "cpu", "--small", "--rounds", "1", "--peers", "eager"])
    case = Case("unet", 1, options, tmp_path)
    case.half.head.bias.fill_(torch.nan)
    case.path.write_bytes(b"not a model")
    assert [row["status"] for row in case.measure()["rows"]] == ["wrong", "failed"]


def run_module(module, device, out, *arguments):
    command = [sys.executable, "-m", module, "--small", "--device", device, "--out", out, *arguments]
    subprocess.run(command, cwd=ROOT, check=True, timeout=600)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_command_writes_checked_rows_and_a_chart(where, tmp_path):
    contenders = ["eager", "graphs", "compile", "cudnn-fused"] if where == "cuda" else ["eager"]
    run_module("benchmarks", where, tmp_path, "--models", "resnet50", "--batches", "2", "--peers", *contenders)
    (case,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert {row["contender"]: row["status"] for row in case["rows"]} == dict.fromkeys(
        [*contenders, "tensorkiln-fp16"], "ok"
    )
    assert case["rows"][-1]["ratio"] > 0
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_startup_command_notices_heavy_imports(tmp_path):
    run_module("benchmarks.startup", "cpu", tmp_path)
    imports = json.loads((tmp_path / "startup.json").read_text())["load and first answer"]["heavy_imports"]
    assert "onnxruntime" in imports
    assert "torch" not in imports
