import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.cli.models import parse_shapes
from tests.support import make_model, random_array

A, B = random_array(2, 3), random_array(2, 3, seed=1)


@pytest.fixture(autouse=True)
def _files(cli):
    text = 'g (float[N,3] a, float[N,3] "b:0") => (float[N,3] file, float[N,3] "[/x]") '
    onnx.save(make_model(text + '{ file = Add(a, "b:0")\n "[/x]" = Mul(a, "b:0") }'), "two.onnx")
    onnx.save(make_model("g (float[N,3] x) => (float[N,3] y) { [root] y = Sqrt(x) }"), "one.onnx")
    np.save("a.npy", A)
    np.save("b=1.npy", B)
    np.savez("both.npz", **{"a": A, "b:0": B})


def test_build_inspect_and_run_an_engine(cli):
    assert "two.engine" in cli("build", "two.onnx", "--shape", "N=1:2:4").out
    assert "1x3:2x3:4x3" in cli("inspect", "two.engine").out
    assert json.loads(cli("inspect", "two.engine", "--json").out) == tk.inspect("two.engine")
    assert "[/x]" in cli("run", "two.engine", "a=a.npy", "b:0=b=1.npy", "-o", "out.npz").out
    with np.load("out.npz") as outputs:
        np.testing.assert_allclose(outputs["file"], A + B)
        np.testing.assert_allclose(outputs["[/x]"], A * B)


def test_run_a_model(cli, any_device):
    report = json.loads(cli("run", "two.onnx", "both.npz", "--device", any_device, "--json").out)
    np.testing.assert_allclose(report["outputs"][0]["values"], A + B, rtol=1e-6)


def test_a_lone_array_needs_no_name_and_json_has_no_nan(cli):
    assert "NaN" not in cli("run", "one.onnx", "a.npy", "--json").out
    cli("run", "one.onnx", "a.npy", "-o", "Y.NPY")
    np.testing.assert_allclose(np.load("Y.NPY")[A > 0], np.sqrt(A[A > 0]), rtol=1e-6)


def test_bench_a_model(cli, any_device):
    options = ["--device", any_device, "--shape", "N=4", "--runs", 3, "--seconds", 0, "--warmup", 1, "--kernels"]
    report = json.loads(cli("bench", "one.onnx", *options, "--json").out)
    assert (report["runs"], report["shapes"]) == (3, {"x": [4, 3]})
    assert 0 < report["latency_ms"]["min"] <= report["latency_ms"]["p99"] <= report["latency_ms"]["max"]
    assert report["items_per_second"] == pytest.approx(4000 / report["latency_ms"]["mean"])
    assert [kernel["nodes"] for kernel in report["kernels"]] == ([] if any_device == "cpu" else [["root"]])
    assert "Throughput" in cli("bench", "one.onnx", *options).out


@pytest.mark.parametrize("shape", ["N=5", "x=5x3"])
def test_bench_an_engine_at_a_shape(cli, shape):
    cli("build", "one.onnx", "-o", "one.plan")
    report = json.loads(cli("bench", "one.plan", "--shape", shape, "--seconds", 0, "--json").out)
    assert report["shapes"] == {"x": [5, 3]}


def test_build_and_inspect_for_another_gpu(cli):
    cli("build", "one.onnx", "--arch", "sm_87", "--precision", "FP16", "--layer-precision", "r*=fp32")
    text = cli("inspect", "one.engine").out
    assert all(word in text for word in ("sm_87", "fp16", "root"))


def test_verify_passes_and_fails(cli, device):
    assert json.loads(cli("verify", "two.onnx", "both.npz", "--device", device, "--json").out)["ok"]
    onnx.save(make_model("g (float[2,3] x) => (float[2,2] y) { [product] y = MatMul(x, w) }", w=B.T), "m.onnx")
    strict = ["--device", device, "--precision", "fp16", "--tolerance", "1e-7"]
    assert "product" in cli("verify", "m.onnx", "a.npy", *strict, status=1).out


def test_cache_is_shown_and_cleared(cli):
    cli("build", "two.onnx", "--no-cache")
    cli("build", "one.onnx")
    assert [engine["model"] for engine in json.loads(cli("cache", "--json").out)["engines"]] == ["one.onnx"]
    assert "one.onnx" in cli("cache").out
    assert "0 engines" in cli("cache", "clear").out


def test_log_level_from_flag_or_environment(cli, monkeypatch):
    assert "info: Built" in cli("build", "one.onnx", "--log-level", "INFO").err
    assert not cli("build", "one.onnx").err
    monkeypatch.setenv("TENSORKILN_LOG_LEVEL", "info")
    assert "info: Loaded the cached engine" in cli("build", "one.onnx").err


def test_a_name_that_comes_again_starts_a_profile():
    assert parse_shapes(["a=b=1X3", "n=1:2:4", "a=b=1,3:2,3:4,3"]) == [
        {"a=b": (1, 3), "n": tk.Range(1, 2, 4)},
        {"a=b": tk.Range((1, 3), (2, 3), (4, 3))},
    ]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("build absent.onnx", "No such file"),
        ("build a.npy", "Expected an ONNX model"),
        ("build one.engine", "engine already"),
        ("build one.onnx -o one.onnx", "not overwritten"),
        ("build one.onnx -o absent/x.engine", "no folder 'absent'"),
        ("build one.onnx --shape N=1:2", "batch=1:8:64"),
        ("build one.onnx --shape 1x3", "NAME=SHAPE"),
        ("build one.onnx --workspace lots", "512M"),
        ("build one.onnx --mean 1,2,3", "Caffe"),
        ("build one.onnx --log-level loud", "debug, info"),
        ("build one.onnx --device cuda:99", "GPU"),
        ("inspect absent.engine", "No such file"),
        ("run cut.engine a.npy", "truncated"),
        ("run one.engine a.npy --precision fp16", "already an engine"),
        ("run one.engine", "'x'"),
        ("run one.engine z=a.npy", "'z'"),
        ("run one.engine x=absent.npy", "'absent.npy'"),
        ("run one.engine one.onnx", ".npy or .npz"),
        ("run two.onnx a.npy", "NAME=FILE.npy"),
        ("run two.onnx both.npz a=a.npy", "twice"),
        ("run two.onnx both.npz -o out.npy", "Use a .npz"),
        ("run one.engine a.npy -o absent/out.npy", "Can't write"),
        ("bench one.engine --shape N=99", "99"),
    ],
)
def test_errors_are_printed_plainly(cli, command, words):
    cli("build", "one.onnx", "--device", "cpu")
    Path("cut.engine").write_bytes(Path("one.engine").read_bytes()[:-40])
    result = cli(*command.split(), status=1)
    assert not result.out
    assert words in result.err.partition("error: ")[2]


def test_the_module_runs_and_starts_without_heavy_imports():
    command = [sys.executable, "-X", "importtime", "-m", "tensorkiln", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "bench" in result.stdout
    ours = result.stderr.partition("| site\n")[2]  # cuda-bindings 12 imports itself when Python starts
    packages = {line.rpartition("| ")[2].strip().partition(".")[0] for line in ours.splitlines()}
    assert "typer" in packages and packages.isdisjoint({"onnx", "onnx_ir", "onnxruntime", "triton", "cuda"})
