import itertools
import random

import pytest

from tensorkiln.plan.order import dependencies, random_order
from tensorkiln.plan.program import Buffer, Launch, Pointer


def launch(**accesses):
    return Launch(0, (1, 1, 1), tuple(Pointer(buffer, access) for access, buffer in accesses.items()))


def arena(number, offset, nbytes=16):
    return Buffer("arena", number, nbytes, offset, nbytes)


def conflict(first, second):
    for a, b in itertools.product(first.arguments, second.arguments):
        start = max(a.buffer.offset, b.buffer.offset)
        overlap = start < min(a.buffer.offset + a.buffer.capacity, b.buffer.offset + b.buffer.capacity)
        harmless = a.access == b.access == "read" or (a == b and a.access == "fill")
        if overlap and not harmless:
            return True
    return False


@pytest.mark.parametrize("seed", range(40))
def test_conflicts_are_ordered_and_no_edge_is_implied(seed):
    generator = random.Random(seed)
    buffers = [arena(number, generator.randrange(12) * 16, generator.randint(1, 4) * 16) for number in range(6)]
    accesses = ["read", "write", "fill", "update"]
    launches = [
        launch(**{access: generator.choice(buffers) for access in generator.choices(accesses, [4, 1, 4, 1], k=2)})
        for _ in range(40)
    ]
    edges = dependencies(launches)
    ancestors = []
    for later, direct in enumerate(edges):
        implied = set().union(*(ancestors[earlier] for earlier in direct))
        assert implied.isdisjoint(direct)
        ancestors.append(implied | set(direct))
        assert {earlier for earlier in range(later) if conflict(launches[earlier], launches[later])} <= ancestors[-1]
    order = random_order(edges, generator)
    assert sorted(order) == list(range(40))
    assert all(ancestors[place] <= set(order[:turn]) for turn, place in enumerate(order))


def test_readers_and_fillers_run_side_by_side():
    source, joined, status = arena(0, 0), arena(1, 16), Buffer("status", 0, 4)
    branch = launch(read=source, fill=joined, write=status)
    edges = dependencies([launch(write=source), branch, branch, launch(read=joined, write=Buffer("output", 0, 4))])
    assert edges == [[], [0], [0], [1, 2]]
    assert {tuple(random_order(edges, random.Random(seed))) for seed in range(20)} == {(0, 1, 2, 3), (0, 2, 1, 3)}
