"""The code of the fetcher and of the teams, in attention by teams."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorkiln.compiler.graph import indexing
from tensorkiln.compiler.graph.primitives import Index
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.kernels.attention import block_for, is_plain, load_tile, scores_from
from tensorkiln.compiler.kernels.code import Value
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS, Span
from tensorkiln.compiler.kernels.ring_indices import CopyIndices, ResultIndices, RingIndices
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.plan.sizes import Size

if TYPE_CHECKING:
    from tensorkiln.compiler.kernels.team_attention import TeamAttention, TeamBlocks

TILE = 64  # a team's queries, as in one tensor-core instruction


@dataclass
class Roles:
    """A program takes a job on each lap. All of a job's keys are one stage, and each tile of its queries has a slot."""

    template: TeamAttention
    values: Values
    tactic: TeamBlocks

    def __post_init__(self) -> None:
        self.code = self.values.code
        self.q, self.k, self.v, *self.score_operands = self.template.group.root.inputs
        self.jobs, self.stride = self.template.jobs(self.tactic), self.template.options.target.multiprocessors

    def write_fetcher(self) -> None:
        code, tiles = self.code, self.tactic.tiles
        self.values.indices = indices = CopyIndices(code)
        with code.block(f"for lap in range({self._laps()}):"):
            code.stop_hoisting()
            batch, down = self._place()
            code.line("stage = rings.claim(keys, lap)")
            for number in range(len(self.tactic.blocks)):
                self._copy_block(indices, batch, number)
            code.line("rings.publish(keys, stage)")
            with code.block(f"for part in range({tiles}):"):
                code.line(f"slot = rings.claim(queries, lap * {tiles} + part)")
                indices.destination = "queries.buffers[0], slot"
                self._copy_rows(indices, self.q, batch, self._first_query(down), TILE)
                code.line("rings.publish(queries, slot)")

    def _copy_block(self, indices: CopyIndices, batch: Index, number: int) -> None:
        blocks = self.tactic.blocks
        for operand in (self.k, self.v):
            indices.destination = f"{self._buffer(operand, number)}, stage"
            self._copy_rows(indices, operand, batch, sum(blocks[:number]), blocks[number])
        for operand in self.template.key_operands:
            indices.destination, indices.layout = f"{self._buffer(operand, number)}, stage", "rings.MASKS"
            key, keys = self._keys(indices, number)
            load_tile(self.values, operand, indexing.broadcast_index((*batch, 0, key), operand.shape), keys)

    def _copy_rows(self, indices: CopyIndices, operand: Tensor, batch: Index, start: Size, count: int) -> None:
        length, depth = operand.shape[-2:]
        indices.layout = f"teams.copy_layout(2, {block_for(depth)})"
        row, rows = indices.run("row", length, start, count, ROWS)
        channel, channels = indices.run("channel", depth, 0, block_for(depth), COLUMNS)
        load_tile(self.values, operand, (*batch, row, channel), rows, channels)

    def write_team(self) -> None:
        """The teams take the program's tiles in turn."""
        code, tactic, values, root = self.code, self.tactic, self.values, self.template.group.root
        values.indices = indices = ResultIndices(code)
        shape, numbers = (TILE, block_for(root.shape[-1])), range(len(tactic.blocks))
        with code.block(f"for turn in range(role, {self._laps()} * {tactic.tiles}, {tactic.teams}):"):
            code.line(f"lap, part = turn // {tactic.tiles}, turn % {tactic.tiles}")
            batch, down = self._place()
            rows, columns = indices.cover(root.shape[-2:], self._first_query(down), shape)
            code.line(f"""
                peak, total, weighted = rings.start_rows{shape}
                slot = rings.receive(queries, turn)
                stage = rings.receive(keys, lap)
            """)
            for number in numbers:
                keys = self._buffer(self.k, number)
                code.line(f"pending{number} = rings.start_products(queries.buffers[0], slot, {keys}, stage)")
            rates = [self._score(indices, batch, rows, number) for number in numbers]
            code.line("rings.release(queries, slot)")
            self._weigh(rates[0])
            code.line("rings.release(keys, stage)")
            code.line(f"attended = softmax.normalize(total, weighted, {self.template.op.guarded})")
            values.position = (*batch, rows[0], columns[0])
            values.given[root] = code.here("attended", rows[1].tiles | columns[1].tiles)
            values.store(self.template.group.stores)

    def _score(self, indices: ResultIndices, batch: Index, rows: Span, number: int) -> float:
        """Sets a block's `scores`, and gives their rate."""
        code, blocks = self.code, self.tactic.blocks
        key, keys = self._keys(indices, number)
        operands = [self._score_operand(x, (*batch, rows[0], key), number, keys) for x in self.score_operands]
        code.line(f"products{number} = rings.finish(pending{number}, {len(blocks) - 1 - number})")
        products = code.here(f"products{number}", rows[1].tiles | keys.tiles)
        scores, rate = scores_from(self.values, self.template.op, products, operands)
        code.line(f"scores{number} = {scores}")
        if inside := indices.mask(keys.tiles):
            with code.block(f"if {indices.render(self.template.length)} < {sum(blocks[: number + 1])}:"):
                code.line(f'scores{number} = tl.where({inside}, scores{number}, float("-inf"))')
        return rate

    def _score_operand(self, operand: Tensor, index: Index, number: int, keys: Value) -> Value:
        if operand not in self.template.key_operands:
            return self.values.broadcast(operand, index)
        name = self.code.fresh("x")
        self.code.line(f"{name} = rings.read({self._buffer(operand, number)}, stage)")
        return self.code.here(name, keys.tiles)

    def _weigh(self, rate: float) -> None:
        """Adds up the values, under one peak. Each block's product can run beside the next one's powers."""
        code, numbers = self.code, range(len(self.tactic.blocks))
        for number in numbers:
            code.line(f"peak = softmax.highest(scores{number}, peak)")
        for number in numbers:
            code.line(f"""
                powers = softmax.powers_of(scores{number}, peak, {rate!r}, {is_plain(self.template.op)})
                total += tl.reduce(powers, 1, maths.add)
                weighted = rings.add_weighted(weighted, powers, {self._buffer(self.v, number)}, stage, {number == 0})
            """)
        code.line("weighted = rings.finish(weighted, 0)")

    def _laps(self) -> str:
        return f"({self.values.indices.render(self.jobs + self.stride - 1)} - tl.program_id(0)) // {self.stride}"

    def _place(self) -> tuple[Index, Size]:
        indices = self.values.indices
        job = self.code.let(f"tl.program_id(0) + {{0}} * {self.stride}", self.code.here("lap"))
        return self.template.place(indices, self.tactic, indices.variable("job", self.jobs, job))

    def _first_query(self, down: Size) -> Size:
        """Of this `part` of a job. In a head's last job, it may be past the end."""
        part = self.values.indices.variable("part", self.tactic.tiles, self.code.here("part"))
        return down * self.tactic.queries + part * TILE

    def _keys(self, indices: RingIndices, number: int) -> Span:
        blocks = self.tactic.blocks
        return indices.run("key", self.template.length, sum(blocks[:number]), blocks[number], COLUMNS)

    def _buffer(self, operand: Tensor, number: int) -> str:
        place = [self.k, self.v, *self.template.key_operands].index(operand)
        return f"keys.buffers[{place * len(self.tactic.blocks) + number}]"
