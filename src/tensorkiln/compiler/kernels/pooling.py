"""A 3x3 max-pool of stride 2, as the epilogue of a convolution that gives one line after another.

A row of the product has an even number of pixels, and the two rows that a thread gets make a *run* of neighbours. So
only one window of a run needs another thread's pixel. The last run of each warp is computed only to give that.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.compiler.fusion import Group
from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.graph.primitives import Reduce
from tensorkiln.compiler.kernels.code import Value, type_name
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS
from tensorkiln.compiler.kernels.pieces import THREADS_ACROSS, Dealing, split
from tensorkiln.compiler.kernels.stacked_conv import StackedConv
from tensorkiln.compiler.kernels.team_indices import LaidOutIndices
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

WARPS, _RUNS = 4, 8  # the runs are each warp's
TILE_ROWS = 2 * _RUNS * WARPS
_OWN_RUNS = _RUNS - 1


@dataclass(frozen=True)
class Pooled:
    """The conv's result, as the pool sees it."""

    images: Size
    height: int
    runs: int  # in a line
    pixels: int  # in a row of the product
    channels: int
    padding: int  # before the first window

    @property
    def tiles(self) -> Size:
        return sizes.ceil_div(self.images * self.runs, WARPS * _OWN_RUNS)

    def run_at(self, tile: Size, lane: Size) -> Size:
        """Counted through one line of all images. A warp's spare run is the neighbour on the padded side."""
        place = (lane + self.padding) % _RUNS - self.padding
        return (tile * WARPS + lane // _RUNS) * _OWN_RUNS + place

    def row_at(self, indices: LaidOutIndices, run: Size, half: Size, line: Size) -> Size:
        """Of the product. What is outside the images repeats their edge, so that no load needs a mask."""
        run = indexing.clamped(run, self.images * self.runs)
        places = (run // self.runs, indexing.clamped(line, self.height), run % self.runs)
        extents = (self.images, self.height, self.runs)
        at = (indices.variable("at", extent, indices.render(x)) for x, extent in zip(places, extents, strict=True))
        return 2 * indexing.flatten(tuple(at), extents) + half

    def tile_row_at(self, indices: LaidOutIndices, tile: Size, lane: Size, line: Size) -> Size:
        """Tensor cores give a thread two rows that are 8 apart."""
        run = self.run_at(tile, lane // (2 * _RUNS) * _RUNS + lane % _RUNS)
        return self.row_at(indices, run, lane // _RUNS % 2, line)


def find_pooled(conv: StackedConv, pool: Group) -> Pooled | None:
    """If `pool` is such a pool, and reads just the one tensor that `conv` stores."""
    (batch, m, n), lines = conv.group.domain, conv.lines
    if pool.root.op != Reduce("max", (4, 5), window=True) or batch != 1:
        return None
    windows = pool.root.inputs[0]
    images, channels, height, width, *taps = windows.shape
    if taps != [3, 3] or not all(isinstance(x, int) and x > 0 for x in (channels, height, width, n)):
        return None
    is_paired = n % (2 * channels) == 0 and lines.length % 2 == 0 and lines.length * n == 2 * width * channels
    if not is_paired or lines.height != 2 * height or m != images * lines.height * lines.length:
        return None
    ((member, made),), (_, row, column) = conv.group.stores, indexing.axes(conv.group.domain)
    image, channel, y, x, down, across = everywhere = indexing.axes(windows.shape)
    source, index, bounds = indexing.through_views(windows, everywhere)
    read = conv.storage.region(source)
    if bounds or not read or read.buffer != made.buffer or made.address(conv.group.members[member]) != row * n + column:
        return None
    known = sizes.highest  # all but the images are plain numbers by now
    for padding in (0, 1):
        line = indexing.clamped(2 * y + down - padding, 2 * height)
        pixel = indexing.clamped(2 * x + across - padding, 2 * width)
        dense = indexing.flatten((image, line, pixel, channel), (images, 2 * height, 2 * width, channels))
        if read.address(index) == dense:
            return Pooled(
                images, known(2 * height), known(lines.length // 2), known(n // channels), known(channels), padding
            )
    return None


class Pooling:
    """Writes the epilogue of one program, which has `channels` of each pixel. Make it before the loop over lines."""

    def __init__(
        self, values: Values, pool: Group, pooled: Pooled, dealing: Dealing, tile: Size, block: Size, channels: int
    ) -> None:
        self._values, self._pool, self._pooled, self._dealing = values, pool, pooled, dealing
        self._tile, self._channels = tile, channels
        assert isinstance(values.indices, LaidOutIndices)
        self._indices = indices = values.indices
        indices.layout = f"lines.layout({dealing.piece // THREADS_ACROSS})"
        self._channel, self._across = indices.tile("channel", pooled.channels, block, channels, COLUMNS)
        self._lane, self._down = indices.lanes(_RUNS * WARPS, ROWS)
        self._tiles = self._down.tiles | self._across.tiles
        ((self._member, self._region),) = values.group.stores
        # Single bytes would be packed and unpacked at every step.
        self._dtype = dtypes.INT32 if self._region.dtype == dtypes.INT8 else dtypes.computed_as(self._region.dtype)
        self._least = values.literal(dtypes.limits(self._region.dtype)[0], self._dtype)
        self._held = [values.code.fresh("held") for _ in range(pooled.pixels)]  # the lines so far of each window
        for name in self._held:
            # Each is made anew, since Triton 3.6 fails to carry a variable that starts as a copy of another.
            values.code.line(f"{name} = tl.broadcast({self._least}, {self._down} + {self._across})[0]")

    def take_line(self, total: str, turn: Size, line: Size) -> None:
        """Every second line ends some windows, and starts the next."""
        code, indices, pooled = self._values.code, self._indices, self._pooled
        run = pooled.run_at(self._tile, self._lane)
        pixels = self._pixels(total, run, line)
        has_neighbour = run % pooled.runs + 1 - 2 * pooled.padding, pooled.runs
        neighbour = self._within(self._of_neighbour(pixels[-pooled.padding]), *has_neighbour)
        pixels.insert(0 if pooled.padding else len(pixels), neighbour)
        latest = [
            self._within(self._largest(pixels[2 * x : 2 * x + 3]), line, pooled.height) for x in range(pooled.pixels)
        ]
        windows = [self._largest([code.here(x, self._tiles), new]) for x, new in zip(self._held, latest, strict=True)]
        count = indices.render(turn)
        with code.block(f"if ({count} % 2 == 0) & ({count} > 0):"):
            code.stop_hoisting()
            self._store(windows, line + pooled.padding - 2)
        for name, new, window in zip(self._held, latest, windows, strict=True):
            code.line(f"{name} = tl.where({count} % 2 == 0, {new}, {window})")

    def _pixels(self, total: str, run: Size, line: Size) -> list[Value]:
        """The conv's results, for each pixel of a run."""
        code, pooled, pixels = self._values.code, self._pooled, []
        shape = (_RUNS * WARPS, pooled.pixels * self._channels)
        for half, rows in enumerate(self._dealing.in_halves(code, total, (TILE_ROWS, shape[1]))):
            for place, name in enumerate(split(code, rows, shape, self._channels)):
                code.line(f"{name} = lines.laid_out({name}, {self._indices.layout})")
                values = self._values.beside(self._values.group)
                row = pooled.row_at(self._indices, run, half, line)
                values.position = (0, row, place * pooled.channels + self._channel)
                values.given[values.group.root] = code.here(name, self._tiles)
                pixel = code.let(f"maths.cast({{0}}, {type_name(self._dtype)})", values.member(self._member))
                pixels.append(values.across(pixel, self._tiles))
        return pixels

    def _of_neighbour(self, pixel: Value) -> Value:
        """Within each warp, so that it takes only shuffles."""
        lane = self._indices.render((self._lane + _RUNS + 1 - 2 * self._pooled.padding) % _RUNS)
        neighbour = self._values.across(lane, self._tiles)
        by_warp, whole = (WARPS, _RUNS, self._channels), (WARPS * _RUNS, self._channels)
        moved = f"tl.gather(tl.reshape({{0}}, {by_warp}), tl.reshape({{1}}, {by_warp}), 1)"
        return self._values.code.let(
            f"lines.laid_out(tl.reshape({moved}, {whole}), {self._indices.layout})", pixel, neighbour
        )

    def _store(self, windows: Sequence[Value], twice_y: Size) -> None:
        code, indices, pooled = self._values.code, self._indices, self._pooled
        # Lanes of their own, since the mask must not reach the loads of the spare runs.
        lane, down = indices.lanes(_RUNS * WARPS, ROWS)
        count = pooled.images * pooled.runs
        position = indices.render(pooled.run_at(self._tile, lane) + lane % _RUNS // _OWN_RUNS * (count + 1))
        indices.mask_past(down, position, count)
        run = indices.variable("run", count, position)
        y = indices.variable("y", pooled.height // 2, indices.render(twice_y // 2))
        stored, computed = (type_name(x) for x in (self._region.dtype, dtypes.computed_as(self._region.dtype)))
        for place, window in enumerate(windows):
            values = self._values.beside(self._pool)
            values.position = (run // pooled.runs, self._channel, y, run % pooled.runs * pooled.pixels + place, 0, 0)
            # Rounded as memory would have, so that the merge changes no value.
            rounded = code.let(f"maths.cast(maths.cast({{0}}, {stored}), {computed})", window)
            values.given[self._pool.root] = code.here(rounded.text, down.tiles | self._across.tiles)
            values.store(self._pool.stores)

    def _largest(self, values: Sequence[Value]) -> Value:
        return functools.reduce(functools.partial(self._values.code.let, "maths.maximum({0}, {1})"), values)

    def _within(self, value: Value, position: Size, extent: int) -> Value:
        inside = self._indices.holds(indexing.undecided([(position, extent)]))
        return self._values.code.let("tl.where({0}, {1}, {2})", inside, value, self._least) if inside else value
