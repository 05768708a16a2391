"""Sequences and optionals inside a model. Their lengths, and which are empty, must be known at build time."""

from __future__ import annotations

from typing import Any

from tensorkiln.compiler.graph import ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    axis_of,
    fixed,
    number,
    replaced,
    size_list,
)
from tensorkiln.compiler.importer.operators.shapes import concat, unsqueeze, without_axes
from tensorkiln.compiler.importer.operators.slicing import pieces
from tensorkiln.compiler.importer.registry import Site, Subgraph, TensorList, operator
from tensorkiln.errors import ModelError
from tensorkiln.network.limits import MOST_PIECES
from tensorkiln.plan import sizes


def _place(position: Tensor | None, length: int, last: int) -> int:
    place = last if position is None else number(position, "the position in a sequence")
    if not -length <= place <= last or last < 0:
        raise ModelError(f"position {place} is out of range for a sequence of {length}")
    return place + length if place < 0 else place


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> TensorList:
    return TensorList(())


@operator("SequenceConstruct")
def sequence_construct(*items: Tensor) -> TensorList:
    return TensorList(items)


@operator("SequenceLength")
def sequence_length(sequence: TensorList) -> Tensor:
    return ops.scalar(len(sequence.items))


@operator("SequenceAt")
def sequence_at(sequence: TensorList, position: Tensor) -> Tensor:
    return sequence.items[_place(position, len(sequence.items), len(sequence.items) - 1)]


@operator("SequenceInsert")
def sequence_insert(sequence: TensorList, x: Tensor, position: Tensor | None = None) -> TensorList:
    place = _place(position, len(sequence.items), len(sequence.items))
    return TensorList((*sequence.items[:place], x, *sequence.items[place:]))


@operator("SequenceErase")
def sequence_erase(sequence: TensorList, position: Tensor | None = None) -> TensorList:
    return TensorList(replaced(sequence.items, _place(position, len(sequence.items), len(sequence.items) - 1)))


@operator("SequenceMap")
def sequence_map(first: TensorList, *others: Tensor | TensorList, body: Subgraph, node: Site) -> list[TensorList]:
    turns = [
        body(x, *(other.items[place] if isinstance(other, TensorList) else other for other in others))
        for place, x in enumerate(first.items)
    ]
    return [TensorList(tuple(turn[output] for turn in turns)) for output in range(len(node.used))]


@operator("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> TensorList:
    axis = axis_of(axis, x.rank)
    lengths = [1] if split is None else size_list(split, "the lengths of the pieces")
    if split is None or split.rank == 0:
        count = fixed(sizes.ceil_div(x.shape[axis], lengths[0]), "the number of pieces")
        if count > MOST_PIECES:
            raise ModelError(f"a sequence may have up to {MOST_PIECES:,} tensors, but this has {count:,}")
        lengths = [sizes.minimum(lengths[0], x.shape[axis] - place * lengths[0]) for place in range(count)]
    dropped = [axis] if split is None and not keepdims else []
    return TensorList(tuple(without_axes(piece, dropped) for piece in pieces(x, axis, lengths)))


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: TensorList, *, axis: int, new_axis: int = 0) -> Tensor:
    if not sequence.items:
        raise ModelError("the sequence is empty")
    return concat(*(unsqueeze(x, [axis]) if new_axis else x for x in sequence.items), axis=axis)


@operator("Optional")
def optional(content: Any = None, *, type: Any = None) -> list[Any]:
    return [content]


@operator("OptionalHasElement")
def optional_has_element(content: Any = None) -> Tensor:
    return ops.constant(content is not None)


@operator("OptionalGetElement")
def optional_get_element(content: Any = None) -> Any:
    if content is None:
        raise ModelError("the optional is empty")
    return content
