"""`tensorkiln exec`, flag by flag."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import tensorkiln as tk
from tests.caffe.models import caffemodel, layer, prototxt
from tests.support import make_model, random_array, reference
from tests.trt.support import precisions_of, small_cnn

MODEL, QUICK = "--onnx=cnn.onnx", ("--warmUp=0", "--duration=0", "--builderOptimizationLevel=0")


@pytest.fixture
def trtexec(cli):
    onnx.save(small_cnn(), "cnn.onnx")
    Path("a.cache").write_text("TRT-8600-EntropyCalibration2\n" + "".join(f"{name}: 3d200000\n" for name in "xaby"))

    def run(*flags, fails=False):
        result = cli("exec", *QUICK, *flags, status=int(fails))
        assert result.out.splitlines()[-1].startswith("&&&& FAILED" if fails else "&&&& PASSED")
        return result.out + result.err

    return run


def read(name):
    return json.loads(Path(name).read_text())


def test_the_summary(trtexec):
    out = trtexec(MODEL, "--iterations=12", "--avgRuns=4", "--infStreams=2", "--exportTimes=times.json")
    summary, times = out.partition("=== Performance summary ===")[2], read("times.json")
    assert len(times) == 24 and out.count("Average on 4 runs") == 6
    span = max(run["endD2hMs"] for run in times) - min(run["startH2dMs"] for run in times)
    assert float(re.search(r"\] Throughput: ([\d.]+) qps", summary)[1]) == pytest.approx(24e3 / span, rel=1e-4)
    names = ["min", "max", "mean", "median", *(rf"percentile\({share}%\)" for share in (90, 95, 99))]
    figures = ", ".join(rf"{name} = ([\d.]+) ms" for name in names)
    for title in ("Latency", "Enqueue Time", "H2D Latency", "D2H Latency", "GPU Compute Time"):
        assert (found := re.search(rf"\[I\] {title}: {figures}\n", summary))
    assert float(found[3]) == pytest.approx(np.mean([run["computeMs"] for run in times]), rel=1e-4)


def test_warm_up_and_duration(trtexec):
    trtexec(MODEL, "--warmUp=50", "--duration=0.1", "--iterations=1", "--exportTimes", "times.json")
    times = read("times.json")
    assert len(times) > 1 and times[0]["startEnqMs"] >= 50 and times[-1]["endEnqMs"] >= 140


@pytest.mark.parametrize("flag", ["--skipInference", "--buildOnly"])
def test_save_load_and_run_on_files(trtexec, flag):
    ranges = ["--minShapes=x:1x16x6x6", "--optShapes='x':2x16x6x6", "--maxShapes=*:8x16x6x6"]
    assert "Throughput" not in trtexec(MODEL, "--saveEngine=a.plan", "--noTF32", *ranges, flag)
    assert [shape[0] for shape in tk.inspect("a.plan")["inputs"][0]["ranges"][0].values()] == [1, 2, 8]
    x = random_array(3, 16, 6, 6)
    x.tofile("x.bin")
    out = trtexec(
        "--loadEngine=a.plan", "--shapes=x:3x16x6x6", "--loadInputs=x:x.bin", "--exportOutput=y.json", "--fp16"
    )
    (y,) = read("y.json")
    assert (y["name"], y["dimensions"]) == ("y", "3x16x6x6") and "--fp16 has no effect" in out
    assert_allclose(y["values"], reference(small_cnn(), {"x": x})["y"].ravel(), atol=1e-5)
    assert "raw bytes" in trtexec("--loadEngine=a.plan", "--loadInputs=x:x.bin", fails=True)


def test_names_with_colons_and_sizes_left_open(trtexec):
    model = make_model('g (float[N,S] "a:0", float[N,T] b) => (float[N,?] y) { y = Concat<axis=1>("a:0", b) }')
    onnx.save(model, "two.onnx")
    assert "y: (3x6)" in trtexec("--onnx=two.onnx", "--shapes=a:0:3x5", "--dumpOutput")
    assert "y: (3x7)" in trtexec("--onnx=two.onnx", "--shapes=a:0:3x5", "--shapes=b:3x2", "--dumpOutput")


def test_caffe(trtexec):
    Path("a.prototxt").write_bytes(prototxt((1, 3, 4, 4), layer("Scale"), layer("ReLU", "", "out", "prob")))
    Path("a.caffemodel").write_bytes(caffemodel(out=[np.ones(3)]))
    trtexec("--deploy=a.prototxt", "--model=a.caffemodel", "--output=out", "--output=prob", "--exportOutput=y.json")
    assert [entry["name"] for entry in read("y.json")] == ["out", "prob"]
    assert "no caffemodel" in trtexec("--deploy=a.prototxt", fails=True)
    trtexec("--deploy=a.prototxt", "--model=a.caffemodel", "--maxBatch=8", "--saveEngine=a.plan", "--skipInference")
    assert "prob: (5x3x4x4)" in trtexec("--loadEngine=a.plan", "--batch=5", "--dumpOutput")
    assert "prob: (3x3x4x4)" in trtexec("--deploy=a.prototxt", "--model=a.caffemodel", "--batch=3", "--dumpOutput")


@pytest.mark.parametrize(
    ("flags", "first", "second"),
    [
        ("", "tf32", "tf32"),
        ("--noTF32", "fp32", "fp32"),
        ("--stronglyTyped --noTF32", "fp32", "fp32"),
        ("--bf16", "bf16", "bf16"),
        ("--best", "fp16", "fp16"),
        ("--fp16 --precisionConstraints=obey --layerPrecisions=sec*:fp32", "fp16", "fp32"),
        ("--fp16 --layerPrecisions=second:fp32,*:fp16", "fp16", "fp32"),
        ("--fp16 --layerOutputTypes=second:fp32,*:fp16", "fp16", "fp32"),
        ("--int8 --fp16 --calib=a.cache", "int8", "int8"),
        ("--int8", "int8", "int8"),
        ("--fp8", "fp8", "fp8"),
    ],
)
def test_precisions(trtexec, device, flags, first, second):
    trtexec(MODEL, f"--device={device}", "--skipInference", "--exportLayerInfo=layers.json", *flags.split())
    found = precisions_of(read("layers.json")["Layers"])
    assert (found["first"], found["second"]) == (first, second)


def test_profile(trtexec, device, monkeypatch):
    monkeypatch.setattr("tensorkiln.cli.trtexec.report.PROFILE_RUNS", 1)
    out = trtexec(MODEL, f"--device={device}", "--iterations=1", "--dumpProfile", "--exportProfile=p.json")
    assert re.search("=== Profile .*first.*second", out, re.DOTALL)
    assert sum(entry["percentage"] for entry in read("p.json")[1:]) == pytest.approx(100)


def test_io_formats(trtexec):
    trtexec(MODEL, "--inputIOFormats=fp16:chw", "--outputIOFormats=bf16:chw+chw2", "--saveEngine=a", "--skipInference")
    assert [tk.inspect("a")[side][0]["dtype"] for side in ("inputs", "outputs")] == ["float16", "bfloat16"]


@pytest.mark.parametrize(
    ("flag", "option", "value"),
    [
        ("--memPoolSize=workspace:1.5G", "workspace_bytes", 3 << 29),
        ("--memPoolSize=workspace:64", "workspace_bytes", 64 << 20),
        ("--workspace=16", "workspace_bytes", 16 << 20),
        ("--builderOptimizationLevel=3", "effort", 2),
        ("--timingCacheFile=t.cache", "timing_cache", Path("t.cache")),
        ("--noBuilderCache", "timing_cache", None),
        ("--device=1", "device", "cuda:1"),
    ],
)
def test_flags_reach_the_build(trtexec, monkeypatch, flag, option, value):
    seen, build = {}, tk.build
    monkeypatch.setattr(tk, "build", lambda net, **given: seen.update(given) or build(net, device="cpu"))
    trtexec(MODEL, "--skipInference", flag)
    assert seen[option] == value


def test_what_has_no_effect_is_logged(trtexec):
    idle = ["--explicitBatch", "--useCudaGraph", "--noCudaGraph", "--useSpinWait", "--versionCompatible"]
    out = trtexec(MODEL, *idle, "--useDLACore=0", "--allowGPUFallback", "--skipInference")
    assert all(f"{flag} has no effect" in out for flag in idle) and "the GPU runs the whole network" in out
    assert "[V]" not in out and "[V] Built" in trtexec(MODEL, "--verbose", "--skipInference")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--refit", "no --refit"),
        ("--useDLACore=0", "--useDLACore is refused"),
        ("--plugins=libnms.so", "group_norm_plugin"),
        ("--inputIOFormats=fp16:chw16", "linear"),
        ("--inputIOFormats=int8:chw", "no scaled"),
        ("--memPoolSize=tacticSharedMem:1", "tacticSharedMem"),
        ("--shapes=z:1", "--shapes names 'z'"),
        ("--shapes=x:1by3", "1by3"),
        ("--minShapes=x:1x16x6x6", "same inputs"),
        ("--duration=nan", "--duration"),
        ("--stronglyTyped --fp16", "--fp16 can't"),
        ("--int8 --saveEngine=a.plan", "noise"),
        ("--int8 --calib=missing", "missing"),
        ("--saveEngine=cnn.onnx", "overwrite"),
        ("--exportLayerInfo=cnn.onnx", "overwrite"),
        ("--int8 --calib=a.cache --saveEngine=a.cache", "overwrite"),
        ("--exportTimes=missing/times.json", "no folder"),
        ("--batch=4", "Caffe"),
        ("--sparsity=force", "prune"),
        ("--layerOutputTypes=first:int32", "int32"),
        ("--loadEngine=a.plan", "one of"),
        ("--noDataTransfers --includeDataTransfers", "together"),
    ],
)
def test_refusals(trtexec, flags, message):
    assert re.search(rf"\[E\] .*{message}", trtexec(MODEL, *flags.split(), fails=True))


def test_tensorrts_own_engine_is_recognised(trtexec):
    Path("theirs.engine").write_bytes(b"ftrt" + bytes(100))
    assert "Rebuild" in trtexec("--loadEngine=theirs.engine", fails=True)
