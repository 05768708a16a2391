"""Whole scripts, as people wrote them for TensorRT 8, 10 and 11."""

import subprocess
import sys

import numpy as np
import pytest

import tensorkiln as tk
import tensorkiln.trt as trt
from tests.support import random_array, reference, relative_error
from tests.trt.support import EXPLICIT_BATCH, STRONGLY_TYPED, Script, from_device, on_device, precisions, run, small_cnn

LOGGER = trt.Logger(trt.Logger.WARNING)
SHAPES = (1, 16, 6, 6), (2, 16, 6, 6), (4, 16, 6, 6)


def assert_ran_in(engine, precision, error):
    """By the engine's own account, and by the size of the rounding error."""
    if engine.native.device == "cpu":
        assert engine.native.precision == "fp32" and error < 1e-3
        return
    assert precisions(engine)["first"] == precisions(engine)["second"] == precision
    least, most = {"fp32": (0, 1e-5), "tf32": (0, 3e-3), "fp16": (2e-5, 3e-3), "bf16": (5e-4, 3e-2)}[precision]
    assert least <= error < most


def test_a_plugin_defined_elsewhere_leaves_standard_operators_alone():
    tk.plugin("Relu", domain="")(lambda net, x: x * 2)
    model, x = small_cnn(batch=1), random_array(1, 16, 6, 6)
    assert relative_error(Script(model).run(x=x)["y"], reference(model, {"x": x})["y"]) < 1e-5


def test_in_the_style_of_8(default_device, tmp_path):
    model, x = small_cnn(), random_array(3, 16, 6, 6)
    with (
        trt.Builder(LOGGER) as builder,
        builder.create_network(EXPLICIT_BATCH) as network,
        trt.OnnxParser(network, LOGGER) as parser,
        builder.create_builder_config() as config,
    ):
        assert parser.parse(model.SerializeToString())
        builder.max_batch_size = 1  # means nothing with an explicit batch
        config.max_workspace_size = 1 << 28
        config.builder_optimization_level = 0
        assert builder.platform_has_fast_fp16
        config.set_flag(trt.BuilderFlag.FP16)
        profile = builder.create_optimization_profile()
        profile.set_shape(network.get_input(0).name, *SHAPES)
        config.add_optimization_profile(profile)
        with builder.build_engine(network, config) as engine, (tmp_path / "a.trt").open("wb") as file:
            file.write(engine.serialize())

    with trt.Runtime(LOGGER) as runtime:
        engine = runtime.deserialize_cuda_engine((tmp_path / "a.trt").read_bytes())
    assert [(name, engine.binding_is_input(name)) for name in engine] == [("x", True), ("y", False)]
    assert engine.get_binding_shape(engine["y"]) == (-1, 16, 6, 6) and engine.get_profile_shape(0, 0) == list(SHAPES)
    with engine.create_execution_context() as context:
        assert context.set_binding_shape(0, x.shape) and context.all_binding_shapes_specified
        y = np.empty(context.get_binding_shape(1), trt.nptype(engine.get_binding_dtype(1)))
        memory, stream = [on_device(each, default_device) for each in (x, y)], tk.Stream(default_device)
        assert context.execute_async_v2(bindings=[each.address for each in memory], stream_handle=stream.handle)
        error = relative_error(from_device(memory[1], y.shape, default_device), reference(model, {"x": x})["y"])
    assert_ran_in(engine, "fp16", error)


def infer(engine, x, device):
    context, stream = engine.create_execution_context(), tk.Stream(device)
    assert context.infer_shapes() == ["x"] and context.set_input_shape("x", x.shape)
    memory = {}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        assert engine.get_tensor_format(name) == trt.TensorFormat.LINEAR
        assert engine.get_tensor_vectorized_dim(name) == -1
        nbytes = trt.volume(context.get_tensor_shape(name)) * engine.get_tensor_dtype(name).itemsize
        is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        memory[name] = on_device(x, device) if is_input else tk.PairedBuffer(nbytes, device)
        context.set_tensor_address(name, memory[name].address)
    assert context.execute_async_v3(stream_handle=stream.handle)
    memory["y"].download(stream)
    stream.synchronize()
    return memory["y"].host.view(trt.nptype(engine.get_tensor_dtype("y"))).reshape(context.get_tensor_shape("y"))


def deserialized(script):
    return trt.Runtime(LOGGER).deserialize_cuda_engine(
        script.builder.build_serialized_network(script.network, script.config)
    )


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_in_the_style_of_10(default_device, precision):
    model, x = small_cnn(), random_array(3, 16, 6, 6)
    script = Script(model, flags=0, device=None)
    script.config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1 << 30)
    if precision != "fp32":
        script.config.flags |= 1 << int(getattr(trt.BuilderFlag, precision.upper()))
    script.profile("x", *SHAPES)
    engine = deserialized(script)
    assert_ran_in(engine, precision, relative_error(infer(engine, x, default_device), reference(model, {"x": x})["y"]))


def test_in_the_style_of_11(default_device):
    x = random_array(4, 16, 6, 6, dtype=np.float16)
    script = Script(small_cnn(dtype=np.float16), flags=STRONGLY_TYPED, device=None)
    script.config.set_flag(trt.BuilderFlag.TF32)
    script.profile("x", *SHAPES)
    engine = deserialized(script)
    y = infer(engine, x, default_device)
    assert y.dtype == np.float16
    assert_ran_in(engine, "fp16", relative_error(y, reference(small_cnn(), {"x": x.astype("f4")})["y"]))
    script.config.set_flag(trt.BuilderFlag.FP16)
    assert "strongly typed" in script.failure()


def test_a_layer_keeps_its_precision(device):
    script = Script(small_cnn(1), device=device)
    script.config.flags = 1 << int(trt.BuilderFlag.FP16) | 1 << int(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    last = [layer for layer in script.network if layer.type == trt.LayerType.CONVOLUTION][-1]
    last.name, last.precision = "head [*]", trt.float32
    script.network.add_unary(last.get_output(0), trt.UnaryOperation.ABS).precision = trt.float32  # nothing needs it
    found = precisions(script.build())
    assert (found["first"], found["head [*]"]) == ("fp16", "fp32")


def calibrator(base, device, cache=None):
    class Calibrator(base):
        def __init__(self):
            base.__init__(self)
            self.cache, self.batches = cache, 0

        def get_batch_size(self):
            return 1

        def get_batch(self, names):
            assert names == ["x"]
            self.batches += 1
            self.memory = on_device(random_array(*SHAPES[1], seed=self.batches), device)
            return [self.memory.address] if self.batches <= 12 else None

        def read_calibration_cache(self):
            return self.cache

        def write_calibration_cache(self, cache):
            self.cache = cache.tobytes()

    return Calibrator()


def int8_script(device, calibrator=None):
    script = Script(small_cnn(), device=device)
    script.config.set_flag(trt.BuilderFlag.INT8)
    script.config.int8_calibrator = calibrator
    script.profile("x", *SHAPES)
    return script


def assert_int8(engine):
    x = random_array(3, 16, 6, 6, seed=99)
    assert 1e-3 < relative_error(run(engine, x=x)["y"], reference(small_cnn(), {"x": x})["y"]) < 0.1
    assert engine.native.inspect()["quantization"]["layers"] == ["first", "second"]
    assert engine.native.device == "cpu" or precisions(engine)["first"] == "int8"


def test_calibration_and_its_cache(any_device):
    first = calibrator(trt.IInt8EntropyCalibrator2, any_device)
    assert_int8(int8_script(any_device, first).build())
    assert first.batches == 13 and first.cache.startswith(b"TRT-") and b"\nx: " in first.cache
    second = calibrator(trt.IInt8EntropyCalibrator2, any_device, first.cache)
    assert_int8(int8_script(any_device, second).build())
    assert second.batches == 0


@pytest.mark.parametrize("base", [trt.IInt8EntropyCalibrator, trt.IInt8MinMaxCalibrator, trt.IInt8LegacyCalibrator])
def test_other_calibrators(base):
    source = calibrator(base, "cpu")
    assert_int8(int8_script("cpu", source).build())
    assert (b"MinMax" in source.cache) == (base is trt.IInt8MinMaxCalibrator)


def test_the_cache_of_unnamed_layers_serves_again():
    def build(source):
        script = Script()
        x = script.network.add_input("x", trt.float32, SHAPES[1])
        for seed in range(2):
            conv = script.network.add_convolution_nd(x, 16, (1, 1), random_array(16, 16, seed=seed))
            x = script.network.add_activation(conv.get_output(0), trt.ActivationType.RELU).get_output(0)
        script.network.mark_output(x)
        script.config.set_flag(trt.BuilderFlag.INT8)
        script.config.int8_calibrator = source
        return script.build().native.inspect()["quantization"]["layers"]

    layers = build(first := calibrator(trt.IInt8MinMaxCalibrator, "cpu"))
    theirs = b"TRT-8600-MinMaxCalibration\nx: 3d200000\n(Unnamed Layer* 1) [Activation]_output: 3e200000\n"
    for cache in (first.cache, theirs):
        assert len(layers) == 2 and build(calibrator(trt.IInt8MinMaxCalibrator, "cpu", cache)) == layers


def test_dynamic_ranges(any_device):
    script = int8_script(any_device)
    assert "needs config.int8_calibrator" in script.failure()
    script.network.get_input(0).dynamic_range = (-4, 4)
    for layer in script.network:
        layer.get_output(0).name += " renamed" * (not layer.get_output(0).is_network_output)
        assert layer.get_output(0).set_dynamic_range(-5, 5)
    assert_int8(script.build())


def test_it_answers_to_the_name_tensorrt_and_runs_without_the_compiler():
    code = """if True:
        import importlib.util, sys, tensorkiln.trt
        assert "tensorrt" not in sys.modules
        tensorkiln.trt.alias_as_tensorrt()
        import tensorrt
        assert tensorrt is tensorkiln.trt and importlib.util.find_spec("tensorrt")
        assert not {"onnx", "onnx_ir", "onnxruntime", "triton"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
