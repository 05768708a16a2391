import dataclasses
import json
import os
import subprocess
import sys

import pytest

import tensorkiln as tk
from tensorkiln.plan import container
from tensorkiln.plan.engine_file import read_engine
from tensorkiln.plan.files import write_atomically
from tensorkiln.plan.targets import arch_target
from tests.runtime import plans


def engine_of(plan):
    kernels = tuple(dataclasses.replace(kernel, cubin=b"\0code") for kernel in plan.kernels)
    return tk.Engine.from_plan(
        dataclasses.replace(plan, target=arch_target("sm_87"), kernels=kernels), None, {"is": "é"}
    )


@pytest.mark.parametrize("make", [plans.lookup, plans.control_flow, plans.two_by_two])
def test_round_trip(make, tmp_path):
    engine, path = engine_of(make()), tmp_path / "模型.engine"
    engine.save(path)
    plan, metadata = read_engine(path)
    assert (plan.programs, plan.target, plan.faults) == (engine.plan.programs, engine.plan.target, engine.plan.faults)
    assert [bytes(weight) for weight in plan.weights] == [bytes(weight) for weight in engine.plan.weights]
    assert {(kernel.cubin, kernel.source) for kernel in plan.kernels} == {(b"\0code", "")}
    assert metadata == {"is": "é"}
    assert tk.inspect(path) == tk.inspect(bytearray(engine.to_bytes())) == json.loads(json.dumps(engine.inspect()))


def test_it_is_safetensors():
    sections = pytest.importorskip("safetensors.numpy").load(engine_of(plans.lookup()).to_bytes())
    assert json.loads(sections["manifest"].tobytes())["target"]["arch"] == 87


def test_every_changed_or_missing_byte_is_noticed():
    data = engine_of(plans.lookup()).to_bytes()
    for place in range(len(data)):
        for flip in (1, 0x80):
            with pytest.raises(tk.EngineFileError):
                read_engine(data[:place] + bytes([data[place] ^ flip]) + data[place + 1 :])
        with pytest.raises(tk.EngineFileError, match="truncated" if place > 8 else None):
            read_engine(data[:place])
    with pytest.raises(tk.EngineFileError, match="damaged"):
        read_engine(data + b"\0")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"ftrt" + bytes(100), "made by TensorRT"),
        (b"\x02\0\0\0{}ptrt" + bytes(100), "made by TensorRT"),
        (b"\x08\x09\x12\x07pytorch", "ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"PK\x03\x04 and so on", "not a TensorKiln engine"),
    ],
)
def test_foreign_files_are_named(data, message):
    with pytest.raises(tk.EngineFileError, match=message):
        tk.load(data)


def test_newer_versions_and_emulator_plans_are_refused(monkeypatch):
    data = engine_of(plans.lookup()).to_bytes()
    sections = {name: [bytes(section)] for name, section in container.unpack(memoryview(data), "").items()}
    del sections["checksum"]
    sections["manifest"] = [sections["manifest"][0].replace(b'"arch":87', b'"arch":0')]
    with pytest.raises(tk.EngineFileError, match="no engine for a GPU or the CPU"):
        tk.load(b"".join(container.pack(sections)))
    monkeypatch.setattr(container, "FORMAT_VERSION", 0)
    with pytest.raises(tk.EngineFileError, match="format version 1"):
        tk.load(data)


def test_failures_leave_the_old_file(tmp_path):
    def interrupted():
        yield b"new"
        raise KeyboardInterrupt

    path = tmp_path / "kept"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write_atomically(path, interrupted())
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    with pytest.raises(tk.EngineFileError, match="can't be saved"):
        engine_of(plans.lookup()).save(tmp_path / "no" / "folder")
    with pytest.raises(tk.EngineFileError, match="No such file"):
        tk.load(tmp_path / "missing")


def test_the_gpu_runtime_imports_no_heavy_library(tmp_path):
    pytest.importorskip("cuda.bindings")
    engine_of(plans.lookup()).save(tmp_path / "engine")
    script = "import sys, tensorkiln.runtime.cuda.backend, tensorkiln as tk; tk.inspect('engine'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert not {"triton", "onnx", "onnx_ir", "onnxruntime", "torch"} & set(modules)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    engine, pipe = engine_of(plans.lookup()), tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        engine.save(pipe)
        assert pipe.is_fifo() and reader.read() == engine.to_bytes()
