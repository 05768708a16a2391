"""The statistics of a norm, in two steps: of runs of columns in a tile, and of a row from those of its runs."""

import triton
import triton.language as tl

if triton.knobs.runtime.interpret:

    def num_threads() -> int:
        return 128
else:
    from triton.language.extra.cuda import num_threads  # type: ignore[no-redef]


@triton.jit
def run_moment(x, run: tl.constexpr, kind: tl.constexpr):
    runs = tl.reshape(x, (x.shape[0], x.shape[1] // run, run))
    means = tl.sum(runs, 2) * (1 / run)
    if kind == "mean":
        return means
    else:
        if kind == "deviations":
            runs -= means[:, :, None]
        return tl.sum(runs * runs, 2)


# Below, a row's moments come as a tuple of tiles, with zeros past the `count` runs.
@triton.jit
def row_mean(means, count: tl.constexpr):
    total = means[0]
    for chunk in tl.static_range(1, len(means)):
        total += means[chunk]
    return tl.sum(total, 1)[:, None] * (1 / count)


@triton.jit
def inverse_root_mean_square(squares, count: tl.constexpr, lanes, run: tl.constexpr, epsilon: tl.constexpr):
    return tl.rsqrt(tl.abs(row_mean(squares, count * run)) + epsilon)  # tactics are timed on data of either sign


@triton.jit
def inverse_deviation(deviations, means, count: tl.constexpr, lanes, run: tl.constexpr, epsilon: tl.constexpr):
    """By Chan's formula, which subtracts no large sums. It is 0 for a constant row, which has only errors to scale."""
    width: tl.constexpr = means[0].shape[1]
    mean = row_mean(means, count)
    total = means[0] * 0
    for chunk in tl.static_range(len(means)):
        apart = means[chunk] - mean
        if (chunk + 1) * width > count:
            apart = tl.where(lanes + chunk * width < count, apart, 0.0)
        total += apart * apart * run + deviations[chunk]
    variance = tl.abs(row_mean((total,), count * run))
    # One 16-bit value that differs from the rest gives more than this, and the rounding of `mean` less.
    noise = mean * 2**-21
    return tl.where(variance <= noise * noise, 0.0, tl.rsqrt(variance + epsilon))


@triton.jit
def load_column(pointers, mask=None):
    """A number for each row, in two halves if need be.

    Triton lays out a load as its users want only if it has fewer elements than there are threads. Otherwise it lays out
    the users as the load wants, and a whole tile goes through shared memory.
    """
    if pointers.numel < num_threads():
        return tl.load(pointers, mask)
    else:
        upper, lower = _halves(pointers)
        if mask is None:
            both = tl.join(tl.load(upper), tl.load(lower))
        else:
            upper_mask, lower_mask = _halves(mask)
            both = tl.join(tl.load(upper, upper_mask), tl.load(lower, lower_mask))
        return tl.reshape(both.T, pointers.shape)


@triton.jit
def _halves(column):
    return tl.split(tl.reshape(column, (2, column.numel // 2)).T)
