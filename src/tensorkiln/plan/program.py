"""A plan: everything that the runtime needs to run a compiled network."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tensorkiln.plan.images import TABLE_FIELDS, ImagePort
from tensorkiln.plan.sizes import Shape, Size


@dataclass(frozen=True)
class Target:
    """A kind of GPU, or the emulator."""

    arch: int  # 90 for sm_90; 0 for the emulator
    multiprocessors: int
    shared_bytes: int  # the most that one block may use
    l2_bytes: int
    name: str = ""  # the card, where the plan was tuned on one
    driver_version: int = 0  # as cuDriverGetVersion gives it: the driver at hand, or the oldest to serve

    @property
    def emulated(self) -> bool:
        return self.arch == 0


@dataclass(frozen=True)
class TensorSpec:
    """An input or output: dense and row-major. An input's open sizes are bare symbols."""

    name: str
    dtype: str  # NumPy's or ml_dtypes' name
    shape: Shape


@dataclass(frozen=True)
class MapFormat:
    """How a compiled kernel wants one of its tensor maps."""

    element: int  # a CUtensorMapDataType
    itemsize: int
    box: tuple[int, int]  # the rows and columns that one copy moves
    swizzle: int  # a CUtensorMapSwizzle


@dataclass(frozen=True)
class Kernel:
    name: str  # of the entry function
    parameters: tuple[str, ...]  # Triton's type names: "*fp16", "i32", "i64". Pointers are 16-byte aligned.
    warps: int
    source: str = ""  # a Triton module. Only the emulator's plans keep it.
    cubin: bytes = b""
    shared_bytes: int = 0
    hidden_parameters: int = 0  # null pointers that the compiled kernel takes after its own
    overlaps: bool = False  # waits for its predecessors itself, so it may be launched programmatically
    maps: tuple[MapFormat, ...] = ()  # of its first parameters, whose type names are like "tensordesc<fp16[128,64]>"


@dataclass(frozen=True)
class Buffer:
    """A stretch of device memory.

    "input", "output" and "weight" buffers are whole allocations, and `number` is the place in the plan's list.
    In "arena" and "counters", `number` tells apart tensors that use the same bytes at different times. Counters are
    zeroed once, when a context is made, and kernels leave them zero. "status" is one int32 that a kernel sets to 1 plus
    an index into `Plan.faults`.
    """

    space: Literal["input", "output", "weight", "arena", "counters", "status"]
    number: int
    nbytes: Size
    offset: int = 0  # within the arena or the counters
    capacity: int = 0  # bytes reserved there: `nbytes` at its largest


@dataclass(frozen=True)
class Pointer:
    """A buffer as a kernel's argument. Launches that "fill" one buffer write disjoint parts, in any order."""

    buffer: Buffer
    access: Literal["read", "write", "fill", "update"]


@dataclass(frozen=True)
class TensorMap(Pointer):
    """A matrix in a buffer, which the kernel reaches through the GPU's copy engine (TMA)."""

    start: int  # bytes into the buffer
    rows: Size
    columns: int
    stride: int  # elements from one row to the next

    def matrix(self, address: int, rows: int) -> tuple[int, int, int, int]:
        """Its own address, rows, columns and stride, with its buffer at `address`."""
        return address + self.start, rows, self.columns, self.stride


@dataclass(frozen=True)
class Launch:
    """One kernel launch. It is skipped where the grid is empty.

    An elastic one can be recorded once for all shapes, with its largest grid and its tensor maps' most rows. For each
    argument that is a symbol it then gets minus the address of an int32. Other open arguments only steer prefetching.
    """

    kernel: int  # in `Plan.kernels`
    grid: tuple[Size, Size, Size]
    arguments: tuple[Pointer | Size, ...]
    nodes: tuple[str, ...] = ()  # the model's nodes that it computes
    precision: str = ""
    tactic: str = ""
    is_elastic: bool = False


@dataclass(frozen=True)
class ReadSize:
    """Wait for the device, and bind a symbol to the int64 in `buffer`. A value out of range is the user's error."""

    symbol: str
    buffer: Buffer
    low: int
    high: int
    what: str  # for that error: "the number of boxes that 'nms' keeps"


@dataclass(frozen=True)
class SetSize:
    symbol: str
    value: Size


@dataclass(frozen=True)
class Require:
    """Refuse the inputs unless left == right. `message` has {left} and {right} in it, and is otherwise plain text."""

    left: Size
    right: Size
    message: str


@dataclass(frozen=True)
class If:
    condition: Size  # true unless 0
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


@dataclass(frozen=True)
class Loop:
    """Run `body` while `condition` is not 0. The body's own steps set the symbols that end it."""

    condition: Size
    body: tuple[Step, ...]


Step = Launch | ReadSize | SetSize | Require | If | Loop


@dataclass(frozen=True)
class Program:
    """The steps for one range of input shapes. Their symbols carry the ranges."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]  # may use symbols that the steps bind; allocate those at their bounds
    steps: tuple[Step, ...]
    arena_bytes: int
    counter_bytes: int


@dataclass(frozen=True)
class Plan:
    target: Target
    precision: str
    programs: tuple[Program, ...]  # the first whose ranges hold the inputs' shapes runs
    kernels: tuple[Kernel, ...]
    weights: tuple[np.ndarray, ...]  # flat uint8, packed as the kernels read them
    faults: tuple[str, ...] = ()  # what each value of the status word means
    images: tuple[ImagePort, ...] = ()  # in place of these inputs, kernels read a table of images


def with_tables(program: Program, images: tuple[ImagePort, ...]) -> Program:
    """The program with the inputs that its kernels see."""
    return replace(program, inputs=table_specs(program.inputs, images))


def table_specs(inputs: tuple[TensorSpec, ...], images: tuple[ImagePort, ...]) -> tuple[TensorSpec, ...]:
    names = {port.name for port in images}
    return tuple(TensorSpec(x.name, "int64", (x.shape[0], len(TABLE_FIELDS))) if x.name in names else x for x in inputs)


def walk(steps: tuple[Step, ...]) -> Iterator[Step]:
    """Every step, nested ones too, in the order written."""
    for step in steps:
        yield step
        if isinstance(step, If):
            yield from walk(step.then + step.otherwise)
        elif isinstance(step, Loop):
            yield from walk(step.body)


def map_steps(steps: tuple[Step, ...], convert: Callable[[Any], Step]) -> tuple[Step, ...]:
    """The same control flow, with every other step converted."""

    def visit(step: Step) -> Step:
        if isinstance(step, If):
            return If(step.condition, map_steps(step.then, convert), map_steps(step.otherwise, convert))
        return Loop(step.condition, map_steps(step.body, convert)) if isinstance(step, Loop) else convert(step)

    return tuple(map(visit, steps))
