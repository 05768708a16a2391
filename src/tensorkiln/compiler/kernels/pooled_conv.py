"""An image model's first convolution and the max-pool after it, in one kernel, for Hopper.

A program holds its weights, and goes down a strip of the images. Each line of input is fetched once, into a ring.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.kernels import pooling
from tensorkiln.compiler.kernels.code import Draft, type_name
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS
from tensorkiln.compiler.kernels.operands import load, locate
from tensorkiln.compiler.kernels.pieces import THREADS_ACROSS, Dealing
from tensorkiln.compiler.kernels.pointwise import Pointwise
from tensorkiln.compiler.kernels.ring_indices import CopyIndices
from tensorkiln.compiler.kernels.stacked_conv import StackedConv
from tensorkiln.compiler.kernels.team_product import has_teams, teams_preamble
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.compiler.layout import VECTOR_BYTES, loads_vectors
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

_COLUMNS = (128, 64)
_LEAST_CHANNELS = 16
_LEAST_STEP_BYTES, _MOST_STEP_BYTES = 32, 128
_MOST_STEPS = 32  # they are unrolled
_TOGETHER = 2  # programs on a multiprocessor: one multiplies while the other pools
_START_LINES = 3  # what a program's start costs


@dataclass(frozen=True)
class Strip:
    channels: int
    height: int  # of the pool's result

    def __str__(self) -> str:
        return f"strips channels={self.channels} height={self.height}"


@dataclass(eq=False)
class PooledConv(Template[Strip]):
    conv: StackedConv
    pool: Pointwise
    pooled: pooling.Pooled

    def __post_init__(self) -> None:
        self._dtype, self._taps = self.conv.right.dtype, self.conv.lines.taps
        line_depth = sizes.highest(self.group.root.inputs[-1].shape[1]) // self._taps
        self._depth = math.gcd(line_depth, _MOST_STEP_BYTES // self._dtype.itemsize)  # of a step
        self._steps = line_depth // self._depth  # for each line

    @property
    def parts(self) -> tuple[Template[Any], ...]:
        return self.conv, self.pool

    def tactics(self) -> list[Strip]:
        return self.strips() if has_teams(self.options) else []

    def strips(self) -> list[Strip]:
        """For each width of the tile, the two heights that share out the work best."""
        if not self._can_fetch() or self.conv.run > 1 or self.pool.group.run > 1:
            return []
        pooled, strips = self.pooled, []
        heights = [height for height in range(1, pooled.height // 2 + 1) if pooled.height // 2 % height == 0]
        for channels in (columns // pooled.pixels for columns in _COLUMNS if columns % pooled.pixels == 0):
            if channels >= _LEAST_CHANNELS and pooled.channels % channels == 0:
                strips += sorted((Strip(channels, height) for height in heights), key=self._cost)[:2]
        return strips

    def _can_fetch(self) -> bool:
        (left, *others), itemsize = self.group.root.inputs[:-1], self._dtype.itemsize
        _, address, bounds = locate(self.storage, left, indexing.axes(left.shape))
        is_plain = not others and not bounds and self.conv.lines.stride == 1 and self.conv.right_matrix is not None
        has_steps = self._depth * itemsize >= _LEAST_STEP_BYTES and self._taps * self._steps <= _MOST_STEPS
        return is_plain and has_steps and loads_vectors(left, 2, address, bounds, VECTOR_BYTES // itemsize)

    def _counts(self, strip: Strip) -> tuple[Size, int, int]:
        return self.pooled.tiles, self.pooled.height // (2 * strip.height), self.pooled.channels // strip.channels

    def _cost(self, strip: Strip) -> int:
        share = math.ceil(sizes.typical(sizes.product(self._counts(strip))) / self.options.target.multiprocessors)
        return share * (2 * strip.height + 1) + math.ceil(share / _TOGETHER) * (strip.height + _START_LINES)

    def draft(self, tactic: Strip) -> Draft:
        values, counts, turns = self.start(), self._counts(tactic), 2 * tactic.height + 1
        code, programs = values.code, sizes.product(counts)
        values.indices = indices = CopyIndices(code)
        copies = f"teams.copy_layout({self._dtype.itemsize}, {self._depth})"
        tile, down, block = indexing.unflatten(self.program(indices, programs), counts)
        first_line = 2 * tactic.height * down - self.pooled.padding
        narrowest = min(region.dtype.itemsize for _, region in self.pool.group.stores)
        piece = max(THREADS_ACROSS * VECTOR_BYTES // narrowest, _LEAST_CHANNELS)
        dealing = Dealing(min(piece, tactic.channels), pooling.WARPS)

        code.prefetch_for_next(self.conv.right)
        with indices.fetching(copies):
            self._fetch_weights(values, indices, tactic.channels, dealing, block)
        self._make_buffer(values, "lefts", self._taps + 1, pooling.TILE_ROWS)
        with code.block(f"for early in range({self._taps}):"), indices.fetching(copies):
            early = indices.variable("early", self._taps, code.here("early"))
            self._fetch_line(values, indices, tile, first_line, early)
        epilogue = pooling.Pooling(values, self.pool.group, self.pooled, dealing, tile, block, tactic.channels)
        with code.block(f"for turn in range({turns}):"):
            turn = indices.variable("turn", turns, code.here("turn"))
            code.line("lines.await_copies()")
            with indices.fetching(copies):
                self._fetch_line(values, indices, tile, first_line, turn + self._taps)
            sums = type_name(dtypes.computed_as(self.group.root.dtype))
            code.line(f"total = lines.multiply(lefts, rights, turn * {self._steps}, {sums})")
            epilogue.take_line("total", turn, first_line + turn)
        code.line("lines.await_copies()")  # the last line that was fetched is spare
        self.hand_over(code, programs)
        preamble = teams_preamble(self.options.target, "rings", "lines")
        return code.finish("conv_pool", [programs], pooling.WARPS, 1, preamble, "@teams.jit\ndef conv_pool({}):")

    def _make_buffer(self, values: Values, name: str, lines: int, rows: int) -> None:
        values.code.line(
            f"{name} = rings.make_buffer({lines * self._steps}, {rows}, {self._depth}, {type_name(self._dtype)})"
        )

    def _fetch_weights(
        self, values: Values, indices: CopyIndices, channels: int, dealing: Dealing, block: Size
    ) -> None:
        code, pooled, steps = values.code, self.pooled, self._taps * self._steps
        self._make_buffer(values, "rights", self._taps, pooled.pixels * channels)
        (lane, down), (k, across) = indices.lanes(pooled.pixels * channels, ROWS), indices.lanes(self._depth, COLUMNS)
        column = lane // channels * pooled.channels + block * channels + dealing.column(lane % channels)
        column = indices.variable("column", self.group.domain[2], indices.render(column))
        with code.block(f"for step in range({steps}):"):
            k += indices.variable("step", steps, code.here("step")) * self._depth
            indices.destination = "rights, step"
            load(values, self.group.root.inputs[-1], (0, k, column), down.tiles | across.tiles)

    def _fetch_line(self, values: Values, indices: CopyIndices, tile: Size, first_line: Size, number: Size) -> None:
        """The strip's line of input `number`. The image's last ones are later taps of its last line of results."""
        (lane, down), (k, across) = indices.lanes(pooling.TILE_ROWS, ROWS), indices.lanes(self._depth, COLUMNS)
        line, taps = first_line + number, self._taps
        row = self.pooled.tile_row_at(indices, tile, lane, line)
        beyond = indexing.clamped(line + 1 - self.pooled.height, taps)
        tap = indices.variable("tap", taps, indices.render(beyond))
        for step in range(self._steps):
            indices.destination = f"lefts, {indices.render(number % (taps + 1) * self._steps + step)}"
            index = (0, row, (tap * self._steps + step) * self._depth + k)
            load(values, self.group.root.inputs[0], index, down.tiles | across.tiles)
