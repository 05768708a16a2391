import numpy as np
import pytest

import tensorkiln as tk
from tests.sequences.checks import assert_same, build, check
from tests.support import make_model, random_array, reference, relative_error

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(kind, hidden, attributes="", full=True, element="float"):
    """With `full`, the layer has lengths, initial states and peepholes."""
    directions, rows = 1 + ("bidirectional" in attributes), GATES[kind] * hidden
    state, is_lstm = f"{element}[{directions},B,{hidden}]", kind == "LSTM"
    inputs = f", int32[B] lengths, {state} h" + f", {state} c" * is_lstm if full else ""
    operands = ", lengths, h" + ", c, p" * is_lstm if full else ""
    dtype = np.float16 if element == "float16" else np.float32
    weights = {
        "w": random_array(directions, rows, 5) / 2,
        "r": random_array(directions, rows, hidden) / (2 * hidden**0.5),
        "b": random_array(directions, 2 * rows) / 2,
        "p": random_array(directions, 3 * hidden) / 2,
    }
    return make_model(
        f"""g ({element}[T,B,5] x{inputs})
            => ({element}[T,{directions},B,{hidden}] y, {state} last_h{f", {state} last_c" * is_lstm}) {{
            y, last_h{", last_c" * is_lstm} = {kind}<hidden_size={hidden}{attributes}>(x, w, r, b{operands})
        }}""",
        **{name: array.astype(dtype) for name, array in weights.items()},
    )


def feed(model, steps, batch):
    arrays = {"x": random_array(steps, batch, 5)}
    for seed, value in enumerate(model.graph.input[2:]):
        directions, _, hidden = (size.dim_value for size in value.type.tensor_type.shape.dim)
        arrays[value.name] = random_array(directions, batch, hidden, seed=seed)
        arrays["lengths"] = (steps - np.arange(batch, dtype=np.int32)) % (steps + 1)
    return arrays


BOTH = ', direction="bidirectional"'
BACKWARD = ', direction="reverse"'
CELLS = [
    ("LSTM", BOTH),
    ("LSTM", BACKWARD + ", clip=0.7, input_forget=1"),
    ("GRU", BOTH + ", linear_before_reset=1"),
    ("GRU", BACKWARD + ", clip=1.5"),
    ("RNN", BOTH),
]


@pytest.mark.parametrize(("kind", "attributes"), CELLS)
@pytest.mark.parametrize(("hidden", "usual_batch"), [(6, 1), (130, 1), (130, 8)], ids=["alone", "vectors", "tiles"])
def test_each_kernel_with_open_sizes(device, kind, attributes, hidden, usual_batch):
    model = layer(kind, hidden, attributes)
    shapes = [(2, 17), (1, 1)] if usual_batch > 1 else [(3, 5), (1, 1)] if hidden == 6 else [(2, 2)]
    check(model, device, *(feed(model, *shape) for shape in shapes), T=(1, 4, 50), B=(1, usual_batch, 40))


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        (
            "LSTM",
            ', activations=["HardSigmoid", "Softsign", "Elu"], activation_alpha=[0.3, 0.9], activation_beta=[0.4]',
        ),
        ("RNN", BOTH + ', activations=["LeakyRelu", "Softplus"], activation_alpha=[0.2]'),
        ("RNN", BOTH + ', activations=["ThresholdedRelu", "Relu"], activation_alpha=[0.2]'),
        ("GRU", ', activations=["Affine", "ScaledTanh"], activation_alpha=[0.2, 0.8], activation_beta=[0.5, 1.2]'),
    ],
)
def test_activations(device, kind, attributes):
    model = layer(kind, 7, attributes, full=False)
    check(model, device, feed(model, 3, 2), T=3, B=2)


@pytest.mark.parametrize("hidden", [4, 70])
def test_no_steps_keep_the_state(device, hidden):
    model = layer("GRU", hidden)
    model.graph.node[0].input[4] = ""
    arrays = feed(model, 0, 2)
    outputs = build(model, device, T=(0, 2, 4), B=2).run(arrays)
    assert_same(outputs, {"y": np.zeros((0, 1, 2, hidden), np.float32), "last_h": arrays["h"]})


def test_length_beyond_the_steps_is_refused(device):
    model = layer("RNN", 4)
    with pytest.raises(tk.InputError, match="out of range"):
        build(model, device, T=3, B=1).run(feed(model, 3, 1) | {"lengths": np.int32([4])})


@pytest.mark.parametrize("batch", [1, 8])
def test_half_precision(device, batch):
    model = layer("LSTM", 72, full=False)
    arrays = feed(model, 3, batch)
    engine = tk.build(model, device=device, precision="fp16", shapes={"T": 3, "B": batch}, effort=0)
    assert relative_error(engine.run(arrays)["y"], reference(model, arrays)["y"]) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "attributes"), [CELLS[0], CELLS[3]])
@pytest.mark.parametrize(("hidden", "batch"), [(64, 300), (256, 1), (1100, 3), (256, 20), (512, 200)])
def test_many_blocks_agree_on_every_run(kind, attributes, hidden, batch):
    """The emulator runs one block at a time, so only a GPU shows whether they wait for each other."""
    model = layer(kind, hidden, attributes)
    arrays = feed(model, 60, batch)
    engine = check(model, "cuda", arrays, tolerance=1e-4, T=60, B=batch)
    first = engine.run(arrays)
    for _ in range(10):
        assert_same(engine.run(arrays), first, tolerance=0)
