"""Attention and RotaryEmbedding. A later pass recognises the product, softmax and product, and fuses them."""

from __future__ import annotations

from functools import reduce

import numpy as np

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import along, choice, fixed, require_at_least
from tensorkiln.compiler.importer.operators.running import checked
from tensorkiln.compiler.importer.registry import Site, operator
from tensorkiln.errors import ModelError
from tensorkiln.plan.sizes import Size


def _split_heads(x: Tensor, heads: int | None) -> Tensor:
    """As [batch, heads, length, depth]."""
    if x.rank == 4:
        return x
    if not heads:
        raise ModelError("inputs of rank 3 need the number of heads")
    batch, length, width = x.shape
    return ops.transpose(ops.reshape(x, [batch, length, heads, width // heads]), [0, 2, 1, 3])


def _join_heads(x: Tensor, rank: int) -> Tensor:
    batch, heads, length, depth = x.shape
    return x if rank == 4 else ops.reshape(ops.transpose(x, [0, 2, 1, 3]), [batch, length, heads * depth])


def _for_each_query_head(x: Tensor, heads: Size) -> Tensor:
    sharing = heads // x.shape[1]
    ops.require_equal(sharing * x.shape[1], heads, "the query heads and a multiple of the key heads")
    return ops.view(x, (x.shape[0], heads, *x.shape[2:]), lambda batch, head, *rest: (batch, head // sharing, *rest))


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,  # a softmax is never computed in less than FP32
    node: Site,
) -> list[Tensor]:
    rank = q.rank
    q, k, v = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    _, heads, queries, depth = q.shape
    if (past_keys is None) != (past_values is None) or (past_keys and key_counts):
        raise ModelError("past_key and past_value go together, and without nonpad_kv_seqlen")
    first_query = ops.scalar(past_keys.shape[2] if past_keys else 0)
    if past_keys and past_values:
        k, v = ops.concat([past_keys, k], 2), ops.concat([past_values, v], 2)
    keys = k.shape[2]

    key = ops.positions([1, 1, queries, keys], 3)
    rules = []
    if key_counts is not None:
        first_query = along(key_counts, 0, 4) - queries
        rules.append(key < along(key_counts, 0, 4))
    query = ops.positions([1, 1, queries, keys], 2) + first_query
    if is_causal or right_window_size >= 0:
        rules.append(key <= (query if is_causal else query + right_window_size))
    if left_window_size >= 0:
        rules.append(key >= query - left_window_size)
    bias = None if mask is None else _padded_mask(mask, keys, node.opset)
    if bias is not None and bias.dtype == dtypes.BOOL:
        rules, bias = [*rules, bias], None

    scale = fixed(depth, "the size of a head") ** -0.5 if scale is None else scale
    scaled = ops.matmul(q, ops.move_axis(_for_each_query_head(k, heads), 3, 2)) * scale
    capped = ops.apply("tanh", scaled / softcap) * softcap if softcap > 0 else scaled
    scores = capped if bias is None else capped + ops.cast(bias, q.dtype)
    if rules:
        scores = ops.apply("where", reduce(Tensor.__and__, rules), scores, -np.inf)
    weights = ops.softmax(scores, [3])
    y = ops.matmul(weights, ops.cast(_for_each_query_head(v, heads), q.dtype))

    # A query that may see no key gives zeros. The causal rule alone always leaves it one.
    if mask or key_counts or left_window_size >= 0:
        visible = reduce(Tensor.__and__, rules if bias is None else [*rules, bias > -np.inf])
        sees_any = ops.reduce("max", visible, [3])
        y, weights = (ops.apply("where", sees_any, each, 0) for each in (y, weights))
    stages = [scaled, capped, scores, weights]
    return [_join_heads(y, rank), k, v, stages[choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))]]


def _padded_mask(mask: Tensor, keys: Size, opset: int) -> Tensor:
    mask = ops.with_rank(mask, 4)
    if opset < 24 and mask.shape[3] == 1:  # it broadcasts; only later opsets hide the keys that a mask leaves out
        return mask
    require_at_least(keys - mask.shape[3], 0, "the number of keys less the mask's width")
    return ops.pad(mask, [0] * 4, [0, 0, 0, keys - mask.shape[3]], -np.inf if dtypes.is_float(mask.dtype) else 0)


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    *outer, depth = heads.shape
    pairs = (rotary_embedding_dim or depth) // 2
    paired = [*outer, pairs, 2] if interleaved else [*outer, 2, pairs]
    side = 4 if interleaved else 3

    def by_position(table: Tensor) -> Tensor:
        ops.require_equal(table.shape[-1], pairs, "the width of a cache and half the rotated size")
        if positions is not None:
            rows = ops.reshape(checked(positions, table.shape[0]), [*positions.shape, 1])
            table = ops.gather(table, [rows, ops.positions([1, 1, pairs], 2)], clamp=True)
        batch, length, _ = table.shape
        return ops.reshape(table, [batch, 1, length, *([pairs, 1] if interleaved else [1, pairs])])

    own = ops.reshape(ops.narrow(heads, 3, 0, 2 * pairs), paired)
    partner = ops.narrow(own, side, 1, 2, -1) * along(ops.constant([-1, 1], x.dtype), side, 5)
    rotated = ops.reshape(own * by_position(cosines) + partner * by_position(sines), [*outer, 2 * pairs])
    return _join_heads(ops.concat([rotated, ops.narrow(heads, 3, 2 * pairs, depth - 2 * pairs)], 3), x.rank)
