import random

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.network.caffe.schema import new_message
from tests.caffe.models import caffemodel, fill_blob, layer, prototxt
from tests.support import random_array, reference

SHAPE = (1, 3, 4, 4)
X = random_array(*SHAPE)
KERNEL, BIAS = random_array(2, 3, 1, 1), random_array(2)
CONV = layer("Convolution", "convolution_param { num_output: 2 kernel_size: 1 }", top="conv")
RELU = 'layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }'
TEXT, WEIGHTS = prototxt(SHAPE, CONV, RELU), caffemodel(conv=[KERNEL, BIAS])


def expected(x):
    return np.maximum(np.einsum("nchw,oc->nohw", x, KERNEL[:, :, 0, 0]) + BIAS[:, None, None], 0)


def answer(network):
    return reference(network.to_onnx(), {"data": X})["conv"]


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + TEXT,
        TEXT.replace(b"\n", b"\r\n"),
        b"# note\r" + TEXT.replace(b"\n", b"\r"),
        TEXT.replace(b"\n", " # 卷积 }\n".encode()),
        TEXT.replace(b"\n", " # 卷积\n".encode("gbk")),
        TEXT.replace(b'"', b"'").replace(b"_param {", b"_param: {"),
        TEXT + layer("Dropout", "include { phase: TRAIN }", "conv").encode(),
    ],
    ids=["byte-order mark", "CRLF", "CR", "comments", "GBK comments", "other punctuation", "training layer"],
)
def test_the_same_prototxt_saved_differently(text):
    assert tk.from_caffe(text, WEIGHTS).fingerprint() == tk.from_caffe(TEXT, WEIGHTS).fingerprint()


def test_the_old_format():
    text = b"""input: "data" input_dim: 1 input_dim: 3 input_dim: 4 input_dim: 4
        layers { name: "conv" type: CONVOLUTION bottom: "data" top: "conv" blobs_lr: 1
                 convolution_param { num_output: 2 kernel_size: 1 weight_filler { type: "xavier" } } }
        layers { name: "relu" type: RELU bottom: "conv" top: "conv" }"""
    weights = new_message("Weights")
    blobs = weights.layers.add(name=b"conv").blobs
    blobs.add(num=2, channels=3, height=1, width=1, data=[KERNEL.tobytes()])
    blobs.add(num=1, channels=1, height=1, width=2, data=[BIAS.tobytes()])
    np.testing.assert_allclose(answer(tk.from_caffe(text, weights.SerializeToString())), expected(X), atol=1e-6)


def test_a_blobs_name_goes_to_its_last_value_and_an_input_keeps_its_own():
    first = 'layer { name: "first" type: "AbsVal" bottom: "data" top: "data" }'
    network = tk.from_caffe(prototxt(SHAPE, first, CONV, RELU, layer("TanH", bottom="conv")), WEIGHTS, outputs=["conv"])
    assert [node.name for node in network.model.graph] == ["first", "conv", "relu"]
    np.testing.assert_allclose(answer(network), expected(abs(X)), atol=1e-6)


def test_the_declared_shape_is_the_default_even_after_saving(tmp_path):
    tk.from_caffe(TEXT, WEIGHTS).save(tmp_path / "m.onnx")
    assert tk.build(tmp_path / "m.onnx", device="cpu").inputs[0].shape == SHAPE
    assert tk.build(tmp_path / "m.onnx", device="cpu", shapes={"height": 9}).outputs[0].shape == (1, 2, 9, 4)


def test_every_form_of_mean():
    image = random_array(1, 3, 6, 6)
    file = fill_blob(new_message("Blob"), image).SerializeToString()
    centre = image[..., 1:5, 1:5]
    for mean, subtracted in [(file, centre), (centre[0], centre), ((1, 2, 3), [[[1]], [[2]], [[3]]]), (5, 5)]:
        np.testing.assert_allclose(answer(tk.from_caffe(TEXT, WEIGHTS, mean)), expected(X - subtracted), atol=1e-5)
    with pytest.raises(tk.ModelError, match=r"mean of shape \(2,\)"):
        tk.from_caffe(TEXT, WEIGHTS, (1, 2))


@pytest.mark.parametrize(
    ("text", "weights", "words"),
    [
        (
            prototxt(SHAPE, layer("Warp", "warp_param { a: 1 }", top="a"), layer("Zoom")),
            WEIGHTS,
            r"Warp \(layer 'a'\), Zoom \(layer 'out'\)",
        ),
        (prototxt(SHAPE, layer("SoftmaxWithLoss")), WEIGHTS, "deploy"),
        (TEXT.replace(b"kernel_size", b"strid: 2 kernel_size"), WEIGHTS, '3:.*no field named "strid"'),
        (TEXT[:-9], WEIGHTS, "as a Caffe prototxt"),
        (TEXT.decode().encode("utf-16"), WEIGHTS, "not UTF-8"),
        (b"a {" * 5000, WEIGHTS, "as a Caffe prototxt"),
        (b"", WEIGHTS, "empty"),
        (CONV.encode(), WEIGHTS, "needs inputs"),
        (prototxt(SHAPE, layer("ReLU", bottom="dat")), WEIGHTS, "'out'.*no blob named 'dat'"),
        (prototxt(SHAPE, layer("Crop")), WEIGHTS, "'out'.*1 bottoms"),
        (TEXT, caffemodel(conv=[KERNEL.reshape(3, 2, 1, 1), BIAS]), r"'conv'.*\(2, 3, 1, 1\).*\(3, 2, 1, 1\)"),
        (TEXT, caffemodel(other=[KERNEL, BIAS]), "'conv'.*lacks"),
        (TEXT, caffemodel(conv=[KERNEL, BIAS, BIAS]), "'conv'.*doesn't use"),
        (TEXT, WEIGHTS[:-5], "truncated"),
        (TEXT, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named(text, weights, words):
    with pytest.raises(tk.ModelError, match=words):
        tk.from_caffe(text, weights)


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_changed_bytes_give_a_network_or_our_error(count):
    pool = layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }", "conv", "pool")
    view = layer("Reshape", "reshape_param { shape { dim: 0 dim: -1 } axis: 1 }", "pool")
    generator, refused = random.Random(count), 0
    for _ in range(count):
        files = [bytearray(prototxt(SHAPE, CONV, RELU, pool, view)), bytearray(WEIGHTS)]
        changed = generator.choice(files)
        changed[generator.randrange(len(changed))] = generator.choice([*b"0123456789-", generator.randrange(256)])
        try:
            tk.from_caffe(*files)
        except tk.Error:
            refused += 1
    assert 0 < refused < count
