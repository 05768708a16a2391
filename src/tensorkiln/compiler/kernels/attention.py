"""Attention in one kernel. A program holds a tile of queries and streams the keys past it, so no score is stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.compiler import precision
from tensorkiln.compiler.graph import indexing
from tensorkiln.compiler.graph.primitives import Attention, Index
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.kernels.code import Draft, Value, power_of_two
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS, Indices
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

PREAMBLE = "from tensorkiln.compiler.kernels.device import softmax\n"
_TIMED = (3, 4, 9, 20)  # by effort. Without timing, the spare ones stand in for those that turn out not to fit.
# (queries, keys, warps, stages), the likeliest first.
_FULL_GPU = (
    (64, 64, 4, 2), (128, 64, 8, 3), (128, 64, 4, 2), (64, 128, 4, 2), (128, 128, 8, 2), (64, 32, 4, 3),
    (128, 32, 4, 3), (64, 64, 4, 3), (128, 64, 8, 2), (128, 128, 8, 3), (128, 64, 4, 3), (32, 32, 2, 2),
)  # fmt: skip
_IDLE_GPU = (
    (64, 128, 4, 2), (64, 64, 4, 3), (16, 128, 4, 2), (32, 128, 4, 2), (64, 256, 4, 1), (16, 64, 1, 3),
    (32, 64, 2, 3), (16, 256, 4, 1), (64, 64, 4, 4), (32, 32, 2, 2),
)  # fmt: skip


@dataclass(frozen=True)
class Blocks:
    queries: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys} warps={self.warps} stages={self.stages}"


def block_for(extent: Size) -> int:
    """The least that covers `extent` and that tensor cores take."""
    return max(16, power_of_two(sizes.highest(extent)))


class FlashAttention(Template[Blocks]):
    @property
    def op(self) -> Attention:
        assert isinstance(self.group.root.op, Attention)
        return self.group.root.op

    def tactics(self) -> list[Blocks]:
        q, k = self.group.root.inputs[:2]
        target, most_queries, most_keys = self.options.target, block_for(q.shape[-2]), block_for(k.shape[-2])
        if target.emulated:
            return [Blocks(min(most_queries, 512), min(most_keys, 512), 4, 1)]
        programs = sizes.typical(sizes.product(q.shape[:-2]) * sizes.ceil_div(q.shape[-2], 64))
        tactics = []
        for queries, keys, warps, stages in _FULL_GPU if programs > target.multiprocessors else _IDLE_GPU:
            if queries > most_queries:
                queries, warps = most_queries, min(warps, most_queries // 16)
            keys = min(keys, most_keys)
            steps = sizes.highest(sizes.ceil_div(k.shape[-2], keys))
            tactics.append(Blocks(queries, keys, warps, min(stages, steps)))
        fitting = [tactic for tactic in dict.fromkeys(tactics) if self._fits(tactic)]
        smallest = Blocks(16, 16, 4, 1)
        return list(dict.fromkeys([*fitting, smallest]))[: _TIMED[self.options.effort]]

    def _fits(self, tactic: Blocks) -> bool:
        depth, width = (block_for(x.shape[-1]) for x in self.group.root.inputs[1:3])
        # Three TF32 products need both halves of each operand.
        itemsize = precision.STORED_AS[self.op.precision].itemsize * (2 if self.op.precision == "fp32" else 1)
        shared = (tactic.queries * depth + tactic.stages * tactic.keys * (depth + width)) * itemsize
        registers = tactic.queries * (tactic.keys * itemsize // 2 + width) // (32 * tactic.warps)
        return shared <= self.options.target.shared_bytes and registers <= 168

    def draft(self, tactic: Blocks) -> Draft:
        values, jobs = self.start(), self.jobs(tactic)
        batch, down = self.place(values.indices, tactic, values.indices.program(jobs))
        values.given[self.group.root] = _Tile(self.group.root, self.op, values, tactic, batch, down).attend()
        self.hand_over(values.code, jobs)
        values.code.stop_hoisting()
        values.store(self.group.stores)
        return values.code.finish("attention", [jobs], tactic.warps, tactic.stages, PREAMBLE)

    def jobs(self, tactic: Blocks) -> Size:
        """A job is one block of one head's queries."""
        *heads, queries, _ = self.group.domain
        return sizes.product(heads) * sizes.ceil_div(queries, tactic.queries)

    def place(self, indices: Indices, tactic: Blocks, job: Size) -> tuple[Index, Size]:
        """A job's head and block. Neighbouring jobs share their keys and values, which so come from memory once."""
        *heads, queries, _ = self.group.domain
        count, downs = sizes.product(heads), sizes.ceil_div(queries, tactic.queries)
        head, down = indexing.unflatten(job, (count, downs))
        batch = indexing.unflatten(self.swept(indices, head, count), tuple(heads))
        # Under a causal mask the last queries have the most to do, so they start first.
        return batch, down if self.op.horizon is None else downs - 1 - down


@dataclass
class _Tile:
    """One program's queries."""

    node: Tensor
    op: Attention
    values: Values
    blocks: Blocks
    batch: Index
    down: Size

    def __post_init__(self) -> None:
        indices = self.values.indices
        self.q, self.k, self.v, *self.score_operands = self.node.inputs
        queries, width = self.node.shape[-2:]
        self.query, self.queries = indices.tile("query", queries, self.down, self.blocks.queries, ROWS)
        self.column, self.columns = indices.tile("column", width, 0, block_for(width), COLUMNS)
        self.values.position = (*self.batch, self.query, self.column)

    def attend(self) -> Value:
        code, indices = self.values.code, self.values.indices
        rows, block, (length, depth) = self.blocks.queries, self.blocks.keys, self.k.shape[-2:]
        channel, channels = indices.tile("channel", depth, 0, block_for(depth), COLUMNS)
        q = self._load(self.q, (self.query, channel), self.queries, channels)
        code.next_stage()
        code.line(f'peak = tl.full(({rows},), float("-inf"), tl.float32)')
        code.line(f"total = tl.zeros(({rows},), tl.float32)")
        code.line(f"weighted = tl.zeros(({rows}, {block_for(self.v.shape[-1])}), tl.float32)")
        # A few keys left over get a smaller block of their own, and the loop then needs no mask.
        rest = length % block if isinstance(length, int) and block_for(length % block) < block else 0
        steps = sizes.ceil_div(length - rest, block)
        if self.op.horizon is not None and sizes.highest(length) > block:
            self._sweep_to_horizon(q, self.op.horizon)
        else:
            if steps == 1:
                self._visit(q, length - rest, 0, block)
            elif steps != 0:
                self._sweep(q, length - rest, str(indices.render(steps)))
            if rest:
                self._visit(q, rest, 0, block_for(rest), start=length - rest)
        code.line(f"attended = softmax.normalize(total, weighted, {self.op.guarded})")
        return code.here("attended", self.queries.tiles | self.columns.tiles)

    def _sweep(self, q: Value, length: Size, limits: str) -> None:
        code, block = self.values.code, self.blocks.keys
        step = code.fresh("step")
        with code.block(f"for {step} in range({limits}):"):
            number = self.values.indices.variable("step", sizes.ceil_div(length, block), code.here(step))
            self._visit(q, length, number, block)

    def _sweep_to_horizon(self, q: Value, horizon: Size) -> None:
        """Skips the blocks of keys that are masked for all of these queries."""
        render, length, block = self.values.indices.render, self.k.shape[-2], self.blocks.keys
        reach = sizes.maximum((self.down + 1) * self.blocks.queries + horizon, 0)
        steps = sizes.ceil_div(length, block)
        seen = render(sizes.minimum(sizes.ceil_div(reach, block), steps))
        self._sweep(q, length, str(seen))
        if self.op.beyond > -math.inf:  # a row with nothing but such scores weighs all keys alike, later ones too
            is_blind = f"tl.reduce((peak < {self.op.beyond / 2!r}).to(tl.int32), 0, maths.add) > 0"
            self._sweep(q, length, f"{seen}, tl.where({is_blind}, {render(steps)}, {seen})")

    def _visit(self, q: Value, length: Size, step: Size, block: int, start: Size = 0) -> None:
        """Takes in block number `step` of the `length` keys from `start` on."""
        code, indices, op, depth = self.values.code, self.values.indices, self.op, self.k.shape[-1]
        channel, channels = indices.tile("channel", depth, 0, block_for(depth), ROWS)
        key, keys = indices.tile("key", length, step, block, COLUMNS)
        row, rows = indices.tile("key", length, step, block, ROWS)
        k = self._load(self.k, (start + key, channel), keys, channels)
        v = self._load(self.v, (start + row, self.column), rows, self.columns)
        mode = '"tf32x3"' if op.precision == "fp32" else '"tf32"'
        name = code.fresh("products")
        code.line(f"{name} = maths.dot({q}, {k}, tl.zeros(({self.blocks.queries}, {block}), tl.float32), {mode})")
        index = (*self.batch, self.query, start + key)
        operands = [self.values.broadcast(x, index) for x in self.score_operands]
        scores, rate = scores_from(self.values, op, code.here(name, self.queries.tiles | keys.tiles), operands)
        if inside := indices.mask(keys.tiles):
            scores = code.let('tl.where({0}, {1}, float("-inf"))', inside, scores)
        is_narrow = precision.STORED_AS[op.precision].itemsize == 2
        # Over a handful of keys the weights' rounding errors don't average out, and one more product costs little.
        moderate, exact = is_plain(op) and is_narrow, is_narrow and block_for(self.k.shape[-2]) == block_for(1)
        state = "peak, total, weighted"
        code.line(f"{state} = softmax.accumulate({scores}, {v}, {state}, {rate!r}, {moderate}, {mode}, {exact})")

    def _load(self, operand: Tensor, at: Index, *lanes: Value) -> Value:
        return load_tile(self.values, operand, (*self.batch, *at), *lanes)


def is_plain(op: Attention) -> bool:
    """Whether the scores are just the scaled products."""
    return op.scores.outputs[0] is op.scores.inputs[0]


def scores_from(values: Values, op: Attention, products: Value, operands: Sequence[Value]) -> tuple[Value, float]:
    """The scores, and the factor that makes them exponents of 2."""
    if is_plain(op):
        return products, math.log2(math.e) * op.scale
    known = dict(zip(op.scores.inputs, [values.code.let(f"{{0}} * {op.scale!r}", products), *operands], strict=True))
    for tensor in op.scores.tensors():
        if tensor not in known:
            known[tensor] = values.apply(tensor, [known[x] for x in tensor.inputs])
    return known[op.scores.outputs[0]], math.log2(math.e)


def load_tile(values: Values, operand: Tensor, at: Index, *lanes: Value) -> Value:
    """A tile as it is in memory, and zero outside the operand."""
    indices = values.indices
    source, index, bounds = indexing.through_views(operand, at)
    region = values.storage.region(source)
    assert region is not None, operand
    pointer = values.code.pointer(region.buffer, region.dtype, "read")
    tiles = frozenset().union(*(lane.tiles for lane in lanes))
    return indices.load_at(pointer, indices.render(region.address(index)), indices.holds(bounds), tiles)
