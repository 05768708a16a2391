import io
import pickle
import random
import zipfile

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.network import onnx_file
from tests.support import make_model, random_array, reference

WEIGHT = random_array(64, 8)
X = random_array(2, 64)


def product(weight=WEIGHT):
    return make_model("g (float[2,64] x) => (float[2,8] y) { y = MatMul(x, w) }", w=weight)


def answer(network):
    return reference(network.to_onnx(), {"x": X})["y"]


def save_with_external_weights(path, weight=WEIGHT):
    path.with_name("weights.bin").unlink(missing_ok=True)
    onnx.save(product(weight), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return buffer.getvalue()


def test_every_form_gives_the_same_network(tmp_path):
    path = tmp_path / "模型 1.ONNX"
    data = product().SerializeToString()
    path.write_bytes(data)
    sources = [path, str(path), data, bytearray(data), memoryview(data), product(), tk.Network(path)]
    sources.append(save_with_external_weights(tmp_path / "external.onnx"))
    assert len({tk.Network(source).fingerprint() for source in sources}) == 1
    np.testing.assert_allclose(answer(tk.Network(sources[-1])), X @ WEIGHT, atol=1e-5)


def test_fingerprint_sees_one_changed_weight():
    changed = WEIGHT.copy()
    changed[-1, -1] += 1
    assert tk.Network(product()).fingerprint() != tk.Network(product(changed)).fingerprint()


def test_weights_listed_as_inputs_are_not_inputs():
    model = make_model("g (float[2,64] x, float[64,8] w) => (float[2,8] y) { y = MatMul(x, w) }", opset=8, w=WEIGHT)
    model.ir_version = 3
    network = tk.Network(model)
    assert [tensor.name for tensor in network.inputs] == ["x"]
    onnx.checker.check_model(network.to_onnx())


def test_nodes_are_sorted_and_get_names_of_their_own():
    model = make_model("g (float[2] x) => (float[2] y) { y = Neg(b)\n b = Relu(a)\n a = Abs(x) }")
    model.graph.node[0].name = model.graph.node[1].name = "twin"
    nodes = list(tk.Network(model).model.graph)
    assert [node.op_type for node in nodes] == ["Abs", "Relu", "Neg"]
    assert len({node.name for node in nodes} - {None, ""}) == 3


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (product().SerializeToString()[:1000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (zipped(), "PyTorch"),
        (pickle.dumps({}, 2), "PyTorch"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"ftrt\0\0\0\0", "TensorRT"),
        (b"hello", "starts with b'hello'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files_are_named(tmp_path, content, words):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(tk.ModelError, match=f"Expected an ONNX model.*m.onnx.*{words}"):
        tk.build(tmp_path / "m.onnx", device="cpu")


def test_an_engine_is_no_model():
    with pytest.raises(tk.ModelError, match="a TensorKiln engine"):
        tk.build(tk.build(product(), device="cpu").to_bytes(), device="cpu")


def test_missing_files_and_wrong_objects(tmp_path):
    with pytest.raises(tk.ModelError, match=r"absent\.onnx.*No such file"):
        tk.build(tmp_path / "absent.onnx", device="cpu")
    with pytest.raises(tk.ModelError, match="directory"):
        tk.Network(tmp_path)
    for wrong in (3, None):
        with pytest.raises(tk.InputError, match="Expected a model as a path"):
            tk.build(wrong, device="cpu")


def test_a_cut_anywhere_is_noticed():
    data = product(WEIGHT[:, :1]).SerializeToString()
    for length in range(len(data)):
        with pytest.raises(tk.ModelError):
            tk.Network(data[:length])


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_changed_bytes_give_an_engine_or_our_error(count):
    data = make_model("g (float[N,2] x) => (float[N,2] y) { a = Mul(x, w)\n y = Elu<alpha=0.5>(a) }", w=X[0, :2])
    generator, refused = random.Random(0), 0
    for _ in range(count):
        changed = bytearray(data.SerializeToString())
        changed[generator.randrange(len(changed))] = generator.randrange(256)
        try:
            tk.build(changed, device="cpu")
        except tk.Error:
            refused += 1
    assert 0 < refused < count


@pytest.mark.parametrize(
    ("body", "words"),
    [("y = Add(x, ghost)", "reads 'ghost'"), ("z = Neg(x)", "output 'y'"), ("a = Neg(y)\n y = Add(x, a)", "cycle")],
)
def test_broken_graphs(body, words):
    with pytest.raises(tk.ModelError, match=words):
        tk.Network(make_model(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_weight_with_too_few_bytes():
    model = product()
    model.graph.initializer[0].raw_data = b"\0" * 8
    with pytest.raises(tk.ModelError, match="Weight 'w'"):
        tk.Network(model)


def test_external_weights_that_are_cut_missing_or_out_of_reach(tmp_path):
    path = save_with_external_weights(tmp_path / "m.onnx")
    with pytest.raises(tk.ModelError, match=r"weights\.bin.*Give the model's path"):
        tk.Network(path.read_bytes())
    (tmp_path / "weights.bin").write_bytes(b"\0" * 100)
    with pytest.raises(tk.ModelError, match=r"needs 2,048 bytes.*100 are there"):
        tk.Network(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(tk.ModelError, match=r"weights\.bin' is missing"):
        tk.Network(path)


@pytest.mark.parametrize("location", ["../weights.bin", "{parent}/weights.bin", "link.bin"])
def test_external_weights_come_only_from_the_models_folder(tmp_path, location):
    model = onnx.load(save_with_external_weights(tmp_path / "m.onnx"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(parent=tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link.bin").symlink_to(tmp_path / "weights.bin")
    (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tk.ModelError, match="must be in the model's folder"):
        tk.Network(tmp_path / "inner/m.onnx")


def test_model_and_weights_may_be_links_into_one_store(tmp_path):
    store, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    store.mkdir()
    snapshot.mkdir()
    save_with_external_weights(store / "m.onnx")
    for name, blob in (("m.onnx", "1a"), ("weights.bin", "2b")):
        (snapshot / name).symlink_to((store / name).rename(store / blob))
    np.testing.assert_allclose(answer(tk.Network(snapshot / "m.onnx")), X @ WEIGHT, atol=1e-5)


@pytest.mark.parametrize("is_old_runtime", [False, True])
def test_weights_past_the_limit_stay_outside_the_model(tmp_path, monkeypatch, is_old_runtime):
    if is_old_runtime:
        monkeypatch.delattr("onnxruntime.SessionOptions.add_external_initializers_from_files_in_memory", raising=False)
    monkeypatch.setattr(onnx_file, "INLINE_WEIGHTS_LIMIT", 100)
    tk.Network(product()).save(tmp_path / "m.onnx")
    tk.Network(tmp_path / "m.onnx").save(tmp_path / "m.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    engine = tk.load(tk.build(tmp_path / "m.onnx", device="cpu").to_bytes())
    np.testing.assert_allclose(engine.run(X)["y"], X @ WEIGHT, atol=1e-5)


def test_saving_into_a_missing_folder(tmp_path):
    with pytest.raises(tk.ModelError, match="Can't write"):
        tk.Network(product()).save(tmp_path / "absent" / "m.onnx")
