"""A softmax-weighted sum of values, taken a block of keys at a time."""

import triton
import triton.language as tl

from tensorkiln.compiler.kernels.device import maths


@triton.jit
def highest(scores, peak):
    return maths.maximum(peak, tl.reduce(scores, 1, maths.maximum))


@triton.jit
def _shift(peak):
    return tl.where(peak == float("-inf"), 0.0, peak)  # all keys so far are masked


@triton.jit
def powers_of(scores, peak, rate: tl.constexpr, moderate: tl.constexpr):
    """2 ** ((score - peak) * rate)

    `moderate` scores hold no mask such as -3.4e38, which would overflow if it were scaled before the peak is taken off.
    """
    shift = _shift(peak)
    exponents = scores * rate - (shift * rate)[:, None] if moderate else (scores - shift[:, None]) * rate
    return maths.fast_exp2(exponents)


@triton.jit
def accumulate(
    scores,
    values,
    peak,
    total,
    weighted,
    rate: tl.constexpr,
    moderate: tl.constexpr,
    mode: tl.constexpr,
    exact: tl.constexpr,
):
    """Each row's peak, sum of powers and weighted sum, after these keys.

    With `exact`, a second product adds what the powers lose when they are rounded to the values' 16 bits.
    """
    new_peak = highest(scores, peak)
    powers = powers_of(scores, new_peak, rate, moderate)
    decay = maths.fast_exp2((peak - _shift(new_peak)) * rate)
    total = total * decay + tl.reduce(powers, 1, maths.add)
    rounded = maths.cast(powers, values.dtype)
    weighted = maths.dot(rounded, values, weighted * decay[:, None], mode)
    if exact:
        weighted = maths.dot(maths.cast(powers - rounded.to(tl.float32), values.dtype), values, weighted, mode)
    return new_peak, total, weighted


@triton.jit
def normalize(total, weighted, guarded: tl.constexpr):
    """A row whose softmax is NaN, as when all its scores are -inf, gives NaN, or zeros if `guarded`."""
    result = weighted * (1 / total)[:, None]
    if guarded:
        result = tl.where((total > 0)[:, None], result, 0.0)
    return result
