"""The discrete Fourier transform as a few small matrix products, in n log n time at every length.

Complex tensors have a last axis of 2. One of 1 is real.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.compiler.graph import dtypes, indexing, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.launching import covering
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

DIRECT = 512  # up to this length, one product beats several passes over the data
RADIX = 64


def transform(x: Tensor, bins: Size) -> Tensor:
    """The first `bins` frequencies of x [rows, length, 1 or 2], as [rows, bins, 2]."""
    rows, length, parts = x.shape
    if sizes.highest(length) <= DIRECT:
        roots = _roots(length, bins, length, x.dtype)
        matrix = ops.concat([roots, _times_i(roots)][: sizes.highest(parts)], 1)
        matrix = ops.reshape(matrix, [length * parts, bins * 2])
        # In 16 bits, the rounding of loud frequencies would drown the quiet ones.
        y = ops.matmul(ops.reshape(x, [rows, length * parts]), matrix, precision="fp32")
        return ops.reshape(y, [rows, bins, 2])
    factors = [factor for factor in range(2, RADIX + 1) if isinstance(length, int) and length % factor == 0]
    return ops.narrow(_factored(x, factors[-1]) if factors else _as_convolution(x), 1, 0, bins)


def conjugate(x: Tensor) -> Tensor:
    return x if x.shape[-1] == 1 else x * [1, -1]


def _times_i(x: Tensor) -> Tensor:
    return ops.narrow(x, -1, 1, 2, -1) * [-1, 1]


def _product(x: Tensor, y: Tensor) -> Tensor:
    real = ops.narrow(x, -1, 0, 1) * y
    return real if x.shape[-1] == 1 else real + ops.narrow(x, -1, 1, 1) * _times_i(y)


def _roots(height: Size, width: Size, period: Size, dtype: np.dtype) -> Tensor:
    """exp(-2 pi i * row * column / period), as [height, width, 2]."""
    if ops.static([height, width, period]):
        turns = ops.constant(np.outer(*(np.arange(sizes.highest(extent)) for extent in (height, width))))
    else:
        turns = ops.iota([height, width], math.prod(indexing.axes((height, width))))
    return _on_circle(turns, period, dtype)


def _on_circle(turns: Tensor, period: Size, dtype: np.dtype) -> Tensor:
    # Whole turns go while these are still integers, since a large angle has few digits left for its fraction.
    turns = ops.apply("rem", turns, sizes.maximum(period, 1))
    angle = ops.cast(turns, dtype if turns.value is None else dtypes.FLOAT64) * (-2 * math.pi) / period
    angle = ops.reshape(angle, [*angle.shape, 1])
    point = ops.concat([ops.cast(ops.apply(function, angle), dtype) for function in ("cos", "sin")], -1)
    return ops.stored(point) if point.value is None else point


def _factored(x: Tensor, radix: int) -> Tensor:
    """Cooley and Tukey: short transforms across the blocks, a twist, and a transform of each block."""
    rows, length, parts = x.shape
    rest = length // radix
    across = ops.transpose(ops.reshape(x, [rows, radix, rest, parts]), [0, 2, 1, 3])
    across = ops.reshape(transform(ops.reshape(across, [rows * rest, radix, parts]), radix), [rows, rest, radix, 2])
    twisted = ops.transpose(_product(across, _roots(rest, radix, length, x.dtype)), [0, 2, 1, 3])
    y = ops.reshape(transform(ops.reshape(twisted, [rows * radix, rest, 2]), rest), [rows, radix, rest, 2])
    return ops.reshape(ops.transpose(y, [0, 2, 1, 3]), [rows, length, 2])


def _as_convolution(x: Tensor) -> Tensor:
    """Bluestein, for lengths that are open or have no small factor: a convolution with a chirp, at a power of two."""
    _, length, _ = x.shape
    padded = covering(2 * length - 1)
    place = ops.constant(np.arange(padded)[None])
    distance = ops.apply("min", place, padded - place)
    chirp = _on_circle(distance * distance, 2 * length, x.dtype)
    signal = _product(ops.pad(x, [0, 0, 0], [0, padded - length, 0]), chirp)
    spectrum = _product(transform(signal, padded), transform(conjugate(chirp), padded))
    return _product(conjugate(transform(conjugate(spectrum), padded)), chirp) / padded
