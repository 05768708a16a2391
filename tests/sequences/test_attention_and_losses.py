import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from tests.sequences.checks import assert_same, build, check
from tests.support import make_model, random_array


@pytest.mark.parametrize("mask_type", ["bool", "float"])
def test_grouped_causal_attention_with_a_cache(device, mask_type):
    model = make_model(
        f"""g (float[B,S,32] q, float[B,S,16] k, float[B,S,16] v, {mask_type}[B,1,S,T] mask, float[B,2,P,8] past)
            => (float[B,S,32] y, float[B,2,?,8] keys, float[B,2,?,8] values) {{
            y, keys, values = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=2.0>(
                q, k, v, mask, past, past)
        }}""",
        opset=23,
    )
    engine = build(model, device, B=(1, 1, 2), S=(1, 3, 8), P=(0, 4, 8), T=(1, 7, 16))
    for new, old in [(3, 4), (5, 0)]:
        mask = random_array(2, 1, new, new + old) > -0.5
        mask[0, 0, 1] = False
        feed = {
            name: random_array(2, new, width, seed=ord(name)) for name, width in {"q": 32, "k": 16, "v": 16}.items()
        }
        feed["mask"] = mask if mask_type == "bool" else np.where(mask, random_array(*mask.shape), -np.inf)
        feed["past"] = random_array(2, 2, old, 8)
        outputs = engine.run(feed)
        assert not outputs["y"][0, 1].any()
        expected = dict(zip(outputs, ReferenceEvaluator(model).run(None, feed), strict=True))
        assert_same(outputs, expected | {"y": np.nan_to_num(expected["y"])})


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(device, interleaved):
    model = make_model(
        f"""g (float[B,S,24] x, int64[B,S] places) => (float[B,S,24] y) {{
            y = RotaryEmbedding<num_heads=2, rotary_embedding_dim=8, interleaved={interleaved}>(x, cos, sin, places)
        }}""",
        opset=23,
        cos=random_array(9, 4),
        sin=random_array(9, 4, seed=1),
    )
    feed = {"x": random_array(2, 3, 24), "places": np.int64([[0, 8, 2], [5, 5, 1]])}
    check(model, device, feed, B=(1, 1, 2), S=(1, 2, 8))


@pytest.mark.parametrize(("reduction", "shape"), [("mean", ""), ("sum", ""), ("none", "[B,3]")])
def test_cross_entropy(device, reduction, shape):
    model = make_model(
        f"""g (float[B,5,3] x, int64[B,3] labels) => (float{shape} loss) {{
            loss = SoftmaxCrossEntropyLoss<reduction="{reduction}", ignore_index=-100>(x, labels, weights)
        }}""",
        weights=np.abs(random_array(5)),
    )
    feed = {"x": random_array(2, 5, 3), "labels": np.int64([[0, 4, -100], [2, 2, 1]])}
    engine = check(model, device, feed, B=(1, 1, 4))
    with pytest.raises(tk.InputError, match="out of range"):
        engine.run(feed | {"labels": feed["labels"] - 1})
