import dataclasses
import math

import numpy as np
import pytest

from tensorkiln.errors import EngineFileError
from tensorkiln.plan.program import Buffer, Kernel, Launch, Pointer
from tensorkiln.runtime.emulator.memory import EmulationError
from tensorkiln.runtime.engine import Engine
from tests.runtime import plans
from tests.runtime.plans import N, X, Y, add, arena, launch, plan_of, read, vector, write

VALUES = np.random.default_rng(0).standard_normal(16).astype(np.float32)
A, B, OVER_A = arena(0, N, 0), arena(1, N, 4096), arena(2, N, 0)
HEADER = """
import triton
import triton.language as tl

@triton.jit
def larger(a, i, b, j):
    return tl.maximum(a, b), tl.where(a >= b, i, j)

@triton.jit
def kernel(x, y, counters):
    i = tl.arange(0, 16)
"""


def run_steps(*steps):
    return Engine.from_plan(plan_of([vector("x", N)], [vector("y", N)], steps, 8192), "emulator").run(VALUES)["y"]


def run_body(*lines, grid=(1, 1, 1)):
    kernel = Kernel("kernel", ("*fp32", "*fp32", "*i32"), 4, HEADER + "".join(f"    {line}\n" for line in lines))
    counters = Pointer(Buffer("counters", 0, 16, 0, 16), "update")
    step = Launch(0, grid, (read(X), write(Y), counters))
    plan = plan_of([vector("x", N)], [vector("y", N)], [step], kernels=(kernel,), counter_bytes=16)
    return Engine.from_plan(plan, "emulator").run(VALUES)["y"]


def test_every_legal_order_gives_the_same():
    engine = Engine.from_plan(plans.diamond(), "emulator")
    for _ in range(8):
        np.testing.assert_allclose(engine.run(VALUES)["y"], VALUES * 6, rtol=1e-6)
    with pytest.raises(EngineFileError, match="emulator"):
        engine.to_bytes()


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([add(X, X, Y, N + 1)], "reads byte 64 of input buffer 0, outside its 64 bytes"),
        ([add(X, X, arena(0, N - 1, 0), N)], "writes byte 60 of arena buffer 0, outside its 60 bytes"),
        ([launch("add", N, read(X), read(X), read(Y), N)], "may only read"),
        ([add(X, X, X, N)], "may only read"),
        ([add(A, X, Y, N)], "reads byte 0 of arena buffer 0, which was never written"),
        ([add(X, X, A, N - 1), add(A, X, Y, N)], "reads byte 60 of arena buffer 0, which was never written"),
        ([add(X, X, A, N), add(OVER_A, X, Y, N)], "arena buffer 2, which was never written"),
        ([add(X, X, A, N), add(X, X, OVER_A, N), add(A, X, Y, N)], "arena buffer 0, .* overwritten"),
        ([add(X, X, Y, N - 2)], "No kernel wrote byte 56 of the 64 bytes of output 'y'"),
        ([add(X, X, dataclasses.replace(A, offset=8), N)], "no multiple of 16"),
        ([add(X, X, dataclasses.replace(B, offset=8000), N)], "more than the plan has reserved"),
        ([launch("add", N, read(X), read(X), write(Y), 2**31)], "2147483648 for a parameter of type i32"),
    ],
)
def test_bad_plans_fail(steps, message):
    with pytest.raises(EmulationError, match=message):
        run_steps(*steps)


@pytest.mark.parametrize(
    ("line", "grid", "message"),
    [
        ("tl.load(x + i - 1)", (1, 1, 1), "reads byte -4 of input"),
        ("tl.atomic_add(counters + 4, 1)", (1, 1, 1), "byte 16 of counters"),
        ("tl.atomic_add(counters, 1)", (1, 1, 1), "leaves its counters"),
        ("tl.load((i * 0).to(tl.int64).to(tl.pointer_type(tl.float32)))", (1, 1, 1), "none of its buffers"),
        ("pass", (1, 65536, 1), "past CUDA's limit"),
    ],
)
def test_bad_kernels_fail(line, grid, message):
    with pytest.raises(EmulationError, match=message):
        run_body(line, grid=grid)


def test_atomics_count_every_lane_and_program():
    got = run_body(
        "tl.atomic_add(counters + i % 2, 1, i < 6)",
        "if tl.atomic_add(counters + 2, 1) == 3:",
        "    tl.atomic_max(counters + 1, 20)",
        "    tl.atomic_cas(counters + 2, 4, 7)",
        "    tl.store(y + i, tl.load(counters + i % 4))",
        "    tl.atomic_xchg(counters + i % 4, 0)",
        grid=(2, 2, 1),
    )
    assert got.tolist() == [12, 20, 7, 0] * 4


def test_one_load_may_span_buffers():
    got = run_body("tl.store(y + i, 5.0)", "tl.store(y + i, tl.load(tl.where(i < 8, x + i, y + i)))")
    np.testing.assert_array_equal(got, np.r_[VALUES[:8], [5] * 8])


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("tl.associative_scan((v, i), 0, larger)[0]", np.maximum.accumulate(VALUES)),
        ("tl.associative_scan((v, i), 0, larger, reverse=True)[0]", np.maximum.accumulate(VALUES[::-1])[::-1]),
        ("tl.reduce((v, i), 0, larger)[1]", VALUES.argmax()),
        (
            "(tl.reduce((square, i.reshape(4, 4)), 1, larger, keep_dims=True)[0] + square * 0).reshape(16)",
            VALUES.reshape(4, 4).max(1).repeat(4),
        ),
        ("tl.erf(v)", [math.erf(value) for value in VALUES]),
        ("tl.sum(tl.dot(bytes8, bytes8), 0)", 16 * 16 * 127 * 127),
    ],
)
def test_replaced_operations(expression, expected):
    got = run_body(
        "v = tl.load(x + i)",
        "square = v.reshape(4, 4)",
        "bytes8 = tl.full((16, 16), 127, tl.int8)",
        f"tl.store(y + i, {expression})",
    )
    np.testing.assert_allclose(got, np.broadcast_to(expected, 16), rtol=1e-6)
