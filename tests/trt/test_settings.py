"""No setting is dropped in silence."""

import json
import re

import numpy as np
import pytest

import tensorkiln as tk
import tensorkiln.trt as trt
from tests.conftest import ROOT
from tests.trt.support import Log, Script, small_cnn

PAGE = (ROOT / "docs/from-tensorrt.md").read_text(encoding="utf-8")


@pytest.fixture
def options(monkeypatch):
    """What reaches tk.build."""
    seen, build = {}, tk.build
    monkeypatch.setattr(tk, "build", lambda net, **given: seen.update(given) or build(net, **given))
    return seen


def test_the_manual_says_what_each_flag_does():
    refused = set(re.findall(r"`(\w+)`", re.search(r"^\| Refused .*", PAGE, re.MULTILINE)[0]))
    for flag in trt.BuilderFlag:
        config = Script().config
        assert f"`{flag.name}`" in PAGE
        if flag.name in refused:
            with pytest.raises(tk.InputError, match=flag.name):
                config.set_flag(flag)
        else:
            config.set_flag(flag)
        assert config.get_flag(flag) == (flag.name not in refused)


def test_the_code_of_the_manual_runs(cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(small_cnn().SerializeToString())
    scope = {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[:2]), scope)
    assert scope["outputs"]["y"].shape == (2, 16, 6, 6)


def test_refusals_name_the_setting():
    script = Script(small_cnn(1))
    context = script.build().create_execution_context()
    for owner, name, value in [
        (script.config, "hardware_compatibility_level", trt.HardwareCompatibilityLevel.AMPERE_PLUS),
        (script.config, "engine_capability", trt.EngineCapability.SAFETY),
        (script.config, "algorithm_selector", object()),
        (script.config, "max_workspace", 1),
        (script.builder, "fp16_mode", True),
        (script.builder, "gpu_allocator", object()),
        (script.network.get_input(0), "location", trt.TensorLocation.HOST),
        (context, "device_memory", 256),
    ]:
        with pytest.raises(tk.InputError, match=name):
            setattr(owner, name, value)
    with pytest.raises(tk.InputError, match="CHW4"):
        script.network.get_input(0).allowed_formats = 1 << int(trt.TensorFormat.CHW4)
    assert not hasattr(trt, "Refitter") and not hasattr(context, "set_debug_listener")
    script.network.get_output(0).dtype = trt.int8
    assert "'y' can't be DataType.INT8" in script.failure()


def test_dla_needs_gpu_fallback():
    whole, one = Script(small_cnn(1)), Script(small_cnn(1))
    whole.config.default_device_type, whole.config.DLA_core = trt.DeviceType.DLA, 0
    one.config.set_device_type(one.network[0], trt.DeviceType.DLA)
    for script in (whole, one):
        assert "ERROR: DLA" in script.failure()
        script.config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
        script.build()
        assert re.search("WARNING: .* the GPU runs the whole network", script.log.text)


def test_tensorrts_own_engine_is_recognised(capsys):
    assert trt.Runtime(trt.Logger()).deserialize_cuda_engine(b"ftrt" + bytes(100)) is None
    assert re.search(r"\[E\] .* made by TensorRT.* Rebuild", capsys.readouterr().err)


def test_an_engine_is_read_from_a_stream(tmp_path):
    (tmp_path / "a").write_bytes(Script(small_cnn(1)).build().serialize())
    with (tmp_path / "a").open("rb") as file:
        reader = type("Reader", (trt.IStreamReader,), {"read": file.read})()
        assert trt.Runtime(Log()).deserialize_cuda_engine(reader).num_io_tensors == 2


def test_settings_reach_the_build(options):
    script = Script(small_cnn())
    script.config.max_workspace_size, script.config.builder_optimization_level = 12345, 5
    script.config.set_flag(trt.BuilderFlag.DISABLE_TIMING_CACHE)
    script.build()
    assert (options["workspace_bytes"], options["effort"], options["timing_cache"]) == (12345, 3, None)
    assert "WARNING: Dimension 'N' has no range" in script.log.text
    script.config.set_flag(trt.BuilderFlag.FP8)
    assert "FP8 needs" in script.failure()


def timings(**entries):
    return json.dumps({"format": "tensorkiln-timings", "version": 1, "timings": entries}).encode()


def test_timing_caches_combine():
    script = Script(small_cnn(1))
    cache = script.config.create_timing_cache(b"\x00made by TensorRT")
    assert "starts anew" in script.log.text and script.config.set_timing_cache(cache, ignore_mismatch=False)
    for content in (timings(a={"x": 1}), timings(b={"x": 2})):
        assert cache.combine(script.config.create_timing_cache(content), False)
    script.build()
    with script.config.get_timing_cache().serialize() as buffer:
        assert json.loads(buffer) == json.loads(timings(a={"x": 1}, b={"x": 2}))


@pytest.mark.gpu
def test_a_build_fills_the_timing_cache():
    script = Script(small_cnn(1), device="cuda")
    script.config.builder_optimization_level = 1
    script.config.set_timing_cache(cache := script.config.create_timing_cache(b""), False)
    script.build()
    assert json.loads(cache.serialize())["timings"]


def test_a_progress_monitor_can_cancel():
    class Monitor(trt.IProgressMonitor):
        def step_complete(self, phase_name, step):
            return False

    class Calibrator(trt.IInt8MinMaxCalibrator):
        batches = iter([np.ones((1, 16, 6, 6), np.float32)] * 2)

        def get_batch(self, names):
            self.batch = next(self.batches, None)
            return None if self.batch is None else [self.batch.ctypes.data]

    script = Script(small_cnn(1))
    script.config.set_flag(trt.BuilderFlag.INT8)
    script.config.int8_calibrator, script.config.progress_monitor = Calibrator(), Monitor()
    assert "cancelled" in script.failure()


def test_an_engine_lists_each_tensor_once_whatever_its_profiles():
    script = Script(small_cnn())
    for batch in (1, 2):
        script.profile("x", *[(batch, 16, 6, 6)] * 3)
    engine = script.build()
    assert list(engine) == ["x", "y"] and engine.num_bindings == 4 and engine[2] == "x [profile 1]"


def test_habits_of_tensorrt_8():
    assert trt.tensorrt.ICudaEngine is trt.ICudaEngine
    assert trt.Logger.ERROR <= trt.Logger.WARNING < trt.Logger.INFO
    script = Script(small_cnn(1), flags=1 | 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_PRECISION))
    script.config.set_flag(trt.BuilderFlag.INT8)
    script.network.get_input(0).dynamic_range = (-4, 4)
    script.network[1].get_output(0).dynamic_range = (0, 0)  # as a table of ranges has for a dead tensor
    assert script.build().native.inspect()["quantization"]["without_range"] == ["b"]


def test_slips_are_named():
    script = Script()
    with pytest.raises(tk.InputError, match="parse_from_file"):
        trt.OnnxParser(script.network, script.log).parse("model.onnx")
    layer = script.network.add_reduce(script.constant(np.ones(3, np.float32)), trt.ReduceOperation.SUM, [0], True)
    with pytest.raises(tk.InputError, match="get_output"):
        script.network.add_softmax(layer)
    script.output("y", layer)
    assert f"Layer '{layer.name}'" in script.failure()
