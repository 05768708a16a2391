"""Small models to quantize, and ways to look at the result."""

import numpy as np
import onnx

import tensorkiln as tk
from tests.support import make_model, random_array, reference, relative_error


def weights(*shape, seed=0):
    fan_in = np.prod(shape[1:]) if len(shape) > 2 else shape[0]
    return (random_array(*shape, seed=seed) / np.sqrt(fan_in)).astype(np.float32)


def linear(seed=0):
    graph = "g (float[N,16] x) => (float[N,8] y) { [first] h = MatMul(x, a)\n r = Relu(h)\n [second] y = MatMul(r, b) }"
    return make_model(graph, a=weights(16, 32, seed=seed), b=weights(32, 8, seed=seed))


def residual(opset=20):
    """A stem with BatchNorm and a pool, a block with a shortcut conv, one without, a depthwise conv and a head."""
    graph = """g (float[N,3,8,8] x) => (float[N,10] y) {
        [stem] c0 = Conv<pads=[1,1,1,1]>(x, w0)
        n0 = BatchNormalization(c0, gain, shift, mean, variance)
        r0 = Relu(n0)
        [pool] p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r0)
        [main1] c1 = Conv<pads=[1,1,1,1]>(p, w1, shift)
        [shortcut] s1 = Conv(p, ws)
        [sum1] a1 = Add(c1, s1)
        r1 = Relu(a1)
        [main2] c2 = Conv<pads=[1,1,1,1]>(r1, w2, shift)
        [sum2] a2 = Add(c2, r1)
        r2 = Relu(a2)
        [depthwise] d = Conv<group=16, pads=[1,1,1,1]>(r2, wd)
        f = Flatten(d)
        [head] y = Gemm<transB=1>(f, wh, bh)
    }"""
    channel = {name: random_array(16, seed=seed) / 4 for seed, name in enumerate(("gain", "shift", "mean", "variance"))}
    return make_model(
        graph,
        opset=opset,
        **channel | {"gain": 1 + channel["gain"], "variance": 1 + channel["variance"] ** 2},
        w0=weights(16, 3, 3, 3),
        w1=weights(16, 16, 3, 3),
        w2=weights(16, 16, 3, 3, seed=1),
        ws=weights(16, 16, 1, 1),
        wd=weights(16, 1, 3, 3),
        wh=weights(256, 10).T.copy(),
        bh=random_array(10),
    )


def checked(network):
    model = network.to_onnx()
    onnx.checker.check_model(model, full_check=True)
    return model


def grids(network):
    """The scale and zero point of each tensor that has a QuantizeLinear."""
    found = [node.inputs for node in network.model.graph if node.op_type == "QuantizeLinear"]
    assert len({source for source, _, _ in found}) == len(found), "a tensor is quantized twice"
    return {x.name: (float(scale.const_value.numpy()), int(zero.const_value.numpy())) for x, scale, zero in found}


def readers_in_8_bits(network):
    """The nodes that read a dequantized activation."""
    quantizers = (node for node in network.model.graph if node.op_type == "QuantizeLinear")
    return {reader.name for node in quantizers for each in node.successors() for reader in each.successors()}


def error_of(network, model, x, part=np.s_[...]):
    """Against the float model, both run by ONNX Runtime as written."""
    actual, expected = (reference(each, {"x": x})["y"] for each in (checked(network), model))
    return relative_error(actual[part], expected[part])


def unguarded(data=None, **settings):
    return tk.Calibration(data, tolerance=None, **settings)
