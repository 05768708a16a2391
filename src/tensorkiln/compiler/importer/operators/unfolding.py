"""Operators that put the contents of sliding windows back into an image."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.compiler.graph import ops
from tensorkiln.compiler.graph.primitives import Bound
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import full, numbers, size_list
from tensorkiln.compiler.importer.registry import operator
from tensorkiln.compiler.importer.windows import per_axis, place_windows
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size


@operator("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    space, taps = size_list(image_shape, "the image's shape", least=1), numbers(block_shape, "the block's shape")
    rank = len(space)
    blocks = place_windows(tuple(space), taps, "NOTSET", pads, strides, dilations)
    strides, dilations = blocks.strides, blocks.dilations
    # A pixel sums over the blocks that may reach it, or over its places in a block, whichever are fewer.
    by_block = [dilation == 1 for dilation in dilations]
    terms = [sizes.ceil_div(taps[a], strides[a]) if by_block[a] else taps[a] for a in range(rank)]
    batch, channels = x.shape[0], x.shape[1] // sizes.product(taps)
    x = ops.reshape(x, [batch, channels, *taps, *blocks.space])

    def sources(at: Sequence[Size]) -> list[tuple[Size, Size, Bound]]:
        found: list[tuple[Size, Size, Bound]] = []
        for a in range(rank):
            padded, term = at[2 + a] + blocks.before[a], at[2 + rank + a]
            tap = padded % strides[a] + term * strides[a] if by_block[a] else term
            start = padded - tap * dilations[a]
            found.append((tap, start // strides[a], (start % strides[a], 1)))
        return found

    def index(*at: Size) -> list[Size]:
        tap, block, _ = zip(*sources(at), strict=True)
        return [*at[:2], *tap, *block]

    parts = ops.view(x, [batch, channels, *space, *terms], index, 0, lambda *at: [each[2] for each in sources(at)])
    return ops.reshape(ops.reduce("add", parts, range(-rank, 0), window=True), [batch, channels, *space])


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = len(kernel_shape)
    strides, pads = per_axis("strides", strides, rank, 1), per_axis("pads", pads, 2 * rank, 0)
    space = [(x.shape[2 + a] - 1) * strides[a] - pads[a] - pads[rank + a] + kernel_shape[a] for a in range(rank)]
    shape = [*x.shape[:2], *space] if output_shape is None else size_list(output_shape, "the output's shape", least=0)
    return ops.reshape(ops.scatter(full([sizes.product(shape)], 0, x.dtype), [indices], x), shape)
