"""Engine files of earlier releases open whole."""

import json
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.plan import container
from tensorkiln.runtime.devices import gpu_target
from tests.plan.stored_engines import model
from tests.support import reference

FILES = sorted(Path(__file__).parent.glob("stored/*/*.safetensors"))
CPU_FILES, GPU_FILES = ([file for file in FILES if file.stem == stem] for stem in ("cpu", "sm_90"))


def sections(data):
    return container.unpack(memoryview(data), "")


def holds(found, stored):
    """Whether all that was stored is there. Later releases may add keys."""
    if isinstance(stored, dict):
        return all(key in found and holds(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


def check_runs(engine):
    generator = np.random.default_rng(0)
    for count, length, flag, trips in ((1, 1, True, 0), (4, 7, False, 3), (2, 4, True, 2)):
        images = generator.integers(0, 256, (count, 2, 6, 3), np.uint8)
        others = {"picks": generator.integers(-5, 5, length), "flag": np.array(flag), "trips": np.array(trips)}
        padded = np.pad(images[..., ::-1], ((0, 0), (1, 1), (0, 0), (0, 0)), constant_values=9)
        tensor = ((padded / 255 - (0.1, 0.2, 0.3)) / 0.5).transpose(0, 3, 1, 2).astype(np.float32)
        expected = reference(model(), {"image": tensor, **others})["y"]
        np.testing.assert_allclose(engine.run({"image": images, **others})["y"], expected, rtol=1e-5)
    with pytest.raises(tk.InputError):
        engine.run({"image": images, **others, "picks": np.array([5])})


def test_there_are_samples():
    assert CPU_FILES and GPU_FILES


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_nothing_is_lost(file):
    assert holds(json.loads(json.dumps(tk.inspect(file))), json.loads(file.with_suffix(".json").read_text()))
    stored, saved = sections(file.read_bytes()), sections(tk.load(file, lazy=True).to_bytes())
    assert all(saved[name] == stored[name] for name in ("code", "weights", "metadata"))
    assert holds(*(json.loads(bytes(each["manifest"])) for each in (saved, stored)))


@pytest.mark.parametrize("file", CPU_FILES, ids=lambda file: file.parent.name)
def test_a_cpu_engine_runs(file):
    with tk.load(file) as engine:
        check_runs(engine)


@pytest.mark.gpu
@pytest.mark.parametrize("file", GPU_FILES, ids=lambda file: file.parent.name)
def test_a_gpu_engine_runs(file):
    if gpu_target(0).arch != 90:
        pytest.skip("needs an sm_90 GPU")
    with tk.load(file) as engine:
        check_runs(engine)
