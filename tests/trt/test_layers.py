"""Layer calls against NumPy and ONNX Runtime. Each test builds one network with many outputs."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorkiln as tk
import tensorkiln.trt as trt
from tests.support import make_model, random_array, reference
from tests.trt.support import Script, run

Sum, Plain = trt.ElementWiseOperation.SUM, trt.MatrixOperation.NONE


class Cases(Script):
    def __init__(self, device, x, shape=None, **options):
        super().__init__(device=device, **options)
        self.array, self.expected = x, {}
        self.x = self.network.add_input("x", trt.float32, shape or x.shape)

    def expect(self, expected, layer, index=0, **settings):
        tensor = self.output(f"{len(self.expected)} {layer.name}", layer, index, **settings)
        self.expected[tensor.name] = expected = np.asarray(expected)
        sizes = expected.shape[self.network.has_implicit_batch_dimension :]
        assert all(size in (-1, real) for size, real in zip(tensor.shape, sizes, strict=True)), tensor.name
        return tensor

    def onnx(self, expression, **weights):
        model = make_model(f"g (float[?,?,?,?] x) => (float[] y) {{ y = {expression} }}", **weights)
        return reference(model, {"x": self.array})["y"]

    def check(self):
        for name, actual in self.run(x=self.array).items():
            assert actual.shape == self.expected[name].shape, name
            assert_allclose(actual, self.expected[name], rtol=2e-4, atol=2e-5, err_msg=name)


def test_pointwise_layers(any_device):
    x, other = random_array(2, 3, 4, 5), random_array(1, 3, 1, 5)
    c = Cases(any_device, x)
    net, erf = c.network, np.vectorize(math.erf)
    a, b = 0.3, 1.5
    activations = {
        "RELU": x.clip(0),
        "SIGMOID": 1 / (1 + np.exp(-x)),
        "TANH": np.tanh(x),
        "LEAKY_RELU": np.where(x > 0, x, a * x),
        "ELU": np.where(x > 0, x, a * np.expm1(x)),
        "SELU": b * np.where(x > 0, x, a * np.expm1(x)),
        "SOFTSIGN": x / (1 + abs(x)),
        "SOFTPLUS": a * np.log1p(np.exp(b * x)),
        "CLIP": x.clip(a, b),
        "HARD_SIGMOID": (a * x + b).clip(0, 1),
        "SCALED_TANH": a * np.tanh(b * x),
        "THRESHOLDED_RELU": x * (x > a),
        "GELU_ERF": x / 2 * (1 + erf(x / 2**0.5)),
        "GELU_TANH": x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    }
    for kind in trt.ActivationType:
        c.expect(activations[kind.name], net.add_activation(c.x, kind), alpha=a, beta=b)
    binary = {"SUM": "add", "PROD": "multiply", "MAX": "maximum", "MIN": "minimum", "SUB": "subtract", "DIV": "divide"}
    for name, function in (binary | {"FLOOR_DIV": "floor_divide", "LESS": "less", "GREATER": "greater"}).items():
        last = net.add_elementwise(c.x, c.constant(other), trt.ElementWiseOperation[name])
        c.expect(getattr(np, function)(x, other), last)
    c.expect(np.maximum(x, other), net.add_select(last.get_output(0), c.x, c.constant(other)))
    for name, function in {"EXP": np.exp, "RECIP": np.reciprocal, "NEG": np.negative, "ERF": erf}.items():
        c.expect(function(x), net.add_unary(c.x, trt.UnaryOperation[name]))
    whole = c.expect(x.astype("i4"), net.add_cast(c.x, trt.int32))
    two = c.constant(np.full((1, 1, 1, 1), 2, np.int64))
    c.expect(x.astype("i4") // 2, net.add_elementwise(whole, two, trt.ElementWiseOperation.FLOOR_DIV))
    identity = net.add_identity(whole)
    identity.set_output_type(0, trt.float32)
    assert c.expect(np.trunc(x), identity).dtype == trt.float32
    c.expect(np.where(x > 0, x, x * other), net.add_parametric_relu(c.x, c.constant(other)))
    by_channel, by_element = random_array(3, 1, 1), random_array(3, 4, 5)
    twos = np.full(3, 2, np.float32)
    c.expect((x * by_channel + 2) ** 2, net.add_scale(c.x, trt.ScaleMode.CHANNEL, twos, by_channel.ravel(), twos))
    c.expect(x + by_element, net.add_scale(c.x, trt.ScaleMode.ELEMENTWISE, trt.Weights(by_element), trt.Weights()))
    c.expect(x * 2, net.add_scale(c.x, trt.ScaleMode.UNIFORM, scale=twos[:1]))
    scale = c.constant(np.float32([0.25]))
    narrow = net.add_quantize(c.x, scale).get_output(0)
    c.expect(np.round(x * 4) / 4, net.add_dequantize(narrow, scale))
    c.check()


def test_window_layers(any_device):
    c = Cases(any_device, random_array(2, 4, 7, 8))
    net, w, b, Mode = c.network, random_array(6, 2, 3, 3), random_array(6), trt.PaddingMode
    for attributes, settings in [
        ("strides=[2,1], pads=[1,2,1,2]", {"stride_nd": (2, 1), "padding_nd": trt.DimsHW(1, 2)}),
        ("dilations=[2,2], pads=[2,2,2,2]", {"dilation": (2, 2), "padding_mode": Mode.SAME_UPPER}),
        ("strides=[2,2], pads=[1,1,1,0]", {"stride": (2, 2), "padding_mode": Mode.SAME_LOWER}),
        ("strides=[2,2], pads=[0,0,0,1]", {"stride": (2, 2), "padding_mode": Mode.EXPLICIT_ROUND_UP}),
        ("pads=[1,0,0,2]", {"pre_padding": (1, 0), "post_padding": (0, 2)}),
    ]:
        layer = net.add_convolution_nd(c.x, 6, (3, 3), w.ravel(), trt.Weights(b))
        c.expect(c.onnx(f"Conv<group=2, {attributes}>(x, w, b)", w=w, b=b), layer, num_groups=2, **settings)
    w = random_array(4, 3, 3, 3)
    layer = net.add_deconvolution_nd(c.x, 3, (3, 3), w)
    expected = c.onnx("ConvTranspose<strides=[2,2], pads=[0,0,1,1]>(x, w)", w=w)
    c.expect(expected, layer, stride_nd=(2, 2), padding_mode=Mode.SAME_UPPER)
    layer = net.add_convolution(c.x, 1, (1, 1), trt.Weights())
    layer.set_input(1, c.constant(np.ones((1, 4, 1, 1), np.float32)))
    c.expect(c.array.sum(1, keepdims=True), layer)

    def pool(kind):
        return net.add_pooling_nd(c.x, trt.PoolingType[kind], (3, 3))

    most, mean = (c.onnx(f"{kind}Pool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)") for kind in ("Max", "Average"))
    c.expect(most[..., 1:-1, 1:-1], pool("MAX"))  # the stride is 1, not the window
    c.expect(mean, pool("AVERAGE"), padding=(1, 1))
    c.expect(0.75 * most + 0.25 * mean, pool("MAX_AVERAGE_BLEND"), padding=(1, 1), blend_factor=0.25)
    expected = c.onnx("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)")
    c.expect(expected, pool("AVERAGE"), padding=(1, 1), average_count_excludes_padding=False)
    expected = c.onnx("MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)")
    c.expect(expected, pool("MAX"), stride=(2, 2), padding_mode=Mode.EXPLICIT_ROUND_UP)
    c.expect(c.onnx("LRN<size=3, alpha=0.5, beta=0.75, bias=2.0>(x)"), net.add_lrn(c.x, 3, 0.5, 0.75, 2))
    c.expect(np.pad(c.array, [(0, 0), (0, 0), (1, 0), (0, 2)])[..., 1:], net.add_padding_nd(c.x, (1, -1), (0, 2)))
    c.expect(c.array.repeat(2, 2).repeat(3, 3), net.add_resize(c.x), shape=(1, 1, 1, 1), scales=[1, 1, 2, 3])
    expected = c.onnx(
        'Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", "", s)', s=[2, 4, 9, 5]
    )
    c.expect(expected, net.add_resize(c.x), shape=(2, 4, 9, 5), resize_mode=trt.ResizeMode.LINEAR, align_corners=True)
    c.check()


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def normalized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def add_common_cases(c, lead):
    """The same calls serve both kinds of batch: axes are counted without an implicit one."""
    net, x, ones = c.network, c.array, (1,) * (1 - lead)

    def bits(*axes):
        return sum(1 << axis - lead for axis in axes)

    c.expect(softmax(x, 1), net.add_softmax(c.x))
    c.expect(softmax(x, 3), net.add_softmax(c.x), axes=bits(3))
    c.expect(x.mean((1, 3)), net.add_reduce(c.x, trt.ReduceOperation.AVG, bits(1, 3), False))
    c.expect(x.max(2, keepdims=True), net.add_reduce(c.x, trt.ReduceOperation.MAX, bits(2), keep_dims=True))
    least = net.add_topk(c.x, trt.TopKOperation.MIN, 2, bits(3))
    c.expect(np.sort(x)[..., :2], least)
    assert c.expect(np.argsort(x)[..., :2], least, 1).dtype == trt.int32
    w, v = random_array(*ones, 1, 6, 5), random_array(*ones, 1, 5)
    c.expect(x @ w.swapaxes(-1, -2), net.add_matrix_multiply(c.x, Plain, c.constant(w), trt.MatrixOperation.TRANSPOSE))
    c.expect(x @ v.ravel(), net.add_matrix_multiply(c.x, Plain, c.constant(v), trt.MatrixOperation.VECTOR))
    w, b = random_array(7, 80), random_array(7)
    c.expect((x.reshape(-1, 80) @ w.T + b)[..., None, None], net.add_fully_connected(c.x, 7, w, b))
    c.expect(np.concatenate([x, x], 1), net.add_concatenation([c.x, c.x]))
    c.expect(x[:, :, [3, 0]], net.add_gather(c.x, c.constant(np.int32([3, 0])), 2 - lead))
    c.expect(
        x.transpose(0, 2, 3, 1).reshape(len(x), 4, -1).transpose(0, 2, 1),
        net.add_shuffle(c.x),
        first_transpose=[axis - lead for axis in (0, 2, 3, 1)[lead:]],
        reshape_dims=(0, 0, -1)[lead:],
        second_transpose=trt.Permutation([axis - lead for axis in (0, 2, 1)[lead:]]),
    )
    c.expect(x[:, 1:3, ::-1, ::2], net.add_slice(c.x, (0, 1, 3, 0)[lead:], (2, 2, 4, 3)[lead:], (1, 1, -1, 2)[lead:]))
    for mode, padding in {"WRAP": "wrap", "CLAMP": "edge", "REFLECT": "reflect", "FILL": "constant"}.items():
        layer = net.add_slice(c.x, (0, 0, -2, 0)[lead:], (2, 4, 7, 5)[lead:], (1, 1, 1, 1)[lead:])
        c.expect(np.pad(x, [(0, 0), (0, 0), (2, 1), (0, 0)], padding), layer, mode=trt.SampleMode[mode])


def test_reductions_and_views(any_device):
    x, gain = random_array(2, 4, 4, 5), random_array(1, 2, 1, 1)
    c = Cases(any_device, x)
    add_common_cases(c, 0)
    net, row = c.network, random_array(1, 1, 1, 5)
    c.expect(normalized(x, 3) * row + row, net.add_normalization(c.x, c.constant(row), c.constant(row), 1 << 3))
    layer = net.add_normalization(c.x, c.constant(gain), c.constant(gain), 0b1100)
    c.expect(((normalized(x.reshape(2, 2, 8, 5), (2, 3)) + 1) * gain).reshape(x.shape), layer, num_groups=2)
    c.expect(np.einsum("abcd,abed->ace", x, x), net.add_einsum([c.x, c.x], "abcd,abed->ace"))
    c.expect(x[:, None], net.add_unsqueeze(c.x, c.constant(np.int32([1]))))
    c.check()


def test_implicit_batch(any_device):
    x, extra = random_array(3, 4, 4, 5), random_array(1, 4, 5)
    c = Cases(any_device, x, shape=x.shape[1:], flags=0)
    c.builder.max_batch_size = 4
    add_common_cases(c, 1)
    c.expect(np.concatenate([x, [extra] * 3], 1), c.network.add_concatenation([c.x, c.constant(extra)]))
    c.expect(x + extra, c.network.add_elementwise(c.x, c.constant(extra), Sum))
    c.expect(x.repeat(2, 3), c.network.add_resize(c.x), shape=(4, 4, 10))
    c.check()


def test_a_window_on_three_axes_means_an_implicit_batch():
    x = random_array(1, 2, 4, 4)
    c = Cases("cpu", x, shape=(2, 4, 4), flags=0)
    c.expect(x.max((2, 3), keepdims=True), c.network.add_pooling(c.x, trt.PoolingType.MAX, (4, 4)))
    assert c.build().has_implicit_batch_dimension
    c.check()


def test_shape_tensors(any_device):
    x = random_array(3, 5, 4)
    c = Cases(any_device, x, shape=(-1, -1, 4))
    c.profile("x", (1, 2, 4), (2, 4, 4), (4, 8, 4))
    net = c.network
    shape = net.add_shape(c.x).get_output(0)
    batch = net.add_slice(shape, (0,), (1,), (1,)).get_output(0)
    flatten = net.add_shuffle(c.x)
    flatten.set_input(1, net.add_concatenation([batch, c.constant(np.int32([-1]))]).get_output(0))
    c.expect(x.reshape(3, -1), flatten)
    tail = net.add_slice(c.x, (0, 1, 0), (0, 0, 0), (1, 1, 1))
    tail.set_input(2, net.add_elementwise(shape, c.constant(np.int32([0, -1, 0])), Sum).get_output(0))
    c.expect(x[:, 1:], tail)
    c.check()


def test_an_edit_reaches_later_layers_and_the_next_build():
    script, x = Script(), random_array(1, 1, 8, 8)
    net = script.network
    pool = net.add_pooling_nd(net.add_input("x", trt.float32, x.shape), trt.PoolingType.MAX, (1, 1))
    y = script.output("y", net.add_identity(pool.get_output(0)))
    assert y.shape == [1, 1, 8, 8] and (pool.type, net[0].type) == (trt.PoolingType.MAX, trt.LayerType.POOLING)
    before = script.build()
    pool.stride_nd = (2, 4)
    assert y.shape == (1, 1, 4, 2)
    assert_allclose(script.run(x=x)["y"], x[..., ::2, ::4])
    assert_allclose(run(before, x=x)["y"], x)


def test_a_deep_network():
    script = Script()
    x = script.network.add_input("x", trt.float32, (2,))
    for _ in range(1200):
        layer = script.network.add_unary(x, trt.UnaryOperation.NEG)
        x = layer.get_output(0)
    script.output("y", layer)
    assert_allclose(script.run(x=np.float32([1, 2]))["y"], [1, 2])


def test_mistakes_name_the_layer():
    script = Script()
    x = script.network.add_input("x", trt.float32, (1, 3, 4, 4))
    conv = script.network.add_convolution_nd(x, 2, (3, 3), np.ones(50, np.float32))
    assert "no outputs" in script.failure()
    script.output("y", conv, name="stem")
    assert "Layer 'stem': 50 weights don't fill the shape (2, 3, 3, 3)" in script.failure()
    conv.set_input(0, conv.get_output(0))
    assert "'stem' needs its own output" in script.failure()
    with pytest.raises(tk.InputError, match=r"IConvolutionLayer\.strides"):
        conv.strides = (2, 2)
    with pytest.raises(tk.InputError, match="get_output"):
        script.network.add_identity(conv)
    with pytest.raises(tk.InputError, match="add_loop"):
        script.network.add_loop()
