"""More tactics for products on Hopper: some warps only fetch, while two teams of others multiply in turn."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.kernels import matmul_tactics
from tensorkiln.compiler.kernels.code import Draft, type_name
from tensorkiln.compiler.kernels.indices import ROWS, Indices
from tensorkiln.compiler.kernels.mapped_product import STEP_BYTES, MappedProduct, MappedTiling
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.matmul_tactics import Tiling
from tensorkiln.compiler.kernels.operands import locate
from tensorkiln.compiler.kernels.product_tile import ProductTile
from tensorkiln.compiler.kernels.team_indices import FetcherIndices, TeamIndices
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.compiler.layout import loads_vectors
from tensorkiln.compiler.options import Options
from tensorkiln.plan import sizes
from tensorkiln.plan.program import Target
from tensorkiln.plan.sizes import Size

_ARCH = 90
_LEAST_PRODUCTS = 1 << 30  # multiplications; in less, teams don't make up for their slower start
_PIECE = 64
_LEAST_STAGES, _MOST_STAGES = 3, 8
_BARRIER_BYTES = 1024
_LEAST_COPY_BYTES = 4  # of an asynchronous copy
_TIMED = (0, 2, 4, 12)  # by effort
_TILES = ((128, 128), (64, 256), (128, 64), (64, 128), (256, 64))
_TEAMS = 2
_REGISTERS = 168  # for each thread, until the fetcher gives some of its own to the teams
_FETCHERS_REGISTERS = {"mapped": 40, "gathered": 88}


@dataclass(frozen=True)
class Teams(MappedTiling):
    """It gets as many `stages` as fit."""

    holds: bool = False  # whether the weights are fetched only once
    loops: bool = False  # over the epilogue's pieces. Each team has a copy of its code, and both must fit the cache.

    def __str__(self) -> str:
        extras = " held" * self.holds + " looped" * self.loops + f" band={self.band}" * (self.band > 1)
        return f"teams {self.m}x{self.n}x{self.k}{extras}"


def has_teams(options: Options) -> bool:
    """Only timing tells whether they win, so they need a GPU."""
    return options.gpu is not None and options.target.arch == _ARCH


def teams_preamble(target: Target, *helpers: str) -> str:
    """Imports `teams` and other modules in Gluon, or their twins."""
    modules = (f"{name[:-1]}_twins as {name}" if target.emulated else name for name in ("teams", *helpers))
    return f"from tensorkiln.compiler.kernels.device import {', '.join(modules)}\n\ntl = teams.language\n"


class TeamProduct(MappedProduct):
    def tactics(self) -> list[Tiling]:
        effort, problem = self.options.effort, self.problem()
        if not has_teams(self.options):
            return super().tactics()
        plain = Product.tactics(self)
        is_large = sizes.typical(problem.m * problem.n * problem.depth) >= _LEAST_PRODUCTS
        teams = sorted(self.team_tactics(), key=self._cycles)[: _TIMED[effort]] if is_large else []
        # Teams win most of these, so few others are worth their time to compile.
        if teams and effort < 3:
            count = 2 if problem.fills(self.options.target) else 4
            plain = [x for x in plain if not x.lasting][:count] + [x for x in plain if x.lasting][:effort]
        return [*plain, *teams]

    def team_tactics(self) -> list[Teams]:
        """All that can compute this product, whatever its size."""
        problem = self.problem()
        k = matmul_tactics.step_depth(problem, STEP_BYTES)
        if not self._can_fetch() or problem.run > _PIECE or k * problem.itemsize < STEP_BYTES // 2:
            return []
        tactics = []
        for m, n in _TILES:
            if n < sizes.highest(problem.n) + _PIECE:
                tactic = Teams(m, n, k, 4, 0, piece=_PIECE, loops=problem.itemsize == 1 and n > _PIECE)
                tactics += [replace(tactic, holds=True), replace(tactic, band=self.band)]
        # A residual's room serves for the result too.
        return [
            tactic
            for tactic in tactics
            if self._stages(tactic, max(tactic.n * self.residual_bytes, _PIECE * problem.stored_bytes)) >= _LEAST_STAGES
        ]

    def _can_fetch(self) -> bool:
        """The right operand comes by a map. Left ones must lie in runs along the depth, as transposes don't."""
        width = _LEAST_COPY_BYTES // self.right.dtype.itemsize
        return bool(self.right_matrix) and all(
            loads_vectors(left, 2, *locate(self.storage, left, indexing.axes(left.shape))[1:], width)
            for left in self.group.root.inputs[:-1]
        )

    def _cycles(self, tactic: Teams) -> float:
        """Roughly, and only to rank them."""
        _, downs, across = map(sizes.typical, self._counts(tactic))
        turns, steps = math.ceil(downs * across / self._stride(tactic)), self._steps(tactic)
        # A gathered row costs more than a mapped one.
        fetched = tactic.m * (1 if self.left_matrix else 2) + tactic.n * (1 / turns if tactic.holds else 1)
        return turns * (steps * (tactic.m * tactic.n / 64 + fetched) + 150) + tactic.m * tactic.n / 32

    def _stride(self, tactic: Teams) -> int:
        """How many programs there are. Where they hold weights, the tiles of each must all be in one column."""
        across = sizes.highest(self._counts(tactic)[2]) if tactic.holds else 1
        return max(self.options.target.multiprocessors // across, 1) * across

    def _steps(self, tactic: Teams) -> int:
        return sizes.highest(sizes.ceil_div(self.group.root.inputs[-1].shape[1], tactic.k))

    def _stages(self, tactic: Teams, staged_bytes: int) -> int:
        """How many fit beside `staged_bytes` for each row of each team's epilogue."""
        left, right = (rows * tactic.k * self.right.dtype.itemsize for rows in tactic.shape)
        room = self.options.target.shared_bytes - _BARRIER_BYTES - _TEAMS * tactic.m * staged_bytes
        stages = (room - right * self._steps(tactic)) // left if tactic.holds else room // (left + right)
        return min(stages, _MOST_STAGES)

    def draft(self, tactic: Tiling) -> Draft:
        if not isinstance(tactic, Teams):
            return super().draft(tactic)
        values, (_, downs, across) = self.start(), self._counts(tactic)
        code, stride = values.code, self._stride(tactic)
        code.prefetch_for_next(self.right)
        with code.block("if role == teams.FETCHER:"):
            values.indices = FetcherIndices(code, self.right.dtype.itemsize, tactic.k)
            self._write_fetcher(values, tactic, stride)
            code.start_next()
        with code.block("else:"):
            values.indices = indices = TeamIndices(code)
            self._write_team(values, indices, tactic, stride)
            code.line("maths.wait_for_tile_stores()")

        preamble = teams_preamble(self.options.target)
        header = "@teams.jit\ndef work(role: tl.constexpr, ring, inlets, outlets, {}):"
        draft = code.finish(self.op.kind, [sizes.minimum(downs * across, stride)], tactic.warps, 1, preamble, header)
        return replace(draft, source=draft.source + self._entry(indices, tactic), most_registers=_REGISTERS)

    def _entry(self, indices: TeamIndices, tactic: Teams) -> str:
        """The kernel proper, which sets up shared memory and gives out the roles."""
        names, gathers = ", ".join(indices.code.parameter_names()), not self.left_matrix
        staged = tactic.n * sum(indices.inlets.values()) + tactic.piece * sum(indices.outlets.values())
        stages = max(self._stages(tactic, staged), 2)  # if these don't fit, the compiler says so
        right, held_steps = self.map_right(indices.code, tactic), self._steps(tactic) * tactic.holds
        inlets = "".join(f"teams.make_inlet({name}, {tactic.n // tactic.piece}), " for name in indices.inlets)
        outlets = "".join(f"teams.make_outlet({name}), " for name in indices.outlets)
        roles = ", ".join(f"(work, ({role}, ring, inlets, outlets, {names}))" for role in (0, 1, "teams.FETCHER"))
        fetching = _FETCHERS_REGISTERS["gathered" if gathers else "mapped"]
        return textwrap.dedent(f"""

            @teams.jit
            def {self.op.kind}({names}):
                ring = teams.make_ring({right}, {tactic.m}, {stages}, {held_steps}, {gathers})
                inlets, outlets = ({inlets}), ({outlets})
                teams.publish_barriers()
                teams.specialize([{roles}], [4, 4], [{_REGISTERS + (_REGISTERS - fetching) // _TEAMS}, {fetching}])
        """)

    @contextmanager
    def _each_tile(self, indices: Indices, tactic: Teams, first: str, step: int) -> Iterator[tuple[Size, Size]]:
        code, count = indices.code, sizes.product(self._counts(tactic))
        with code.block(f"for tile in range({first}, {indices.render(count)}, {step}):"):
            yield self._place(indices, tactic, indices.variable("tile", count, code.here("tile")))

    def _write_fetcher(self, values: Values, tactic: Teams, stride: int) -> None:
        code, indices = values.code, values.indices
        right, steps, k = self.map_right(code, tactic), self._steps(tactic), f"step * {tactic.k}"
        mapped_rows = tactic.m * bool(self.left_matrix) + tactic.n * (not tactic.holds)
        if tactic.holds:
            column = f"tl.program_id(0) % {self._counts(tactic)[2]} * {tactic.n}"
            count = sizes.product(self._counts(tactic))
            has_tiles = True if isinstance(count, int) else f"tl.program_id(0) < {indices.render(count)}"
            code.line_before_wait("if role == teams.FETCHER:")
            code.line_before_wait(f"    if {has_tiles}: teams.hold(ring, {right}, {column})")
        with (
            self._each_tile(indices, tactic, "tl.program_id(0)", stride) as (down, across),
            code.block(f"for step in range({steps}):"),
        ):
            nbytes = mapped_rows * tactic.k * self.right.dtype.itemsize
            code.line(f"stage = teams.claim(ring, tile // {stride} * {steps} + step, {nbytes})")
            if not tactic.holds:
                code.line(f"teams.fetch_right(ring, stage, {right}, {indices.render(across * tactic.n)}, {k})")
            if self.left_matrix:
                left, row = self.map_left(code, tactic), indices.render(down * tactic.m)
                code.line(f"teams.fetch_left(ring, stage, {left}, {row}, {k})")
            else:
                rows = indices.tile("m", self.group.domain[1], down, tactic.m, ROWS)
                ProductTile(values, 0, rows, rows, tactic.shape).left_at(code.here("step"), tactic.k)

    def _write_team(self, values: Values, indices: TeamIndices, tactic: Teams, stride: int) -> None:
        first, sums = f"tl.program_id(0) + role * {stride}", type_name(dtypes.computed_as(self.group.root.dtype))
        with self._each_tile(indices, tactic, first, _TEAMS * stride) as (down, across):
            values.code.line(f"""
                lap = tile // {_TEAMS * stride}
                teams.request(inlets, role, {indices.render(down * tactic.m)}, {indices.render(across * tactic.n)})
                total = teams.multiply(ring, role, lap, {self._steps(tactic)}, {tactic.holds}, {sums})
            """)
            self._write_epilogue(values, indices, tactic, "total", down, across)

    def _each_piece(self, indices: Indices, tactic: MappedTiling, pieces: list[str]) -> Iterator[tuple[Size, str]]:
        if not isinstance(tactic, Teams):
            yield from super()._each_piece(indices, tactic, pieces)
            return
        code = indices.code
        for piece in pieces:
            code.line(f"{piece} = teams.as_sums({piece})")
        if not tactic.loops:
            yield from enumerate(pieces)
            return
        with code.block(f"for place in range({len(pieces)}):"):
            code.stop_hoisting()
            yield indices.variable("place", len(pieces), code.here("place")), pieces[0]
            for piece, following in itertools.pairwise(pieces):  # registers can't be indexed
                code.line(f"{piece} = {following}")
