"""Small hand-written plans. Each kernel has a NumPy twin for the driver's double."""

import dataclasses
import itertools
from functools import cache

import numpy as np

from tensorkiln.plan.program import (
    Buffer,
    If,
    Kernel,
    Launch,
    Loop,
    Plan,
    Pointer,
    Program,
    ReadSize,
    Require,
    SetSize,
    TensorSpec,
)
from tensorkiln.plan.sizes import ceil_div, highest, symbol
from tensorkiln.plan.targets import EMULATOR
from tensorkiln.runtime.sources import load_module
from tensorkiln.runtime.workers import shared_pool

BLOCK = 128
SOURCE = """
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

OVERLAPS = tl.constexpr(False)

@triton.jit
def lanes(n):
    if OVERLAPS:
        gdc_wait()
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    return i, i < n

@triton.jit
def add(a, b, y, n):
    i, inside = lanes(n)
    tl.store(y + i, tl.load(a + i, inside) + tl.load(b + i, inside), inside)

@triton.jit
def slow_copy(x, y, n, turns):
    i, inside = lanes(n)
    spin = tl.load(x + i, inside)
    for _ in range(turns):
        spin = tl.sin(spin)
    tl.store(y + i, tl.where(spin > 1e30, spin, tl.load(x + i, inside)), inside)

@triton.jit
def copy16(x, y, n):
    i, inside = lanes(n)
    tl.store(y + i, tl.load(x + i, inside), inside)

@triton.jit
def gather(table, index, y, status, n, rows):
    i, inside = lanes(n)
    row = tl.load(index + i, inside, other=0)
    valid = (row >= 0) & (row < rows)
    tl.store(y + i, tl.load(table + row, inside & valid, other=0.0), inside)
    tl.store(status + i * 0, 1, inside & ~valid)

@triton.jit
def positives(x, y, count, n):
    i, inside = lanes(n)
    values = tl.load(x + i, inside, other=0.0)
    kept = (values > 0).to(tl.int32)
    tl.store(y + tl.cumsum(kept, 0) - 1, values, kept != 0)
    tl.store(count, tl.sum(kept, 0).to(tl.int64))

@triton.jit
def elastic_add(a, b, y, n):
    held = tl.load((-n).to(tl.pointer_type(tl.int32)), n < 0, 0)
    add(a, b, y, tl.where(n < 0, held, n.to(tl.int32)))
"""
PARAMETERS = {
    "add": ("*fp32", "*fp32", "*fp32", "i32"),
    "slow_copy": ("*fp32", "*fp32", "i32", "i64"),
    "copy16": ("*i16", "*i16", "i32"),
    "gather": ("*fp32", "*i64", "*fp32", "*i32", "i32", "i32"),
    "positives": ("*fp32", "*fp32", "*i64", "i32"),
    "elastic_add": ("*fp32", "*fp32", "*fp32", "i64"),
}
KERNELS = tuple(Kernel(name, parameters, 4, SOURCE) for name, parameters in PARAMETERS.items())
TABLE = np.arange(10, dtype=np.float32) * 10


class Twins:
    """`view(address, dtype, count)` gives device memory."""

    @staticmethod
    def add(view, a, b, y, n):
        view(y, "f4", n)[:] = view(a, "f4", n) + view(b, "f4", n)

    @staticmethod
    def elastic_add(view, a, b, y, n):
        Twins.add(view, a, b, y, int(view(-n, "i4", 1)[0]) if n < 0 else n)

    @staticmethod
    def slow_copy(view, x, y, n, turns):
        view(y, "f4", n)[:] = view(x, "f4", n)

    @staticmethod
    def copy16(view, x, y, n):
        view(y, "i2", n)[:] = view(x, "i2", n)

    @staticmethod
    def gather(view, table, index, y, status, n, rows):
        row = view(index, "i8", n)
        valid = (row >= 0) & (row < rows)
        view(y, "f4", n)[:] = np.where(valid, view(table, "f4", rows)[row * valid], 0)
        view(status, "i4", 1)[:] |= not valid.all()

    @staticmethod
    def positives(view, x, y, count, n):
        kept = view(x, "f4", n)[view(x, "f4", n) > 0]
        view(y, "f4", kept.size)[:] = kept
        view(count, "i8", 1)[:] = kept.size


def compile_kernel(kernel, arch):
    import triton
    from triton.backends.compiler import GPUTarget

    overlaps = arch >= 90
    function = getattr(load_module(SOURCE.replace("constexpr(False)", f"constexpr({overlaps})")), kernel.name)
    source = triton.compiler.ASTSource(function, dict(zip(function.arg_names, kernel.parameters, strict=True)))
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options={"num_warps": kernel.warps})
    declared = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0].count(".param ")
    return dataclasses.replace(
        kernel,
        cubin=compiled.asm["cubin"],
        shared_bytes=compiled.metadata.shared,
        hidden_parameters=declared - len(kernel.parameters),
        overlaps=overlaps,
    )


@cache
def compiled_kernels(arch):
    done = dict(shared_pool().map_unordered("tests.runtime.plans:compile_kernel", [(k, arch) for k in KERNELS]))
    return tuple(done[place] for place in range(len(KERNELS)))


def numbers(n, generator=np.random.default_rng(0)):  # noqa: B008
    """Fresh whole numbers, whose sums are exact."""
    return generator.integers(-1000, 1000, n).astype(np.float32)


def launch(name, n, *arguments):
    return Launch(list(PARAMETERS).index(name), (ceil_div(n, BLOCK), 1, 1), arguments, (name,), "fp32")


def read(buffer):
    return Pointer(buffer, "read")


def write(buffer):
    return Pointer(buffer, "write")


def add(a, b, y, n):
    return launch("add", n, read(a), read(b), write(y), n)


def arena(number, n, offset):
    return Buffer("arena", number, n * 4, offset, highest(n) * 4)


def vector(name, n, dtype="float32"):
    return TensorSpec(name, dtype, (n,))


def plan_of(inputs, outputs, steps, arena_bytes=0, weights=(), faults=(), kernels=KERNELS, counter_bytes=0):
    program = Program(tuple(inputs), tuple(outputs), tuple(steps), arena_bytes, counter_bytes)
    return Plan(EMULATOR, "fp32", (program,), kernels, tuple(w.view(np.uint8) for w in weights), faults)


N = symbol("n", 0, 300, 1024)
X, Y = Buffer("input", 0, N * 4), Buffer("output", 0, N * 4)


def diamond(turns=1):
    """y = 6x, through a slow and a quick branch, and an arena whose bytes are reused."""
    double, slow, quadruple, total = (arena(number, N, slot * 4096) for number, slot in enumerate([0, 1, 2, 0]))
    steps = [
        add(X, X, double, N),
        launch("slow_copy", N, read(double), write(slow), N, turns),
        add(double, double, quadruple, N),
        add(slow, quadruple, total, N),
        launch("slow_copy", N, read(total), write(Y), N, 0),
    ]
    return plan_of([vector("x", N)], [vector("y", N)], steps, 3 * 4096)


def elastic_sums(count=9):
    """y = (count + 1) x, by launches that one graph can hold for all lengths."""
    buffers = [X, *(arena(number, N, number % 2 * 4096) for number in range(count - 1)), Y]
    steps = (launch("elastic_add", N, read(a), read(X), write(y), N) for a, y in itertools.pairwise(buffers))
    steps = [dataclasses.replace(step, is_elastic=True) for step in steps]
    return plan_of([vector("x", N)], [vector("y", N)], steps, 2 * 4096)


def two_by_two():
    """sum = a + b and twice = 2a, for an even length."""
    b, twice = Buffer("input", 1, N * 4), Buffer("output", 1, N * 4)
    steps = [add(X, b, Y, N), Require(N % 2, 0, "{n} is off by {left}, not {right}"), add(X, X, twice, N)]
    return plan_of([vector("a", N), vector("b", N)], [vector("sum", N), vector("twice", N)], steps)


def lookup():
    table, status = Buffer("weight", 1, TABLE.nbytes), Pointer(Buffer("status", 0, 4), "write")
    step = launch("gather", N, read(table), read(Buffer("input", 0, N * 8)), write(Y), status, N, len(TABLE))
    weights = [np.ones(3, np.float32), TABLE]
    return plan_of([vector("ids", N, "int64")], [vector("y", N)], [step], 0, weights, ("An id is out of range.",))


def scalar_bfloat16():
    step = launch("copy16", 1, read(Buffer("input", 0, 2)), write(Buffer("output", 0, 2)), 1)
    return plan_of([TensorSpec("x", "bfloat16", ())], [TensorSpec("y", "bfloat16", ())], [step])


def control_flow():
    """The k positive elements of 16, of which there may be 8, times 2**(k + 1)."""
    k, turn = symbol("k", 0, 4, 8), symbol("turn", 0, 0, 8)
    found, count = arena(0, 16, 0), Buffer("arena", 1, 8, 64, 8)
    doubling = launch("add", k, read(found), read(found), Pointer(found, "update"), k)
    steps = [
        launch("positives", 16, read(Buffer("input", 0, 64)), write(found), write(count), 16),
        ReadSize("k", count, 0, 8, "the number of positives"),
        SetSize("turn", 0),
        Loop(k - turn, (doubling, SetSize("turn", turn + 1))),
        If(k, (add(found, found, Buffer("output", 0, k * 4), k),), ()),
    ]
    return plan_of([vector("x", 16)], [vector("y", k)], steps, 80)
