"""Random tensors. They differ in every run, unless the node has a seed."""

from __future__ import annotations

from collections.abc import Sequence

import xxhash

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor, current_scope
from tensorkiln.compiler.importer.arguments import (
    dtype_of,
)
from tensorkiln.compiler.importer.launching import launch
from tensorkiln.compiler.importer.operators.reductions import place_of
from tensorkiln.compiler.importer.registry import operator
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

_BLOCK = 1024


def _noise(shape: Sequence[Size], seed: float | None, normal: bool = False) -> Tensor:
    count = sizes.product(shape)
    # Nodes without a seed may read the same time, so each gets a key of its own.
    key = xxhash.xxh3_64_intdigest(repr(next(current_scope().symbol_numbers) if seed is None else seed).encode()) >> 1
    arguments = count, key, seed is None, normal, _BLOCK
    return launch(
        "bits.noise", [], [(shape, dtypes.FLOAT32)], grid=[sizes.ceil_div(count, _BLOCK)], arguments=arguments
    )[0]


def _typed(x: Tensor, dtype: int | None, like: Tensor | None) -> Tensor:
    return ops.cast(x, dtype_of(dtype) if dtype else like.dtype if like else dtypes.FLOAT32)


@operator("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Tensor | None = None,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Tensor:
    return _typed(_noise(like.shape if like else shape, seed, normal=True) * scale + mean, dtype, like)


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Tensor | None = None,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Tensor:
    return _typed(_noise(like.shape if like else shape, seed) * (high - low) + low, dtype, like)


@operator("Bernoulli")
def bernoulli(chance: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    return _typed(_noise(chance.shape, seed) < ops.cast(chance, dtypes.FLOAT32), dtype, chance)


@operator("Multinomial")
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Tensor:
    """The largest logit after adding Gumbel noise is a sample."""
    batch, classes = logits.shape
    gumbel = -ops.apply("log", -ops.apply("log", _noise((batch, sample_size, classes), seed)))
    scores = ops.reshape(ops.cast(logits, dtypes.FLOAT32), (batch, 1, classes)) + gumbel
    return ops.cast(ops.reshape(place_of("max", scores, 2), (batch, sample_size)), dtype_of(dtype))
