"""Fourier transforms, window functions and the mel scale."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import axis_of, choice, dtype_of, number, size_list
from tensorkiln.compiler.importer.fourier import conjugate, transform
from tensorkiln.compiler.importer.registry import Site, operator
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size


def _length(given: Tensor | None, default: Size, what: str) -> Size:
    (length,) = [default] if given is None else size_list(given, what, least=1)
    if sizes.highest(length) < 1:
        raise ModelError(f"{what} must be positive, but is {length}")
    return length


def _resized(x: Tensor, length: Size) -> Tensor:
    return ops.pad(x, [0, 0, 0], [0, length - x.shape[1], 0])


@operator("DFT")
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Site,
) -> Tensor:
    axis = axis_of((-2 if node.opset >= 20 else 1) if axis is None else number(axis, "the axis"), x.rank)
    if axis == x.rank - 1:
        raise ModelError("the last axis holds the real and imaginary parts, and can't be transformed")
    *outer, given, parts = (moved := ops.move_axis(x, axis, -2)).shape
    choice("the last size", parts, [1, 2])
    size = _length(length, 2 * (given - 1) if inverse and onesided else given, "the transform's length")
    half = size // 2 + 1
    signal = ops.cast(ops.reshape(moved, [sizes.product(outer), given, parts]), dtypes.computed_as(x.dtype))
    if not inverse:
        y = transform(_resized(signal, size), half if onesided else size)
    elif onesided:
        # A frequency stands for its mirror image too, unless it is its own.
        frequency = ops.positions([1, half, 1], 1)
        signal = _resized(signal, half)
        signal = ops.apply("where", (frequency > 0) & (2 * frequency < size), 2 * signal, signal)
        y = ops.narrow(transform(conjugate(_resized(signal, size)), size), 2, 0, 1) / size
    else:
        y = conjugate(transform(conjugate(_resized(signal, size)), size)) / size
    return ops.move_axis(ops.reshape(ops.cast(y, x.dtype), [*outer, *y.shape[1:]]), -2, axis)


@operator("STFT")
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    batch, samples, parts = (x := x if x.rank == 3 else ops.reshape(x, [*x.shape, 1])).shape
    hop = _length(step, 1, "the frame step")
    size = _length(length, samples if window is None else window.size, "the frame length")
    count = sizes.maximum((samples - size) // hop + 1, 0)
    frames = ops.view(x, [batch, count, size, parts], lambda row, frame, at, part: (row, frame * hop + at, part))
    frames = ops.cast(frames, dtypes.computed_as(x.dtype))
    if window is not None:
        frames = frames * ops.cast(ops.reshape(window, [size, 1]), frames.dtype)
    y = transform(ops.reshape(frames, [batch * count, size, parts]), size // 2 + 1 if onesided else size)
    return ops.reshape(ops.cast(y, x.dtype), [batch, count, *y.shape[1:]])


def _cosine_sum(size: Tensor, coefficients: list[float], periodic: int, dtype: int) -> Tensor:
    length = _length(size, 1, "the window's size")
    angle = ops.cast(ops.positions([length], 0), dtypes.FLOAT64) * (2 * math.pi) / (length if periodic else length - 1)
    window = coefficients[0] + coefficients[1] * ops.apply("cos", angle)
    for multiple, coefficient in enumerate(coefficients[2:], 2):
        window = window + coefficient * ops.apply("cos", multiple * angle)
    return ops.cast(window, dtype_of(dtype))


@operator("HannWindow")
def hann_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, [0.5, -0.5], periodic, output_datatype)


@operator("HammingWindow")
def hamming_window(
    size: Tensor, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1, node: Site
) -> Tensor:
    return _cosine_sum(size, [alpha, -beta] if node.opset >= 29 else [25 / 46, -21 / 46], periodic, output_datatype)


@operator("BlackmanWindow")
def blackman_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, [0.42, -0.5, 0.08], periodic, output_datatype)


@operator("MelWeightMatrix")
def mel_weight_matrix(*inputs: Tensor, output_datatype: int = 1) -> Tensor:
    bands, length, rate, low, high = (number(each, "each input") for each in inputs)
    # Edges are evenly spaced in mels, which are proportional to log(1 + hertz / 700), and snap down to a bin.
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2, endpoint=False)
    edges = (length + 1) * 700 * np.expm1(mels) // rate
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(centre - left, 1), (right - bins) / np.maximum(right - centre, 1)
    triangles = np.where(bins == centre, 1, np.where(bins < centre, rising, falling))
    return ops.cast(ops.constant(np.maximum(triangles, 0)), dtype_of(output_datatype))
