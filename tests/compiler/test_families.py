"""Similar kernels go by one another's times. A made-up timer stands for the GPU."""

import numpy as np
import pytest

from tensorkiln.compiler.tuning import contest, tuner
from tests.compiler.tools import check
from tests.support import make_model, random_array


def dense_block(layers, first=256, growth=64, side=8):
    """Each layer scales all that came before it, and adds some channels."""
    lines, weights = ["x0 = Conv(x, stem)"], {"stem": random_array(first, 16, 1, 1) / 4}
    for n in range(layers):
        depth = first + n * growth
        weights[f"g{n}"] = random_array(depth, 1, 1)
        weights[f"w{n}"] = random_array(growth, depth, 1, 1) / np.float32(np.sqrt(depth))
        parts = ", ".join(["x0", *(f"c{earlier}" for earlier in range(n))])
        lines.append(f"j{n} = Concat<axis=1>({parts}) s{n} = Mul(j{n}, g{n}) r{n} = Relu(s{n}) c{n} = Conv(r{n}, w{n})")
    return make_model(f"g (float[1,16,{side},{side}] x) => (c{layers - 1}) {{ {' '.join(lines)} }}", **weights)


def build_without_families(gpu, monkeypatch, model):
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "find_leaders", lambda templates: {})
        return gpu.build(model), len(gpu.compiled)


def assert_all_checked(gpu):
    for template, choice in gpu.choices.items():
        if races := gpu.races.get(template):  # or else an equal kernel ran for it
            assert choice.tactic in races[-1] and len(races[-1]) > 1


def merged_follower(gpu):
    return next((x, choice) for x, choice in gpu.choices.items() if len(gpu.races[x]) == 2 and x.parts[1:])


def is_like(template, other):
    return type(template) is type(other) and template.problem() == other.problem()


@pytest.mark.parametrize("merged_us", [1, 100])
def test_half_the_tactics_are_compiled_and_every_kernel_is_checked(gpu, merged_us, monkeypatch):
    gpu.merged_us, model = merged_us, dense_block(16, first=512, growth=32, side=28)
    whole, count = build_without_families(gpu, monkeypatch, model)
    tactics = gpu.build(model)
    assert len(gpu.compiled) <= count / 2
    assert len(tactics) == len(whole)
    assert sum(a.split()[0] == b.split()[0] for a, b in zip(tactics, whole, strict=True)) >= 0.8 * len(whole)
    assert_all_checked(gpu)


@pytest.mark.parametrize("model", [dense_block(3), dense_block(4, first=64, growth=192)], ids=["few", "far apart"])
def test_other_kernels_keep_all_their_tactics(gpu, model, monkeypatch):
    assert build_without_families(gpu, monkeypatch, model) == (gpu.build(model), len(gpu.compiled))


def test_a_tactic_that_is_wrong_only_for_a_follower_is_not_used(gpu, caplog):
    model = dense_block(6)
    gpu.build(model)
    template, choice = merged_follower(gpu)
    place = list(gpu.choices).index(template)
    gpu.wrong = lambda contest, name: name == choice.tactic and is_like(contest.template, template)
    assert gpu.build(model)[place] != choice.tactic
    assert_all_checked(gpu)
    assert [choice.tactic in record.message for record in caplog.records if "disagrees" in record.message] == [True]


def test_a_follower_whose_check_does_not_compile_times_the_rest(gpu):
    model = dense_block(6)
    gpu.build(model)
    template, choice = merged_follower(gpu)
    others = set(gpu.races[template][-1]) - {choice.tactic}
    gpu.fails = lambda contest, name: name in others and is_like(contest.template, template)
    gpu.build(model)
    assert any(contest.failures for contest, _ in gpu.compiled)
    assert_all_checked(gpu)


def test_other_device_helpers_are_timed_again(gpu, tmp_path, monkeypatch):
    assert "teams.py" in [path.name for path in contest._HELPER_FILES]
    model, cache = dense_block(2), tmp_path / "timings.json"
    gpu.build(model, cache=cache)
    gpu.races.clear()
    gpu.build(model, cache=cache)
    assert not gpu.races
    monkeypatch.setattr(contest, "_HELPERS", "of another release")
    gpu.build(model, cache=cache)
    assert gpu.races


def test_a_timing_cache_repeats_the_choices_without_timing(gpu, tmp_path):
    model, cache = dense_block(6), tmp_path / "timings.json"
    first = gpu.build(model, cache=cache)
    gpu.races.clear()
    assert gpu.build(model, cache=cache) == first
    assert not gpu.races and len(gpu.compiled) <= len(first)


@pytest.mark.gpu
def test_a_dense_block_on_the_gpu(caplog):
    check(dense_block(7, growth=32), {"x": random_array(1, 16, 8, 8)}, "cuda", "fp16", effort=1)
    assert "disagrees" not in caplog.text and "can't be timed" not in caplog.text
