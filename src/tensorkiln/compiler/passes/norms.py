"""norm(x) @ w = (x @ w') / deviation + shift @ w, where w' is gain * w less the mean of each column.

So a norm between products needs no kernel. The product that makes x also gives the moments of its tiles, the next one
reads x itself, and a residual sum computes the norm's result again. Rounding w' errs as much as rounding x does.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tensorkiln.compiler import precision, ranges
from tensorkiln.compiler.fusion import Group, fuse, holds_rows
from tensorkiln.compiler.graph import dtypes, indexing, ops
from tensorkiln.compiler.graph.primitives import (
    Arrange,
    Elementwise,
    If,
    Loop,
    MatMul,
    ReadSize,
    Reduce,
    RowStatistic,
    RunMoment,
    View,
)
from tensorkiln.compiler.graph.tensor import Graph, Tensor, origins_of, scope
from tensorkiln.compiler.kernels.code import power_of_two
from tensorkiln.compiler.layout import rough_layouts
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.passes.biases import with_one_bias
from tensorkiln.compiler.passes.norm_patterns import Norm, Reader, as_reader
from tensorkiln.compiler.passes.patterns import is_reshape
from tensorkiln.plan import sizes

# (elements of x for each multiprocessor, run). Longer runs leave readers less to load, but rule out narrow tiles.
_RUNS = ((32 * 16, 16), (128 * 128, 32), (math.inf, 64))
_MOST_RUNS = 64  # in a row, for a product to add them up on the side
_MOST_IN_WINDOWS = 4096  # elements for each multiprocessor: a depthwise conv pays for its moments at each pixel
_MOST_BESIDE = 2 * 128 * 128  # results for each multiprocessor: more tiles repeat those sums too often


@dataclass
class _Fold:
    norm: Norm
    readers: list[Reader] = field(default_factory=list)
    weights: list[np.ndarray] = field(default_factory=list)  # for each reader
    steps: list[Tensor] = field(default_factory=list)  # those that the norm's kernel would compute, and their views
    residuals: list[Tensor] = field(default_factory=list)  # what reads them in the epilogues of products


def fold_norms(graph: Graph, options: Options) -> Graph:
    folds = {fold.norm.result: fold for fold in _find_folds(graph, options)}
    sums = _after_new_biases(folds.values(), graph.users())
    new: dict[Tensor, Tensor] = {}

    def rule(tensor: Tensor, original: Tensor) -> Tensor:
        if fold := folds.get(original):
            new.update(_folded(fold, new[fold.norm.x], options))
        return new.setdefault(original, (original in sums and with_one_bias(tensor)) or tensor)

    return graph.rewritten(rule) if folds else graph


def _after_new_biases(folds: Iterable[_Fold], users: Mapping[Tensor, list[Tensor | None]]) -> set[Tensor]:
    """The tensors in which a norm's shift may meet a product's own bias."""
    found: set[Tensor] = set()
    for fold in folds:
        found.update(fold.residuals)
        results = [reader.product for reader in fold.readers]
        for result in results:  # which grows
            results += [user for user in users[result] if user and is_reshape(user)]
            found.update(filter(None, users[result]))
    return found


def _find_folds(graph: Graph, options: Options) -> list[_Fold]:
    """The norms whose kernels would vanish, as a trial of fusion shows."""
    readers: dict[Norm, list[Reader]] = defaultdict(list)
    last_control = -1  # a reader moves up to its norm, and so must not need sizes that are set in between
    for tensor in graph.tensors():
        last_control = tensor.serial if isinstance(tensor.op, ReadSize | If | Loop) else last_control
        reader = as_reader(tensor)
        if reader and _type_of(reader) in dtypes.HALVES and reader.norm.result.serial > last_control:
            readers[reader.norm].append(reader)
    if not readers:
        return []
    users, layouts = graph.users(), rough_layouts(graph, options)
    home, types = fuse(graph, layouts).home, layouts.dtype

    def is_foldable(fold: _Fold) -> bool:
        x = fold.norm.x
        if x not in home or not holds_rows(home[x], x) or not _run_length(x, options) or not _trace(fold, users, home):
            return False
        is_large = sizes.typical(x.size) > _MOST_IN_WINDOWS * options.target.multiprocessors
        if is_large and not isinstance(home[x].root.op, MatMul):
            return False
        pins = {options.node_precisions.get(name) for name in origins_of(fold.steps)} - {None}
        if {types[x]} != {*map(_type_of, fold.readers), *(precision.STORED_AS.get(pin or "") for pin in pins)}:
            return False
        fold.weights = [_folded_weights(reader) for reader in fold.readers]
        return types[x] != dtypes.FLOAT16 or all(map(ranges.fits_fp16, fold.weights))

    return list(filter(is_foldable, (_Fold(norm, own) for norm, own in readers.items())))


def _trace(fold: _Fold, users: Mapping[Tensor, list[Tensor | None]], home: Mapping[Tensor, Group]) -> bool:
    """Fills in the steps and the residuals. False if anything else reads what the norm's kernel makes."""
    norm, products = fold.norm, {reader.product for reader in fold.readers}
    fold.steps, seen = [norm.first_sum], set(products)
    for step in fold.steps:  # which grows
        for user in users[step]:
            if user is None or (isinstance(user.op, Reduce) and user.serial > norm.result.serial):
                return False
            if user in seen:
                continue
            seen.add(user)
            if home.get(user) is home[norm.first_sum] or isinstance(user.op, View | Arrange):
                fold.steps.append(user)
            elif isinstance(user.op, Elementwise) and user in home and isinstance(home[user].root.op, MatMul):
                fold.residuals.append(user)
            else:
                return False
    return True


def _type_of(reader: Reader) -> np.dtype | None:
    return precision.STORED_AS.get(reader.product.op.precision)  # type: ignore[attr-defined]


def _run_length(x: Tensor, options: Options) -> int | None:
    """How many columns each moment covers, if the rows part into long enough runs."""
    length, share = sizes.highest(x.shape[-1]), sizes.typical(x.size) / options.target.multiprocessors
    wanted = max(next(run for most, run in _RUNS if share <= most), power_of_two(length) // _MOST_RUNS)
    # Products with short rows have no tactics with tensor maps, and the others' epilogues take 32 columns at a time.
    longest = 64 if length > 256 else 32 if length > 32 else 16
    run = math.gcd(min(wanted, longest), length)
    return run if run >= _RUNS[0][1] else None


def _folded_weights(reader: Reader) -> np.ndarray:
    weights = reader.weights.astype(np.float32, copy=False) * reader.gain[:, None]
    if reader.norm.centres:
        weights -= weights.mean(0, dtype=np.float64).astype(np.float32)
    return weights


def _folded(fold: _Fold, x: Tensor, options: Options) -> dict[Tensor, Tensor]:
    """What stands for the norm's result and for each product that reads it."""
    norm, run, dtype = fold.norm, _run_length(x, options), _type_of(fold.readers[0])
    assert run and dtype
    count = sizes.highest(x.shape[-1]) // run
    moments = [
        Tensor(RunMoment(kind, run, dtype), (x,), (*x.shape[:-1], count), dtypes.FLOAT32)
        for kind in (("deviations", "mean") if norm.centres else ("squares",))
    ]

    def statistics(moments: list[Tensor], *host: Tensor) -> list[Tensor]:
        """The factor, and the mean if there is one."""
        function = "inverse_deviation" if norm.centres else "inverse_root_mean_square"
        op, shape = RowStatistic(function, len(moments), run, norm.epsilon), (*moments[0].shape[:-1], 1)
        factor = Tensor(op, (*moments, *host), shape, dtypes.FLOAT32)
        of_means = replace(op, function="row_mean", moments=1)
        return [factor, *(Tensor(of_means, (means, factor), shape, dtypes.FLOAT32) for means in moments[1:])]

    shared, replaced = statistics(moments), {}
    hosted: list[Tensor] = []
    for reader, weights in zip(fold.readers, fold.weights, strict=True):
        old = reader.product
        left = _rows(x, reader)
        with scope(origins=origins_of([*fold.steps, old])):
            right = ops.constant(weights[None])
            operands = (
                Tensor(Arrange(order, dtype, (depth,)), (each,), each.shape, each.dtype)
                for each, order, depth in ((left, (0, 1, 2), 2), (right, (0, 2, 1), 1))
            )
            product = Tensor(old.op, tuple(operands), old.shape, old.dtype)
            is_small = sizes.typical(old.size) <= _MOST_BESIDE * options.target.multiprocessors
            if is_small and count <= _MOST_RUNS:
                own = statistics([_rows(each, reader) for each in moments], product)
                if not hosted and (left is x or is_reshape(left)):
                    hosted = [ops.reshape(each, shared[0].shape) for each in own]
            else:
                own = [_rows(shared[0], reader)]
            result = Tensor(Elementwise("normalize"), (product, own[0]), old.shape, old.dtype)
            shift = reader.shift @ reader.weights.astype(np.float32, copy=False)
            replaced[old] = result + shift if shift.any() else result
    function = Elementwise("standardize" if norm.centres else "normalize")
    return replaced | {norm.result: Tensor(function, (x, *(hosted or shared)), x.shape, norm.result.dtype)}


def _rows(x: Tensor, reader: Reader) -> Tensor:
    """The rows of `x` that the reader takes, in its order."""
    shape = reader.product.inputs[0].shape
    return ops.view(
        x, (*shape[:2], x.shape[-1]), lambda *at: (*indexing.bind(reader.rows, ops.axes(shape)[:2], at[:2]), at[2])
    )
