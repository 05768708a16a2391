"""What the driver is given for a compiled kernel's tensor maps, as the double sees it."""

import ctypes
import dataclasses
import types
from ctypes import POINTER, c_int, c_uint32, c_uint64

import pytest

import tensorkiln as tk

pytest.importorskip("cuda.bindings")
from tensorkiln.plan.engine_file import read_engine
from tensorkiln.runtime.cuda import executor, tensor_maps
from tensorkiln.runtime.devices import gpu_target
from tensorkiln.runtime.engine import Engine
from tests.compiler.test_tensor_maps import block
from tests.compiler.tools import use_mapped_tactic
from tests.support import random_array

FLOAT16, SWIZZLE_128_BYTES = 6, 3
# As cuda.h declares cuTensorMapEncodeTiled.
ENCODER = ctypes.CFUNCTYPE(
    c_int, c_uint64, c_int, c_uint32, c_uint64, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int] * 4
)


@pytest.mark.parametrize("runs_before_graphs", [0, 8])
def test_maps_follow_the_sizes(double, monkeypatch, tmp_path, runs_before_graphs):
    monkeypatch.setattr(executor, "RUNS_BEFORE_GRAPHS", runs_before_graphs)
    encoded, launched = [], []

    def encode(target, element, rank, address, extents, strides, box, steps, *options):
        fields = (element, rank, extents[:2], strides[0], box[:2], steps[:2], *options)
        encoded.append((target % 64 == 0 and bool(double.contexts), address, fields))
        (c_uint64 * 2).from_address(target)[:] = len(encoded) - 1, 2**64 - 1
        return 0

    def bound_kernel(function, shape, slots):
        if double.objects[function]["name"] == "matmul":
            places = (c_uint64 * 20).from_address(slots)
            kinds = (c_uint64 * 2, c_int, c_int, c_uint64, c_uint64) * 4
            values = [kind.from_address(place) for kind, place in zip(kinds, places, strict=True)]
            launched[:] = [(*values[n], [x.value for x in values[n + 1 : n + 5]]) for n in range(0, 20, 5)]
        return lambda: None

    use_mapped_tactic(monkeypatch, 0)
    tk.build(block("n"), arch="sm_90", precision="fp16", shapes={"n": tk.Range(1, 256, 700)}).save(tmp_path / "e")
    plan, _ = read_engine(tmp_path / "e")
    assert [kernel.hidden_parameters for kernel in plan.kernels] == [2] * len(plan.kernels)
    kernels = tuple(dataclasses.replace(kernel, cubin=kernel.name.encode() + b"\0") for kernel in plan.kernels)
    target = gpu_target(0)
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda _: types.SimpleNamespace(cuTensorMapEncodeTiled=ENCODER(encode)))
        driver = tensor_maps._driver.__wrapped__()
    monkeypatch.setattr(tensor_maps, "_driver", lambda: driver)
    double.bound_kernel = bound_kernel
    engine = Engine.from_plan(dataclasses.replace(plan, target=target, kernels=kernels), "cuda")
    for rows in (700, 3):
        engine.run(random_array(rows, 264))
        for (number, flags, numbers), height in zip(launched, (rows, 264, rows, rows), strict=True):
            is_allowed, address, fields = encoded[number]
            assert is_allowed and address % 16 == 0 and double.find(address, height * 528)
            assert fields == (FLOAT16, 2, [264, height], 528, [64, 128], [1, 1], 0, SWIZZLE_128_BYTES, 2, 0)
            assert numbers == [height, 264, 264, 1]
            assert flags >> 21 & 1 == (height > 3)
    before = len(encoded)
    engine.run(random_array(700, 264))
    assert len(encoded) - before == (2 if runs_before_graphs else 0)  # two reads share one, and a weight has its own
