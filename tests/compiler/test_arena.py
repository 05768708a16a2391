"""Packing activations by their lives."""

import itertools
import random

import pytest

import tensorkiln as tk
from tensorkiln.compiler.arena import ALIGNMENT, place_buffers
from tensorkiln.plan.lives import live_bytes
from tensorkiln.plan.program import Buffer, If, Launch, Loop, Pointer
from tests.support import make_model, random_array


def launch(*buffers):
    return Launch(0, (1, 1, 1), tuple(Pointer(buffer, "update") for buffer in buffers))


def network(rng, layers):
    """Stages of shrinking tensors, with shortcuts and some scratch memory for split sums."""
    numbers = itertools.count()

    def new(blocks):
        return Buffer("arena", next(numbers), blocks * ALIGNMENT)

    made, steps = [new(64)], []
    for layer in range(layers):
        blocks = (64 >> (4 * layer // layers)) * rng.choice((1, 1, 2, 4))
        shortcut = [rng.choice(made[-4:])] if rng.random() < 0.4 else []
        scratch = [new(2 * blocks * rng.choice((2, 3, 4)))] if rng.random() < 0.3 else []
        made.append(new(blocks))
        steps.append(launch(*made[-2:], *shortcut, *scratch))
    return tuple(steps)


def alive_at_each_step(steps):
    used = [{x.buffer for x in step.arguments} for step in steps]
    return [set().union(*used[: now + 1]) & set().union(*used[now:]) for now in range(len(steps))]


def test_packings_are_safe_and_tight():
    ratios = []
    for seed in range(100):
        steps, arena_bytes, _ = place_buffers(network(random.Random(seed), 50))
        alive = alive_at_each_step(steps)
        for buffers in alive:
            spans = sorted((x.offset, x.offset + x.nbytes) for x in buffers)
            assert all(end <= start for (_, end), (start, _) in itertools.pairwise([*spans, (arena_bytes, None)])), seed
        assert live_bytes(steps) == max(sum(x.nbytes for x in buffers) for buffers in alive), seed
        ratios.append(arena_bytes / live_bytes(steps))
    assert min(ratios) >= 1 and max(ratios) <= 1.15 and sum(ratios) / len(ratios) <= 1.01


@pytest.mark.parametrize(
    ("control", "blocks"), [(lambda a, b: If(1, (a,), (b,)), 3), (lambda a, b: Loop(1, (a, b)), 5)], ids=["if", "loop"]
)
def test_branches_share_their_bytes_and_a_loop_does_not(control, blocks):
    steps = (control(*(launch(Buffer("arena", count, count * ALIGNMENT)) for count in (2, 3))),)
    assert place_buffers(steps)[1] == live_bytes(steps) == blocks * ALIGNMENT


def test_inspect_gives_the_bytes_alive_at_once():
    model = make_model(
        "g (float[10,16] x) => (y) { a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w) d = Tanh(c) y = MatMul(d, w) }",
        w=random_array(16, 16),
    )
    details = tk.build(model, device="emulator", precision="fp32").inspect()
    assert (details["live_bytes"], details["arena_bytes"]) == (2 * 640, 2 * 768)
