import itertools
import random

import pytest

from tensorkiln.plan import sizes

N, W = sizes.symbol("n", 1, 2, 4), sizes.symbol("w", 3, 4, 6)
ROW, COLUMN = sizes.index("row", N), sizes.index("column", W)
POINTS = [
    {"n": n, "w": w, "row": row, "column": column}
    for n, w in itertools.product((1, 2, 4), (3, 5, 6))
    for row, column in itertools.product(range(n), range(w))
]


def random_expression(rng, depth):
    """An expression, and its value at each point by plain integer arithmetic."""
    if depth == 0:
        leaf = rng.choice([N, W, ROW, COLUMN, ROW * W + COLUMN, rng.randint(-3, 9)])
        return leaf, [sizes.evaluate(leaf, point) for point in POINTS]
    left, lefts = random_expression(rng, depth - 1)
    kind = rng.choice("++-**///%%%<>")
    if kind in "/%":
        right = rng.choice([2, 3, 4, 8, 12, -2, W, N, W * 2, W * N, W - 2])
        rights = [sizes.evaluate(right, point) for point in POINTS]
    else:
        right, rights = random_expression(rng, rng.randrange(depth))
    if kind in "<>":
        ours, plain = (sizes.minimum, min) if kind == "<" else (sizes.maximum, max)
    else:
        ours = plain = lambda a, b: eval(f"a {kind.replace('/', '//')} b")
    return ours(left, right), list(map(plain, lefts, rights))


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(250):
        expression, expected = random_expression(rng, rng.randint(1, 4))
        assert [sizes.evaluate(expression, point) for point in POINTS] == expected, expression
        assert sizes.lowest(expression) <= min(expected) and max(expected) <= sizes.highest(expression)
        other, others = random_expression(rng, 1)
        if sizes.known_le(expression, other):
            assert all(a <= b for a, b in zip(expected, others, strict=True))


def test_flat_indices_come_apart_at_open_sizes():
    flat = ROW * W + COLUMN
    assert (flat // W, flat % W) == (ROW, COLUMN)
    assert (flat * 8 + 3) // (W * 8) == ROW
    assert N * (W - 2) * 6 // (W - 2) == N * 6


def test_halving_twice_is_one_division():
    height = sizes.symbol("h", 32, 224, 1024)
    assert sizes.ceil_div(sizes.ceil_div(height, 2), 2) == (height + 3) // 4
