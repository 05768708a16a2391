import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.quantize.histogram import Histogram
from tensorkiln.quantize.methods import choose_span


def histogram_of(*chunks):
    histogram = Histogram()
    assert all(histogram.add(chunk.astype(np.float32)) for chunk in chunks)
    return histogram


def span(values, method, **settings):
    return choose_span(histogram_of(values), method, tk.Calibration(**settings))


@pytest.mark.parametrize("seed", range(5))
def test_counts_do_not_depend_on_order_or_chunks(seed):
    random = np.random.default_rng(seed)
    chunks = [np.zeros(5), *(random.standard_normal(500) * 10 ** random.uniform(-6, 6) for _ in range(8))]
    whole = histogram_of(np.concatenate(chunks))
    for order in (chunks, chunks[::-1]):
        np.testing.assert_array_equal(histogram_of(*order).counts, whole.counts)
    assert (whole.counts.sum(), whole.zeros) == (4000, 5)


def test_minmax_and_percentile_agree_with_numpy():
    values = np.random.default_rng(0).laplace(size=200_000).astype(np.float32)
    assert span(values, "minmax") == (values.min(), values.max())
    limit = np.percentile(np.abs(values), 99.9)
    np.testing.assert_allclose(span(values, "percentile", percentile=99.9), (-limit, limit), rtol=0.01)


@pytest.mark.parametrize("draw", ["laplace", "exponential", "lognormal"])
def test_mse_is_as_good_as_a_search_on_the_values(draw):
    values = getattr(np.random.default_rng(1), draw)(size=100_000)

    def error(low, high):
        step = (high - low) / 255
        return np.mean((np.round(values.clip(low, high) / step) * step - values) ** 2)

    best = min(error(min(values.min(), 0) * share, values.max() * share) for share in np.linspace(0.3, 1, 36))
    assert error(*span(values, "mse")) <= 1.03 * best


def test_entropy_agrees_with_a_plain_loop():
    values = np.random.default_rng(2).standard_t(4, 400_000)
    histogram = histogram_of(values)
    counts = histogram.magnitudes(2048)
    exact = np.histogram(np.abs(values), 2048, (0, np.abs(values).max()))[0]
    assert np.abs(np.cumsum(counts - exact)).max() < 2e-3 * len(values)
    counts[0] = counts[1]

    def divergence(cut):
        p, q = counts[:cut].copy(), np.zeros(cut)
        for level in range(128):
            bins = slice(cut * level // 128, cut * (level + 1) // 128)
            q[bins] = p[bins].sum() / max(np.count_nonzero(p[bins]), 1)
        q[:-1][p[:-1] == 0] = 0
        p[-1] += counts[cut:].sum()
        p, q = p / p.sum(), np.maximum(q / counts[:cut].sum(), 1e-30)
        return np.sum(p[p > 0] * np.log(p[p > 0] / q[p > 0]))

    chosen = round(choose_span(histogram, "entropy", tk.Calibration())[1] / histogram.magnitude * 2048)
    assert chosen < 2048
    assert divergence(chosen) <= min(map(divergence, range(128, 2049, 16))) + 1e-9


@pytest.mark.parametrize("method", ["mse", "entropy", "minmax", "percentile"])
@pytest.mark.parametrize("values", [[0], [3], [-3], [0, 1], [-1, 1], [1e-30], [1e30, 5e29], [0, 2, 4, 6, 255]])
def test_a_few_distinct_values_stay_in_range(method, values):
    low, high = span(np.repeat(np.float32(values), 100), method)
    assert low <= 0.97 * min(*values, 0) and high >= 0.97 * max(*values, 0)
