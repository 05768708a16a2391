"""Profiles, allocators and buffers on every device."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as tk
import tensorkiln.trt as trt
from tests.support import make_model, random_array
from tests.trt.support import Script, from_device, on_device


def doubling(device, *ranges):
    script = Script(make_model("g (float[N,3] x) => (float[N,3] y) { y = Add(x, x) }"), device=device)
    for batches in ranges:
        script.profile("x", *((batch, 3) for batch in batches))
    return script


def test_each_context_has_its_profile(any_device):
    script = doubling(any_device, (1, 1, 1), (1, 4, 8), (32, 32, 32))
    engine = script.build()
    assert (engine.num_optimization_profiles, engine.num_bindings, engine[5]) == (3, 6, "y [profile 2]")
    assert engine.get_tensor_profile_shape("x", 1) == [(1, 3), (4, 3), (8, 3)]
    context = engine.create_execution_context()
    assert context.get_tensor_shape("y") == (1, 3) and not context.set_input_shape("x", (4, 3))
    with pytest.raises(tk.InputError, match=r"In profile 0, .* but got \(4, 3\)"):
        context.execute_async_v3(0)
    assert context.set_optimization_profile_async(1, 0) and context.get_tensor_shape("y") == (-1, 3)
    assert context.get_max_output_size("y") == 8 * 3 * 4
    with pytest.raises(tk.InputError, match="set_input_shape"):
        context.execute_v2([0, 0])
    context.active_optimization_profile, x = 2, random_array(32, 3)
    memory = [on_device(x, any_device) for _ in range(2)]
    assert context.set_binding_shape(engine.get_binding_index("x [profile 2]"), x.shape)
    context.execute_v2([0, 0, None, None, *(each.address for each in memory)])
    assert_array_equal(from_device(memory[1], x.shape, any_device), x * 2)


def test_buffers_follow_the_shapes(any_device):
    context = doubling(any_device, (0, 4, 64)).build().create_execution_context()
    buffers = trt.Buffers(context)
    kept = {batch: buffers.run({"x": random_array(batch, 3)})["y"] for batch in (4, 64, 0, 2)}
    for batch, y in kept.items():
        assert_array_equal(y, random_array(batch, 3) * 2)
    address = buffers["x"].device
    context.set_input_shape("x", (5, 3))
    buffers.fit()
    buffers["x"].host[...] = 7
    buffers.upload()
    context.execute_async_v2(buffers.bindings, buffers.stream)
    buffers.download()
    y = buffers.outputs["y"].host
    assert buffers["x"].device == address
    for wrong, message in ((np.ones((2, 3)), "float64"), (random_array(65, 3), "65")):
        with pytest.raises(tk.InputError, match=message):
            buffers.run({"x": wrong})
    del buffers
    assert_array_equal(y, np.full((5, 3), 14))


def test_outputs_whose_size_the_data_decides(any_device):
    model = make_model("g (float[6] x) => (int64[1,?] found, float[6] y) { found = NonZero(x)  y = Neg(x) }")
    context = Script(model, device=any_device).build().create_execution_context()
    assert context.get_tensor_shape("found") == (1, -1)
    buffers = trt.Buffers(context)
    for x in np.float32([[0, 1, 0, 2, 0, 0], [0] * 6, [1] * 6]):
        outputs = buffers.run({"x": x})
        assert_array_equal(outputs["found"], np.nonzero(x))
        assert_array_equal(outputs["y"], -x)
        assert context.get_tensor_shape("found") == outputs["found"].shape


def test_output_shapes_are_known_before_the_run(any_device):
    model = make_model("g (float[1,1,H] x) => (float[1,1,?] y) { y = MaxPool<kernel_shape=[2], strides=[2]>(x) }")
    script = Script(model, device=any_device)
    script.profile("x", (1, 1, 2), (1, 1, 4), (1, 1, 9))
    context = script.build().create_execution_context()
    for length in (9, 4):
        x = np.arange(length, dtype=np.float32).reshape(1, 1, -1)
        context.set_input_shape("x", x.shape)
        shape = context.get_tensor_shape("y")
        assert shape == (1, 1, length // 2)
        memory = on_device(x, any_device), tk.PairedBuffer(context.get_max_output_size("y"), any_device)
        context.execute_v2([each.address for each in memory])
        assert_array_equal(from_device(memory[1], shape, any_device), x[..., 1::2])


def test_an_output_never_outgrows_the_shape_it_was_given():
    model = make_model("g (int64 n) => (int64[?] y) { y = Range(zero, n, one) }", zero=0, one=1)
    context = Script(model).build().create_execution_context()
    assert context.get_tensor_shape("y") == (0,)
    memory = on_device(np.int64(100), "cpu"), tk.PairedBuffer(1, "cpu")
    with pytest.raises(tk.InputError, match="needs an output allocator"):
        context.execute_v2([each.address for each in memory])


def test_a_missing_address_is_an_error(any_device):
    context = doubling(any_device, (1, 1, 1)).build().create_execution_context()
    with pytest.raises(tk.InputError, match="address"):
        context.execute_async_v3(0)
    with pytest.raises(tk.InputError, match="no tensor 'z'"):
        context.set_tensor_address("z", 256)


@pytest.mark.gpu
def test_inside_pytorchs_graph_capture():
    torch = pytest.importorskip("torch")
    context = doubling("cuda", (4, 4, 4)).build().create_execution_context()
    x, y = torch.zeros(4, 3, device="cuda"), torch.zeros(4, 3, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        context.execute_async_v2([x.data_ptr(), y.data_ptr()], torch.cuda.current_stream().cuda_stream)
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [[6] * 3] * 4


@pytest.mark.gpu
def test_in_a_context_that_the_caller_made():
    from tensorkiln.runtime.cuda.driver import call, cu

    call(cu.cuInit, 0)
    arguments = (None, 0, 0) if cu.CUDA_VERSION >= 13000 else (0, 0)
    theirs = call(cu.cuCtxCreate, *arguments)
    try:
        script, x = doubling("cuda", (4, 4, 4)), random_array(4, 3)
        assert_array_equal(script.run(x=x)["y"], x * 2)
        assert int(call(cu.cuCtxGetCurrent)) == int(theirs)
    finally:
        call(cu.cuCtxPopCurrent)
