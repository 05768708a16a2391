"""The text of one kernel, built a statement at a time. Each is written once, as far out as its operands allow."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorkiln.compiler.graph import dtypes
from tensorkiln.compiler.storage import Region
from tensorkiln.plan import sizes
from tensorkiln.plan.program import Buffer, Kernel, Pointer, Target, TensorMap
from tensorkiln.plan.sizes import Size
from tensorkiln.plan.targets import FIRST_OVERLAPPING_ARCH

_IMPORTS = "import triton\nimport triton.language as tl\n\nfrom tensorkiln.compiler.kernels.device import maths\n"
# Room below 2**31 for the masked lanes of a last tile.
INT32_REACH = 2**31 - 2**21
_AFTER_WAIT = 1
# An argument, so that both directions are one kernel to compile and time. `directions` sets it.
BACKWARDS = sizes.symbol("goes backwards", 0, 0, 1)


@dataclass(frozen=True)
class Value:
    text: str
    level: int = 0  # of the block that defines it
    tiles: frozenset[str] = frozenset()  # the tile axes along which it varies
    zero_outside: bool = False  # whether it is 0 where its mask fails

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Draft:
    """A kernel before it is compiled, with what to launch it with."""

    name: str
    source: str
    parameters: tuple[str, ...]
    arguments: tuple[Pointer | Size, ...]
    grid: tuple[Size, Size, Size]
    warps: int
    stages: int
    prefetches: bool = False  # its last arguments name weights to fetch into L2, their bytes, and each program's share
    most_registers: int | None = None  # for a thread, so that more programs fit on a multiprocessor
    compiled: Kernel | None = None  # if `source` is not Triton's to compile
    is_elastic: bool = False  # see `Launch`


@dataclass
class _Block:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Value] = field(default_factory=dict)


class Code:
    def __init__(self, target: Target) -> None:
        self._blocks = [_Block(), _Block()]  # before and after the wait for earlier kernels
        self._numbers = itertools.count()
        self._pointers: dict[tuple[Buffer, np.dtype], tuple[str, set[str]]] = {}
        self._maps: dict[tuple[TensorMap, str], str] = {}
        self._symbols: dict[Size, str] = {}
        self._floor = 0
        self._has_elastic_maps = True
        self.is_hopper_or_later = target.arch >= FIRST_OVERLAPPING_ARCH
        self._prefetched: Buffer | None = None
        if self.is_hopper_or_later:
            self.line("maths.wait_for_producers()")

    def let(self, template: str, *operands: Value, stem: str = "v") -> Value:
        """Name the result of a pure expression."""
        text = template.format(*operands)
        if found := self.recall(text):
            return found
        level = max([self._floor, *(operand.level for operand in operands)])
        tiles = frozenset().union(*(operand.tiles for operand in operands))
        return self.remember(text, self.define(self.fresh(stem), text, level, tiles))

    def define(self, name: str, text: str, level: int, tiles: frozenset[str]) -> Value:
        self._blocks[level].lines.append(f"{name} = {text}")
        return Value(name, level, tiles)

    def line(self, text: str) -> None:
        """A statement that stays where it is written."""
        self._blocks[-1].lines.extend(textwrap.dedent(text).strip("\n").splitlines())

    def line_before_wait(self, text: str) -> None:
        """A statement that touches no memory but weights."""
        self._blocks[0].lines.append(text)

    def here(self, name: str, tiles: frozenset[str] = frozenset()) -> Value:
        """A variable that a `line` or a block's header has just set."""
        return Value(name, len(self._blocks) - 1, tiles)

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def recall(self, key: Hashable) -> Value | None:
        return next((block.known[key] for block in reversed(self._blocks) if key in block.known), None)

    def remember(self, key: Hashable, value: Value) -> Value:
        self._blocks[value.level].known[key] = value
        return value

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        depth, floor = len(self._blocks), self._floor
        self._blocks.append(_Block())
        yield
        body = [line for inner in self._blocks[depth:] for line in inner.lines]
        del self._blocks[depth:]
        self._floor = floor
        self._blocks[-1].lines += [header, *(f"    {line}" for line in body or ["pass"])]

    def next_stage(self) -> None:
        """From now on, statements go before this point unless they need something made after it."""
        self._blocks.append(_Block())

    def stop_hoisting(self) -> None:
        """Until the end of this block. What is hoisted over a loop holds registers all through it."""
        self._floor = len(self._blocks) - 1

    def pointer(self, buffer: Buffer, dtype: np.dtype, access: str) -> Value:
        name, accesses = self._pointers.setdefault((buffer, dtype), (f"p{len(self._pointers)}", set()))
        accesses.add(access)
        return Value(name, 0 if buffer.space == "weight" else _AFTER_WAIT)

    def tensor_map(self, matrix: TensorMap, dtype: np.dtype, tile: tuple[int, int], access: Any) -> Value:
        parameter = f"tensordesc<{dtypes.TRITON_NAMES[dtype][1]}[{tile[0]},{tile[1]}]>"
        name = self._maps.setdefault((replace(matrix, access=access), parameter), f"map{len(self._maps)}")
        # More rows than there are would then only reach into the buffer's spare capacity.
        row_bytes = matrix.stride * dtype.itemsize
        has_all_rows = matrix.start < row_bytes and matrix.buffer.nbytes == matrix.rows * row_bytes
        self._has_elastic_maps &= isinstance(matrix.rows, int) or has_all_rows
        return Value(name, _AFTER_WAIT)

    def end_programs_from(self, count: Value) -> None:
        """The grid may be larger than `count`. One program still waits, so that this kernel ends after earlier ones."""
        self.line_before_wait(f"if tl.program_id(0) >= {count}:")
        if self.is_hopper_or_later:
            self.line_before_wait("    if tl.program_id(0) == 0: maths.wait_for_producers()")
        self.line_before_wait("    return")

    def start_next(self) -> None:
        """Let the next kernel start while this one finishes. It still waits before it touches an activation."""
        if self.is_hopper_or_later:
            self.line("maths.start_dependents()")

    def prefetch_for_next(self, weights: Region, at_start: bool = True) -> None:
        """Take more arguments, to start fetching a later kernel's weights. Until those are known, it gets none."""
        if self.is_hopper_or_later and weights.buffer.space == "weight":
            self._prefetched = weights.buffer
            self._blocks[0 if at_start else -1].lines.append("maths.prefetch(ahead, ahead_bytes, share)")

    def symbol(self, size: Size) -> Value:
        return Value(self._symbols.setdefault(size, f"size{len(self._symbols)}"))

    def parameter_names(self) -> list[str]:
        names = [*self._maps.values(), *(pointer for pointer, _ in self._pointers.values()), *self._symbols.values()]
        return [*names, "ahead", "ahead_bytes", "share"] if self._prefetched else names

    def finish(
        self, name: str, grid: Sequence[Size], warps: int, stages: int = 1, preamble: str = "", header: str = ""
    ) -> Draft:
        """A `header` of the caller's own has a place for the parameters."""
        header = (header or f"@triton.jit\ndef {name}({{}}):").format(", ".join(self.parameter_names()))
        open_sizes = [size for size in self._symbols if isinstance(size, sizes.Expr) and size != BACKWARDS]
        referable = [size for size in open_sizes if sizes.lowest(size) >= 0 and not is_wide(size)]
        lines = [f"{self._symbols[size]} = maths.size_from({self._symbols[size]})" for size in referable]
        lines += [line for block in self._blocks for line in block.lines]
        body = "".join(f"    {line}\n" for line in lines)
        source = f"{_IMPORTS}{preamble}\n\n{header}\n{body or '    pass'}"
        pointers = [
            Pointer(buffer, next(iter(accesses)) if len(accesses) == 1 else "update")  # type: ignore[arg-type]
            for (buffer, _), (_, accesses) in self._pointers.items()
        ]
        parameters = [parameter for _, parameter in self._maps]
        parameters += [f"*{dtypes.TRITON_NAMES[dtype][1]}" for _, dtype in self._pointers]
        parameters += ["i64" if is_wide(size) or size in referable else "i32" for size in self._symbols]
        x, y, z = (*grid, 1, 1)[:3]
        arguments: list[Pointer | Size] = [*(matrix for matrix, _ in self._maps), *pointers, *self._symbols]
        if self._prefetched:
            parameters += ["*u8", "i32", "i32"]
            arguments += [Pointer(self._prefetched, "read"), 0, 0]
        is_elastic = referable == open_sizes and self._has_elastic_maps and isinstance(y * z, int)
        draft = Draft(name, source, tuple(parameters), tuple(arguments), (x, y, z), warps, stages)
        return replace(draft, prefetches=bool(self._prefetched), is_elastic=is_elastic)


def is_wide(size: Size) -> bool:
    return max(-sizes.lowest(size), sizes.highest(size)) > INT32_REACH


def type_name(dtype: np.dtype) -> str:
    return f"tl.{dtypes.TRITON_NAMES[dtype][0]}"


def number_text(number: Any, dtype: np.dtype) -> str:
    if not dtypes.is_float(dtype):
        return str(int(number))
    return repr(float(number)) if math.isfinite(number) else f'float("{float(number)}")'


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
