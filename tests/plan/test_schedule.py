import random

import pytest

from tensorkiln.errors import InputError
from tensorkiln.plan.program import Buffer, If, Launch, Loop, ReadSize, Require, SetSize
from tensorkiln.plan.schedule import at_most, follow, foresee, schedule, without_launches
from tensorkiln.plan.sizes import symbol

N, M, FOUND = (symbol(name, 0, 1, 100) for name in ("n", "m", "found"))
READ = ReadSize("found", Buffer("arena", 0, 8), 0, 100, "the count")


def launch(size):
    return Launch(0, (size, 1, 1), ())


def runs(*steps):
    sizes = {"n": 2}
    return [(len(run.launches), run.steady, sizes.get("m")) for run in follow(schedule(steps), sizes, lambda _: 5)]


def test_only_a_change_of_a_size_in_use_splits_a_run():
    assert runs(launch(N), Require(N, 2, ""), SetSize("m", N + 1), launch(M)) == [(2, True, 3)]
    assert runs(SetSize("m", N), launch(M), SetSize("m", M * 2), launch(M)) == [(1, True, 2), (1, True, 4)]


def test_runs_on_changing_sizes_are_not_steady():
    assert runs(launch(N), READ, SetSize("m", FOUND), launch(M)) == [(1, True, None), (1, False, 5)]
    for size, steady in ((M, False), (N, True)):
        loop = Loop(M, (launch(size), SetSize("m", M - 1)))
        assert [run[1] for run in runs(SetSize("m", N), loop)] == [steady, steady]


def test_foresight_checks_only_what_is_sure_to_run():
    failing = Require(N, 3, "{left} is not {right}")
    assert foresee((If(N - 2, (failing,), ()),), {"n": 2})
    sizes = {"n": 2}
    assert not foresee((SetSize("m", N), READ, If(FOUND, (failing, SetSize("m", 0)), ())), sizes)
    assert sizes == {"n": 2} and at_most(N * M, sizes) == 200
    with pytest.raises(InputError, match="2 is not 3"):
        foresee((READ, failing), sizes)


def random_steps(rng, depth):
    def size():
        return rng.choice([N, N - 2, N, N - 2, M, FOUND, 0])

    kinds = [lambda: launch(size())] * 4 + [lambda: READ, lambda: SetSize("m", size()), lambda: Require(size(), 2, "")]
    if depth:
        kinds += [lambda: If(size(), random_steps(rng, depth - 1), random_steps(rng, depth - 1))] * 4
        kinds += [lambda: Loop(size(), random_steps(rng, depth - 1))]
    return tuple(rng.choice(kinds)() for _ in range(rng.randrange(3)))


def test_foresight_needs_no_launches():
    def outcome(steps, sizes):
        try:
            return foresee(steps, sizes), sizes
        except InputError:
            return "refused"

    rng = random.Random(0)
    for steps in (random_steps(rng, 3) for _ in range(2000)):
        for n in (2, 3):
            assert outcome(without_launches(steps, {"n"}), {"n": n}) == outcome(steps, {"n": n})
    assert without_launches((If(N, (launch(N),), (If(N - 2, (launch(N),), ()),)),), {"n"}) == ()
