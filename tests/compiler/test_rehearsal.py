"""Small graphs choose tactics by their time as a whole."""

import logging

import numpy as np
import pytest

from tensorkiln.compiler.tuning import rehearsal, trials
from tensorkiln.plan.program import Pointer
from tests.compiler.tools import check
from tests.support import make_model, random_array


def perceptron(layers, rows=128):
    lines = (f"h{n} = MatMul(x{n}, a{n}) r{n} = Relu(h{n}) x{n + 1} = MatMul(r{n}, b{n})" for n in range(layers))
    weights = {f"a{n}": random_array(256, 1024, seed=n) / np.float32(12) for n in range(layers)}
    weights |= {f"b{n}": random_array(1024, 256, seed=n) / np.float32(32) for n in range(layers)}
    return make_model(f"g (float[{rows},256] x0) => (x{layers}) {{ {' '.join(lines)} }}", **weights)


def favour_a_loser(gpu):
    """Makes the graph faster with a kernel that is not the fastest by itself. Gives its source."""
    job = gpu.rehearsals[0]
    kept, rival = ({job.kernels[launch.kernel].source for launch in graph} for graph in job.graphs[:2])
    (source,) = rival - kept
    gpu.graph_us = lambda kernels: 100 - sum(kernel.source == source for kernel in kernels)
    return source


def test_the_whole_graphs_time_decides_and_is_remembered(gpu, tmp_path):
    model, cache = perceptron(4), tmp_path / "timings.json"
    alone = gpu.build(model)
    source = favour_a_loser(gpu)
    together = gpu.build(model, cache)
    assert sum(choice.draft.source == source for choice in gpu.choices.values()) >= 3 and together != alone
    gpu.rehearsals.clear()
    assert gpu.build(model, cache) == together
    assert not gpu.rehearsals and len(gpu.compiled) <= len(together)


def test_a_tactic_that_disagreed_is_never_tried(gpu):
    model = perceptron(4)
    gpu.build(model)
    source = favour_a_loser(gpu)
    gpu.wrong = lambda contest, name: contest.draft(name).source == source
    gpu.rehearsals.clear()
    gpu.build(model)
    assert gpu.rehearsals and all(kernel.source != source for job in gpu.rehearsals for kernel in job.kernels)


def test_a_long_graph_is_not_rehearsed(gpu, monkeypatch):
    monkeypatch.setattr(rehearsal, "_MOST_MICROSECONDS", 50)
    gpu.build(perceptron(4))
    assert not gpu.rehearsals


def test_every_buffer_lies_within_its_slot(gpu):
    gpu.build(perceptron(3))
    assert gpu.rehearsals
    for job in gpu.rehearsals:
        room = {slot.name: slot.nbytes for slot in job.slots}
        arguments = (x for graph in job.graphs for launch in graph for x in launch.arguments)
        for buffer in (x.buffer for x in arguments if isinstance(x, Pointer)):
            assert buffer.offset + buffer.nbytes <= room[trials.slot_name(buffer)]


@pytest.mark.gpu
def test_a_rehearsed_engine_is_right(caplog, tmp_path):
    cache = tmp_path / "timings.json"
    with caplog.at_level(logging.DEBUG, rehearsal.log.name):
        check(perceptron(3), {"x0": random_array(128, 256)}, "cuda", "fp16", effort=2, timing_cache=cache)
    assert "whole graph" in caplog.text and "can't be timed" not in caplog.text
