"""More tactics for short attention on Hopper: some warps fetch ahead, and teams of others share each head's keys.

A team has the scores of all keys in its registers at once, so it makes one pass and rescales nothing.
"""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass, replace
from functools import cached_property

from tensorkiln.compiler import precision
from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.kernels.attention import PREAMBLE, Blocks, FlashAttention, block_for
from tensorkiln.compiler.kernels.attention_roles import TILE, Roles
from tensorkiln.compiler.kernels.code import Draft, type_name
from tensorkiln.compiler.kernels.operands import locate
from tensorkiln.compiler.kernels.team_product import has_teams, teams_preamble
from tensorkiln.compiler.layout import loads_vectors
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

_HEADS = range(24, 129, 8)  # depths and widths
_KEYS = range(17, 257)  # for fewer, the plain tactics are more exact
_WIDEST = 128  # of the blocks of keys
_LEAST_LAPS = 2  # in fewer, teams don't make up for their slower start
_MOST_TILES, _MOST_STAGES = 8, 4
_BARRIER_BYTES = 2048  # with what alignment loses
_SPARE_REGISTERS = 24  # what the assembler keeps for other things than tiles
_TIMED = (0, 1, 2, 3)  # by effort
# By the number of teams, the likeliest first: each thread's at the start, then a team's and the fetcher's.
_REGISTERS = {4: (96, 112, 32), 3: (128, 152, 56), 2: (168, 216, 72)}


@dataclass(frozen=True)
class TeamBlocks(Blocks):
    """A job has `queries`, a stage has `keys`, and a team has `warps`."""

    teams: int
    slots: int  # for tiles of queries

    def __str__(self) -> str:
        return f"teams={self.teams} {self.queries}x{self.keys} stages={self.stages} slots={self.slots}"

    @property
    def tiles(self) -> int:
        return self.queries // TILE

    @property
    def blocks(self) -> list[int]:
        """The keys in powers of two, since tiles have no other sizes."""
        whole, rest = divmod(self.keys, _WIDEST)
        return [_WIDEST] * whole + [block for block in (64, 32, 16) if rest & block]


class TeamAttention(FlashAttention):
    def tactics(self) -> list[Blocks]:
        least_jobs = _LEAST_LAPS * self.options.target.multiprocessors
        teams = self.team_tactics() if has_teams(self.options) else []
        busy = [tactic for tactic in teams if sizes.typical(self.jobs(tactic)) >= least_jobs]
        return [*super().tactics(), *busy[: _TIMED[self.options.effort]]]

    def team_tactics(self) -> list[TeamBlocks]:
        """All that can compute this attention, however few its heads."""
        if sizes.highest(self.length) not in _KEYS or not self._can_fetch():
            return []
        return list(filter(None, map(self._tactic_for, _REGISTERS)))

    def _can_fetch(self) -> bool:
        """Tensor cores read 16-bit rows just as they are copied, 16 bytes at a time."""
        return precision.STORED_AS[self.op.precision].itemsize == 2 and all(
            x.shape[-1] in _HEADS
            and loads_vectors(x, x.rank - 1, *locate(self.storage, x, indexing.axes(x.shape))[1:], 8)
            for x in self.group.root.inputs[:3]
        )

    def _tactic_for(self, teams: int) -> TeamBlocks | None:
        """With as many stages and slots as fit, if those and the registers are enough."""
        root = self.group.root
        depth, width = (block_for(x.shape[-1]) for x in root.inputs[1:3])
        keys = math.ceil(sizes.highest(self.length) / 16) * 16
        # A thread has half as many scores as there are keys, and as many again of an operand that is not staged.
        scores = keys // 2 if set(root.inputs[3:]) <= set(self.key_operands) else keys
        if max(scores + 16, keys // 4 + width // 2 + 24) > _REGISTERS[teams][1] - _SPARE_REGISTERS:
            return None
        tiles = min(max(math.ceil(sizes.typical(root.shape[-2]) / TILE), 1), _MOST_TILES)
        stage, slot = keys * (2 * (depth + width) + 4 * len(self.key_operands)), TILE * depth * 2
        stored = max((min(region.dtype.itemsize, 4) for _, region in self.group.stores), default=0)
        room = self.options.target.shared_bytes - _BARRIER_BYTES - teams * TILE * width * stored
        # A team's next tile must be within one round of each ring: it needs a slot for each team, and these stages.
        stages = min((room - teams * slot) // stage, _MOST_STAGES)
        if stages < max(2, math.ceil(teams / tiles)):
            return None
        slots = min((room - stages * stage) // slot, 2 * max(teams, tiles))
        return TeamBlocks(tiles * TILE, keys, 4, stages, teams, slots)

    @cached_property
    def key_operands(self) -> list[Tensor]:
        """Those of the scores that are a float for each key. Loaded by a team, they would queue behind the copies."""

        def is_by_key(x: Tensor) -> bool:
            source, _, bounds = indexing.through_views(x, indexing.axes(x.shape))
            region = self.storage.region(source)
            is_float = region is not None and region.dtype == dtypes.FLOAT32 and not bounds
            return is_float and x.shape[-2:] in [(1, self.length), (self.length,)]

        return list(filter(is_by_key, self.group.root.inputs[3:]))

    @property
    def length(self) -> Size:
        return self.group.root.inputs[1].shape[-2]

    def draft(self, tactic: Blocks) -> Draft:
        if not isinstance(tactic, TeamBlocks):
            return super().draft(tactic)
        roles, target = Roles(self, self.start(), tactic), self.options.target
        code = roles.code
        with code.block("if role == teams.FETCHER:"):
            code.stop_hoisting()
            roles.write_fetcher()
            code.start_next()
        with code.block("else:"):
            code.stop_hoisting()
            roles.write_team()

        preamble = PREAMBLE + teams_preamble(target, "rings")
        header = "@teams.jit\ndef work(role: tl.constexpr, queries, keys, {}):"
        draft = code.finish("attention", [sizes.minimum(roles.jobs, roles.stride)], tactic.warps, 1, preamble, header)
        source = draft.source + self._entry(tactic, ", ".join(code.parameter_names()))
        return replace(draft, source=source, most_registers=_REGISTERS[tactic.teams][0])

    def _entry(self, tactic: TeamBlocks, names: str) -> str:
        """The kernel proper, which sets up shared memory and gives out the roles."""
        q, k, v = self.group.root.inputs[:3]
        narrow = type_name(precision.STORED_AS[self.op.precision])
        shapes = [f"{block}, {block_for(x.shape[-1])}, {narrow}" for x in (k, v) for block in tactic.blocks]
        shapes += [f"1, {block}, tl.float32" for _ in self.key_operands for block in tactic.blocks]
        buffers = ", ".join(f"rings.make_buffer({tactic.stages}, {shape})" for shape in shapes)
        roles = ", ".join(f"(work, ({x}, queries, keys, {names}))" for x in (*range(tactic.teams), "teams.FETCHER"))
        _, working, fetching = _REGISTERS[tactic.teams]
        return textwrap.dedent(f"""

            @teams.jit
            def attention({names}):
                tiles = rings.make_buffer({tactic.slots}, {TILE}, {block_for(q.shape[-1])}, {narrow})
                queries, keys = rings.make_ring((tiles,), 1), rings.make_ring(({buffers}), {tactic.tiles})
                teams.specialize([{roles}], {[4] * tactic.teams}, {[working] * (tactic.teams - 1) + [fetching]})
        """)
