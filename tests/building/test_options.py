import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.build.request import match_nodes
from tests.conftest import has_gpu
from tests.support import make_model, random_array

SUM = make_model("g (float[batch,3,length] a, float[batch,3,1] b) => (float[batch,3,length] y) { [add] y = Add(a, b) }")
NEGATE = make_model("g (float[4] x) => (float[4] y) { [neg] y = Neg(x) }")


def ranges(model, shapes):
    return [tuple(each) for each in tk.build(model, device="cpu", shapes=shapes).inputs[0].ranges]


@pytest.mark.parametrize(
    "shapes",
    [
        {"batch": tk.Range(1, 2, 4), "length": 5},
        {"a": tk.Range(min=(1, 3, 5), opt=(2, 3, 5), max=[4, 3, 5])},
        {"a": (tk.Range(1, 2, 4), 3, np.int64(5))},
        [{"b": tk.Range((1, 3, 1), (2, 3, 1), (4, 3, 1)), "batch": tk.Range(1, 2, 4), "length": 5}],
    ],
)
def test_every_form_of_shapes(shapes):
    assert ranges(SUM, shapes) == [((1, 3, 5), (2, 3, 5), (4, 3, 5))]


def test_an_open_batch_gets_a_default_and_the_log_says_so(caplog):
    assert ranges(SUM, {"length": 5}) == [((1, 3, 5), (1, 3, 5), (16, 3, 5))]
    assert "'batch' has no range" in caplog.text


def test_sizes_without_names_are_independent():
    model = make_model("g (float[?,?] x) => (float[?,?] y) { y = Neg(x) }")
    assert ranges(model, {"x": (2, 7)}) == ranges(model, {"x[0]": 2, "x[1]": 7}) == [((2, 7),) * 3]
    for size in model.graph.input[0].type.tensor_type.shape.dim:
        size.dim_value = -1
    assert ranges(model, {"x": (2, 7)}) == [((2, 7),) * 3]


def test_several_profiles(any_device):
    engine = tk.build(SUM, device=any_device, shapes=[{"a": (1, 3, 2)}, {"batch": 2, "length": tk.Range(4, 8, 9)}])
    for batch, length in [(1, 2), (2, 5)]:
        a, b = random_array(batch, 3, length), random_array(batch, 3, 1)
        np.testing.assert_allclose(engine.run({"a": a, "b": b})["y"], a + b, rtol=1e-6)
    assert engine.output_shapes({"a": (2, 3, 9), "b": (2, 3, 1)}) == {"y": (2, 3, 9)}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shapes": None}, r"shapes=\{'length': tk.Range.*--shape length="),
        ({"shapes": {"c": (1, 3, 5)}}, r"no input or open dimension 'c'.*'a' \(batch, 3, length\)"),
        ({"shapes": {"a": (1, 3)}}, r"rank 3, but got the shape \(1, 3\)"),
        ({"shapes": {"a": (1, 4, 5)}}, "at 3, but got 4"),
        ({"shapes": {"a": (1, 3, 5), "b": (2, 3, 1)}}, "'batch' is given twice"),
        ({"shapes": {"length": (1, 2, 3)}}, "one dimension"),
        ({"shapes": {"length": tk.Range(4, 2, 8)}}, "min <= opt <= max"),
        ({"shapes": {"a": tk.Range((1, 3), (1, 3, 1), (1, 3, 1))}}, "one rank"),
        ({"shapes": {"a": (-1, 3, 5)}}, "axis 0 of 'a'.*-1"),
        ({"shapes": {"length": 2.5}}, "whole number"),
        ({"shapes": (1, 3, 5)}, "dict by input"),
        ({"precision": "half"}, "'fp32', 'tf32', 'fp16', 'bf16'.*'half'"),
        ({"effort": 4}, "0 to 3, but got 4"),
        ({"workspace_bytes": -1}, "workspace_bytes"),
        ({"layer_precisions": {"head*": "fp32"}}, r"'head\*' matches no node.*'add'"),
        ({"layer_precisions": {"add": "fp64"}}, "precision of 'add'"),
        ({"layer_precisions": ["add"]}, "as a dict"),
        ({"device": "tpu"}, "'tpu'"),
        ({"arch": "sm_87"}, "can't go with device='cpu'"),
        ({"cache_dir": False}, "cache_dir as a path or None"),
    ],
)
def test_wrong_options(options, words):
    with pytest.raises(tk.InputError, match=words):
        tk.build(SUM, **{"device": "cpu", "shapes": {"length": 5}} | options)


def test_later_patterns_win_and_whole_names_are_no_patterns():
    patterns = [("/head/*", "fp32"), ("/head/b", "bf16"), ("x[0]", "tf32")]
    matched = match_nodes(patterns, ["/head/a", "/head/b", "/body/a", "x[0]", "x0"])
    assert matched == {"/head/a": "fp32", "/head/b": "bf16", "x[0]": "tf32"}


def test_unknown_operators_are_named(any_device):
    with pytest.raises(tk.ModelError, match="Mystery"):
        tk.build(make_model("g (float[4] x) => (float[4] y) { y = Mystery(x) }"), device=any_device)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"z": np.ones(4, np.float32)}, ["'z'", "'x'"]),
        ({"x": np.ones(5, np.float32)}, ["4", "5"]),
        ({"x": np.ones(4, np.complex64)}, ["float32", "complex64"]),
    ],
)
def test_wrong_inputs_say_what_was_expected_and_what_came(any_device, inputs, words):
    with pytest.raises(tk.InputError) as caught:
        tk.build(NEGATE, device=any_device).run(inputs)
    assert all(word in str(caught.value) for word in words)


def test_a_missing_gpu_is_an_error_and_the_default_device_exists():
    with pytest.raises(tk.DeviceError):
        tk.build(NEGATE, device="cuda:99")
    assert tk.build(NEGATE).device == ("cuda:0" if has_gpu() else "cpu")


def test_an_engine_for_another_gpu_is_saved_and_cached_but_does_not_run(tmp_path):
    stages = []
    for _ in range(2):
        stages.clear()
        engine = tk.build(NEGATE, arch="sm_87", cache_dir=tmp_path, progress=lambda *step: stages.append(step))
        engine.save(tmp_path / "orin.engine")
        assert tk.inspect(tmp_path / "orin.engine")["target"]["arch"] == "sm_87"
        with pytest.raises(tk.Error, match="sm_87" if has_gpu() else "GPU|driver"):
            engine.run(np.ones(4, np.float32))
    assert not stages, "the second build compiled again"


def test_the_function_build_outlives_the_import_of_its_package():
    assert callable(tk.build)
    assert all(hasattr(tk, name) for name in tk.__all__)
