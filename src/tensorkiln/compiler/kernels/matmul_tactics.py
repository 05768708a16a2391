"""Which tilings of a matrix product are worth trying, by a rough model of their time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from tensorkiln.compiler.kernels.code import power_of_two
from tensorkiln.compiler.kernels.pieces import THREADS_ACROSS
from tensorkiln.compiler.options import Options
from tensorkiln.plan import sizes
from tensorkiln.plan.program import Target
from tensorkiln.plan.sizes import Size

_TIMED = (4, 4, 8, 40)  # by effort. Without timing, the spare ones stand in for those that turn out not to fit.
_REGISTERS = 1 << 16  # of a multiprocessor
_SPLITS = (1, 2, 3, 4, 6, 8, 9)
# (m, n, bytes of depth, warps, stages). Deep pipelines on small tiles hide latency where the GPU is not full.
_LARGE_TILES = (
    (128, 128, 128, 4, 3), (128, 128, 128, 8, 3), (128, 128, 128, 4, 4), (128, 128, 64, 4, 4),
    (128, 256, 128, 8, 3), (128, 256, 128, 8, 4), (256, 128, 128, 8, 3), (256, 128, 128, 8, 4),
    (128, 64, 128, 4, 3), (128, 64, 128, 4, 4), (256, 64, 128, 8, 3), (256, 64, 128, 4, 3),
    (64, 128, 128, 4, 3), (64, 256, 128, 4, 3), (64, 64, 128, 4, 3), (128, 64, 64, 4, 4),
)  # fmt: skip
_SMALL_TILES = (
    (64, 64, 128, 4, 5), (64, 64, 256, 4, 4), (64, 32, 256, 4, 4), (64, 32, 128, 4, 8),
    (64, 16, 256, 4, 5), (32, 32, 256, 4, 5), (16, 32, 256, 4, 5), (32, 64, 256, 4, 4),
    (64, 128, 128, 4, 5), (128, 64, 128, 4, 5), (16, 16, 512, 2, 4), (64, 32, 512, 4, 3),
    (128, 64, 128, 8, 4), (128, 128, 128, 8, 4),
)  # fmt: skip
_LASTING_TILES = ((64, 128, 4, 3), (64, 64, 4, 3), (128, 128, 4, 2), (64, 128, 4, 2), (128, 128, 8, 3))  # without depth


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1  # programs that share one tile's depth
    early_loads: bool = False  # load the epilogue's operands before the main loop
    lasting: int = 0  # programs on each multiprocessor, which hold their weights and take one tile after another
    piece: int = 0  # columns that the epilogue takes at a time, if not all

    @property
    def shape(self) -> tuple[int, int]:
        return self.m, self.n

    def __str__(self) -> str:
        extras = f" splits={self.splits}" * (self.splits > 1) + " early" * self.early_loads
        extras += f" lasting={self.lasting}" * (self.lasting > 0)
        extras += f" piece={self.piece}" * (self.piece > 0)
        return f"{self.m}x{self.n}x{self.k} warps={self.warps} stages={self.stages}{extras}"


AnyTiling = TypeVar("AnyTiling", bound=Tiling)


@dataclass(frozen=True)
class Problem:
    batch: Size
    m: Size
    n: Size
    depths: tuple[Size, ...]  # of each left operand
    period: int | None  # a padded conv's channels
    itemsize: int
    stored_bytes: int  # per element of the result
    narrowest_store: int  # bytes
    has_weights: bool  # on the right, whose columns can be loaded in any order
    run: int  # columns that no tile or piece may divide
    triple: bool  # FP32 by three TF32 products

    @property
    def depth(self) -> Size:
        return sizes.total(self.depths)

    def fills(self, target: Target) -> bool:
        """Whether each multiprocessor gets a large tile."""
        return sizes.typical(self.batch * self.m * self.n) >= target.multiprocessors * 128 * 128


def candidates(problem: Problem, options: Options) -> list[Tiling]:
    if options.target.emulated:
        return [_emulated(problem)]
    fitting = {tiling: None for tiling in _tilings(problem, options.target) if _fits(tiling, problem, options)}
    ranked = sorted(fitting, key=lambda tiling: _cycles(tiling, problem, options.target))[: _TIMED[options.effort]]
    return [dealt(tiling, problem, options.target) for tiling in ranked + _lasting(problem, options)]


def dealt(tiling: AnyTiling, problem: Problem, target: Target) -> AnyTiling:
    """With an epilogue that needs no exchange between threads, where its layouts allow that."""
    piece = min(THREADS_ACROSS * 16 // problem.narrowest_store, tiling.n)
    is_plain = tiling.splits == 1 and tiling.m >= max(64, 16 * tiling.warps)
    # Large 8-bit products are faster when they store whole lines of L2.
    is_plain &= problem.itemsize > 1 or tiling.n <= piece or (tiling.early_loads and not tiling.lasting)
    is_aligned = piece >= max(32, problem.run) and problem.n % (piece // THREADS_ACROSS) == 0
    return (
        replace(tiling, piece=piece)
        if target.arch == 90 and is_plain and is_aligned and problem.has_weights
        else tiling
    )


def _lasting(problem: Problem, options: Options) -> list[Tiling]:
    """For many shallow tiles, where starting a program and waiting for its first loads is much of the time."""
    target, depth = options.target, problem.depth
    if problem.batch != 1 or problem.triple or len(problem.depths) > 1 or not isinstance(problem.n, int):
        return []
    k = max(power_of_two(sizes.highest(depth)), 32 // problem.itemsize)
    tilings = []
    for m, widest, warps, stages in _LASTING_TILES if k * problem.itemsize <= 512 else ():
        n = max(min(max(power_of_two(problem.n), 16), widest), problem.run)
        # The epilogue's loads are pipelined too, and its exchange between warps needs room of its own.
        shared = (m * stages + n) * k * problem.itemsize + m * n * problem.stored_bytes * stages + 1024
        together = min(target.shared_bytes // shared, _REGISTERS // (m * n * 3 // 2 + warps * 32 * 60))
        if together and sizes.typical(problem.m * problem.n) >= 4 * together * target.multiprocessors * m * n:
            # Scales and biases can stay in registers, where few programs share them.
            tilings.append(Tiling(m, n, k, warps, stages, early_loads=together <= 2, lasting=together))
    return list(dict.fromkeys(tilings))[: options.effort + 2]


def _emulated(problem: Problem) -> Tiling:
    k = _depth_step(problem, 512)
    n = min(max(16, power_of_two(sizes.highest(problem.n))), 512)
    return Tiling(min(max(16, power_of_two(sizes.highest(problem.m))), (1 << 19) // max(k, n)), n, k, 4, 1)


def step_depth(problem: Problem, nbytes: int) -> int:
    """Steps within one tap of a conv need only a scalar offset, and steps that divide the depth need no mask."""
    k = _depth_step(problem, nbytes // problem.itemsize)
    even = math.gcd(k, problem.period or sizes.known_factor(problem.depth))
    return even if even * problem.itemsize >= 64 else k


def _depth_step(problem: Problem, wanted: int) -> int:
    """No step may straddle two left operands."""
    step = min(wanted, power_of_two(sizes.highest(problem.depth)))
    if len(problem.depths) > 1:
        step = math.gcd(step, *map(sizes.known_factor, problem.depths))
    return max(step, 16, 32 // problem.itemsize)


def _tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
    batch, m, n = (sizes.typical(size) for size in (problem.batch, problem.m, problem.n))
    is_small = not problem.fills(target)
    for rows, columns, depth_bytes, warps, stages in _SMALL_TILES if is_small else _LARGE_TILES:
        rows = min(rows, max(16, power_of_two(sizes.highest(problem.m))))
        columns = max(min(columns, max(16, power_of_two(sizes.highest(problem.n)))), problem.run)
        k = step_depth(problem, depth_bytes)
        steps = sizes.ceil_div(problem.depth, k)
        tiles = batch * math.ceil(m / rows) * math.ceil(n / columns)
        for splits in _SPLITS:
            worthwhile = tiles * splits <= 2.3 * target.multiprocessors and sizes.typical(steps) >= 2 * splits
            if splits == 1 or (worthwhile and steps % splits == 0):
                room = target.shared_bytes // ((rows + columns) * k * problem.itemsize) - 2 * problem.triple
                depth = max(min(stages, sizes.highest(steps) // splits + 1, room), 1)
                has_room = is_small and rows * columns <= 1024 * max(warps, 4)
                yield Tiling(rows, columns, k, warps, depth, splits, early_loads=has_room)


def _fits(tiling: Tiling, problem: Problem, options: Options) -> bool:
    if problem.triple and tiling.m * tiling.n > 128 * 64:  # it needs registers for both halves of each operand
        return False
    if options.target.arch != 90 and tiling.m * tiling.n > tiling.warps * 4096:
        return False
    scratch = 4 * tiling.splits * sizes.highest(problem.batch * problem.m * problem.n)
    limit = 1 << 28 if options.workspace_bytes is None else options.workspace_bytes
    return tiling.splits == 1 or scratch <= limit


def _cycles(tiling: Tiling, problem: Problem, target: Target) -> float:
    """The constants are fitted to an H200's times for the layers of the benchmark's models."""
    batch, m, n, depth = (max(1, sizes.typical(size)) for size in (problem.batch, problem.m, problem.n, problem.depth))
    programs = batch * math.ceil(m / tiling.m) * math.ceil(n / tiling.n) * tiling.splits
    share = math.ceil(programs / target.multiprocessors)
    steps, area = math.ceil(depth / tiling.k) / tiling.splits, tiling.m * tiling.n
    multiplying = (
        area * tiling.k * problem.itemsize / 4000 * (1 if tiling.m >= 64 else 4) * (3 if problem.triple else 1)
    )
    step = max(multiplying, _step_bytes(tiling, problem) / 57)
    storing = area * problem.stored_bytes / 8.4
    # Programs on one multiprocessor hide each other's waits.
    alone = steps * (max(step, 370 / max(tiling.stages - 1, 1)) + 40) + storing + area / tiling.warps / 4
    joining = 1750 + tiling.splits * area / 8 if tiling.splits > 1 else 0
    return (
        max(share * (steps * step + storing), math.ceil(share / _together(tiling, problem, target)) * alone) + joining
    )


def _step_bytes(tiling: Tiling, problem: Problem) -> int:
    return (tiling.m + tiling.n) * tiling.k * problem.itemsize


def _together(tiling: Tiling, problem: Problem, target: Target) -> int:
    """About how many programs fit on a multiprocessor."""
    by_memory = target.shared_bytes // (_step_bytes(tiling, problem) * tiling.stages + 1024)
    return max(1, min(by_memory, _REGISTERS // (tiling.m * tiling.n + tiling.warps * 32 * 60)))
