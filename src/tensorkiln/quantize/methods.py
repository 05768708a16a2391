"""From a histogram to the range that a tensor keeps."""

from __future__ import annotations

import numpy as np

from tensorkiln.quantize.calibration import Calibration, Span
from tensorkiln.quantize.histogram import Histogram

_MAGNITUDE_BINS = 2048
_ENTROPY_LEVELS = 128
_SHARES_TRIED = np.geomspace(1, 1 / 32, 80)


def choose_span(histogram: Histogram, method: str, settings: Calibration) -> Span:
    if method == "minmax" or not histogram.magnitude:
        return histogram.low, histogram.high
    if method == "mse":
        return _least_squares(histogram, settings.symmetric)
    counts = histogram.magnitudes(_MAGNITUDE_BINS)
    kept = _least_divergence(counts) if method == "entropy" else _percentile(counts, histogram, settings.percentile)
    limit = histogram.magnitude * kept / _MAGNITUDE_BINS
    return max(histogram.low, -limit), min(histogram.high, limit)


def relative_loss(histogram: Histogram, span: Span) -> float:
    """The error of rounding the tensor to 256 levels in `span`, over its norm."""
    centres, step = histogram.centres, (span[1] - span[0]) / 255
    rounded = np.round(centres.clip(*span) / step) * step if step else 0
    energy = histogram.counts @ centres**2
    return float(np.sqrt(histogram.counts @ (centres - rounded) ** 2 / energy)) if energy else 0.0


def _least_squares(histogram: Histogram, is_symmetric: bool) -> Span:
    """The error is what is cut off at either end, plus a twelfth of a step's square for each value."""
    used = histogram.counts > 0
    counts, centres = histogram.counts[used], histogram.centres[used]
    low, high = (-histogram.magnitude, histogram.magnitude) if is_symmetric else (histogram.low, histogram.high)
    lows, highs = low * _SHARES_TRIED, high * _SHARES_TRIED
    below = (lows[:, None] - centres).clip(0) ** 2 @ counts
    above = (centres - highs[:, None]).clip(0) ** 2 @ counts
    steps = (highs - lows[:, None]) / 255
    errors = below[:, None] + above + counts.sum() * steps**2 / 12
    best = (errors.diagonal().argmin(),) * 2 if is_symmetric else np.unravel_index(errors.argmin(), errors.shape)
    return max(float(lows[best[0]]), histogram.low), min(float(highs[best[1]]), histogram.high)


def _percentile(counts: np.ndarray, histogram: Histogram, percentile: float) -> int:
    within = histogram.zeros + np.cumsum(counts)
    return int(np.searchsorted(within, within[-1] * percentile / 100)) + 1


def _least_divergence(counts: np.ndarray) -> int:
    """The number of bins to keep whose version in 128 levels has the least KL divergence, for all cut-offs at once.

    P is the kept bins, with all beyond them added to the last. Q spreads each level evenly over its occupied bins.
    """
    shares = np.concatenate([counts[1:2], counts[1:]])  # a spike at zero would reward the narrowest range
    if not shares.any():
        return len(counts)
    shares /= shares.sum()

    def running(values: np.ndarray) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(values)])

    def log(values: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(values, 1e-30))

    cuts = np.arange(_ENTROPY_LEVELS, len(counts) + 1)
    edges = cuts[:, None] * np.arange(_ENTROPY_LEVELS + 1) // _ENTROPY_LEVELS
    kept = running(shares)[cuts]
    levels, occupied = np.diff(running(shares)[edges]), np.diff(running(shares > 0)[edges])
    log_q = log(levels / np.maximum(occupied, 1))
    beyond = (1 - kept).clip(0)
    last = shares[cuts - 1] + beyond
    p_log_p = running(shares * log(shares))[cuts - 1] + last * log(last)
    p_log_q = (levels * log_q).sum(1) + beyond * log_q[:, -1] - log(kept)
    # A cut-off below most of the values makes P and Q one spike each, and so alike.
    divergences = np.where(kept > 0.5, p_log_p - p_log_q, np.inf)
    return int(cuts[divergences.argmin()])
