"""Parsed networks, edits to them, and plugins."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import tensorkiln as tk
import tensorkiln.trt as trt
from tests.caffe.models import caffemodel, layer, prototxt
from tests.support import make_model, random_array, reference
from tests.trt.support import EXPLICIT_BATCH, Script, from_device, on_device, small_cnn

CHAIN = "g (float[N,4] x) => (float[N,4] y) { a = Relu(x)  b = Mul(a, w)  y = Neg(b) }"


def chain(**options):
    return Script(make_model(CHAIN, w=np.float32(3)), **options)


def test_errors_are_listed(tmp_path):
    script = Script()
    parser = trt.OnnxParser(script.network, script.log)
    model = make_model("g (float[2] x) => (float[2] y) { a = Relu(x)  y = acme.Mystery(a) }")
    assert not parser.parse(b"nonsense") and not parser.parse_from_file(str(tmp_path / "missing.onnx"))
    assert not parser.parse(model.SerializeToString())
    damaged, missing, unknown = map(parser.get_error, range(parser.num_errors))
    assert damaged.code() == trt.ErrorCode.MODEL_DESERIALIZE_FAILED and "missing.onnx" in missing.desc()
    assert (unknown.code(), unknown.node(), unknown.node_operator()) == (trt.ErrorCode.UNSUPPORTED_NODE, 1, "Mystery")
    assert "group_norm_plugin" in str(unknown) and script.network.num_layers == 0
    assert parser.supports_operator("EfficientNMS_TRT") and not parser.supports_operator("Mystery")


def test_external_weights_are_found_by_path(tmp_path):
    path, x, script = tmp_path / "m.onnx", random_array(1, 16, 6, 6), Script()
    onnx.save(small_cnn(1), path, save_as_external_data=True, location="weights.bin")
    assert trt.OnnxParser(script.network, script.log).parse(path.read_bytes(), path=str(path))
    assert_allclose(script.run(x=x)["y"], reference(small_cnn(1), {"x": x})["y"], atol=1e-5)


def test_inputs_and_outputs_can_be_changed(any_device):
    script, x = chain(device=any_device), random_array(5, 4, dtype=np.float16)
    net = script.network
    first, last = net.get_input(0), net.get_output(0)
    assert (first.shape, last.shape, first.get_dimension_name(0)) == ((-1, 4), (-1, 4), "N")
    first.shape, first.dtype, first.name = [5, 4], trt.float16, "a"  # the name of another tensor
    last.dtype = trt.float16
    inner = net.get_layer(1).get_output(0)
    net.mark_output(inner)
    assert (inner.shape, inner.dtype) == ((5, 4), trt.float32)
    outputs = script.run(a=x)
    assert [(name, array.dtype) for name, array in outputs.items()] == [("y", np.float16), ("b", np.float32)]
    assert_allclose(outputs["y"], -3 * x.clip(0), rtol=1e-3)


def test_layers_go_before_inside_and_after_a_parsed_model():
    script, x = chain(), random_array(4, 2)
    net = script.network
    old, y = net.get_input(0), net.get_output(0)
    turn = net.add_shuffle(net.add_input("columns", trt.float32, (4, 2)))
    turn.first_transpose = (1, 0)
    net[0].set_input(0, turn.get_output(0))
    net.remove_tensor(old)
    net[2].set_input(0, net.add_unary(net[1].get_output(0), trt.UnaryOperation.SQRT).get_output(0))
    net.unmark_output(y)
    script.output("y", net.add_unary(y, trt.UnaryOperation.EXP))
    assert_allclose(script.run(columns=x)["y"], np.exp(-np.sqrt(3 * x.T.clip(0))), rtol=1e-5)
    with pytest.raises(tk.InputError, match="parsed layer"):
        net[1].op = trt.ElementWiseOperation.SUM


@pytest.mark.parametrize("flags", [0, EXPLICIT_BATCH])
def test_caffe(any_device, flags, tmp_path):
    gain, script = random_array(3), Script(flags=flags, device=any_device)
    (tmp_path / "a.prototxt").write_bytes(prototxt((2, 3, 4, 4), layer("Scale"), layer("ReLU", "", "out", "prob")))
    (tmp_path / "a.caffemodel").write_bytes(caffemodel(out=[gain]))
    parser = trt.CaffeParser()
    assert parser.parse(str(tmp_path / "missing"), None, script.network) is None and "missing" in script.log.text
    blobs = parser.parse(str(tmp_path / "a.prototxt"), str(tmp_path / "a.caffemodel"), script.network, trt.float32)
    assert blobs.find("nothing") is None and blobs.find("out").shape == (2, 3, 4, 4)[not flags :]
    script.network.mark_output(blobs.find("prob"))
    script.builder.max_batch_size = 4
    engine = script.build()
    assert (engine.max_batch_size, engine.get_binding_shape("prob")) == ((1, (2, 3, 4, 4)) if flags else (4, (3, 4, 4)))
    x, context = random_array(2, 3, 4, 4), engine.create_execution_context()
    memory = [on_device(x, any_device) for _ in engine]
    assert context.execute(batch_size=2, bindings=[each.address for each in memory])
    assert_allclose(from_device(memory[1], x.shape, any_device), (x * gain[:, None, None]).clip(0), rtol=1e-6)
    with pytest.raises(tk.InputError, match="5"):
        context.execute(5, [each.address for each in memory])


@tk.plugin("SplitSigns", version="2")
def split_signs(net, x, *, gain: float, mode: str = "plain"):
    return net.relu(x) * gain, net.relu(-x) * (gain if mode == "both" else 1.0)


def test_plugins_come_from_the_registry(any_device):
    script, x = Script(device=any_device), random_array(1, 4, 3, 3)
    assert trt.init_libnvinfer_plugins(script.log, "")
    registry, net, Type = trt.get_plugin_registry(), script.network, trt.PluginFieldType
    assert {"SplitSigns", "EfficientNMS_TRT"} <= {creator.name for creator in registry.plugin_creator_list}
    assert registry.get_plugin_creator("SplitSigns", "1") is None
    creator = registry.get_plugin_creator("SplitSigns", "2", "")
    assert [(field.name, field.type) for field in creator.field_names] == [("gain", Type.FLOAT32), ("mode", Type.CHAR)]
    fields = trt.PluginFieldCollection([trt.PluginField("gain", np.float32([3]), Type.FLOAT32)])
    fields.append(trt.PluginField("mode", b"both\0", Type.CHAR))
    first = net.add_input("x", trt.float32, x.shape)
    split = net.add_plugin_v2(inputs=[first], plugin=creator.create_plugin(name="split", field_collection=fields))
    assert split.num_outputs == 2 and script.output("negative", split, 1).shape == x.shape
    groups = [trt.PluginField("num_groups", np.int32([4]), Type.INT32)]
    norm = registry.get_creator("GroupNormalizationPlugin", "1").create_plugin("norm", groups)
    script.output("norm", net.add_plugin_v2([first, *map(script.constant, np.float32([[1] * 4, [0] * 4]))], norm))
    outputs = script.run(x=x)
    assert_allclose(outputs["negative"], 3 * (-x).clip(0), rtol=1e-6)
    assert_allclose(outputs["norm"], (x - x.mean((2, 3), keepdims=True)) / x.std((2, 3), keepdims=True), atol=1e-4)
    with pytest.raises(tk.ModelError, match="gain"):
        creator.create_plugin("split", trt.PluginFieldCollection())


def test_a_parsed_model_finds_a_plugin():
    body = '{ y, z = acme.SplitSigns<gain=2.0, plugin_version="2">(x) }'
    script = Script(make_model(f"g (float[2] x) => (float[2] y, float[2] z) {body}"))
    assert_allclose(script.run(x=np.float32([1, -1]))["y"], [2, 0])


def test_compiled_plugins_are_refused():
    with pytest.raises(tk.InputError, match="group_norm_plugin"):
        trt.get_plugin_registry().load_library("libplugins.so")
    with pytest.raises(tk.InputError, match="group_norm_plugin"):
        type("Mine", (trt.IPluginV2DynamicExt,), {})
