"""Kernels that differ a little in one size, as in a dense block. A leader's times tell what suits its followers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln.compiler.graph.primitives import Reduce
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.matmul_tactics import Tiling
from tensorkiln.compiler.kernels.pointwise import Pointwise
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.tuning.timing_cache import Times
from tensorkiln.plan import sizes

_LEAST_MEMBERS = 4  # with fewer there is little to save
_LEAST_SHARE = 0.4  # of a model's kernels. Below it, the time saved is not worth a chance of slower ones.
_MOST_UNKNOWN = 2  # tactics of a follower that are timed because its leader has none like them
_WIDEST_SPAN = 2.5  # of a family's sizes, the largest over the least


def find_leaders(templates: Sequence[Template[Any]]) -> dict[Template[Any], Template[Any]]:
    """For each that need not have all of its tactics timed, the one that stands for it."""
    leaders: dict[Template[Any], Template[Any]] = {}
    for family in _families(templates):
        counts = Counter(tile for member in family for tile in _tiles(member))
        central = [family[place] for place in sorted(range(len(family)), key=lambda x: abs(x - len(family) // 2))]
        leader = max(central, key=lambda member: sum(counts[tile] for tile in _tiles(member)))
        leaders |= {member: leader for member in family if member is not leader}
    return leaders if len(leaders) >= _LEAST_SHARE * len(templates) else {}


def shortlist(template: Template[Any], leader: Template[Any], times: Times, checked: bool) -> list[str]:
    """The best tactic by the leader's times, the likeliest that those say nothing of, and one to check them against."""
    timed = sorted(((us, name) for name, us in times.items() if us), reverse=True)
    by_tile = {_tile(leader.tactics_by_name[name]): us for us, name in timed}
    tactics = template.tactics_by_name
    guesses = {name: times.get(name) or by_tile.get(_tile(tactic)) for name, tactic in tactics.items()}
    ranked = sorted((name for name in tactics if guesses[name]), key=lambda name: guesses[name] or 0)
    if len(ranked) < 2:
        return list(tactics)
    chosen = ranked[:1] + [name for name in tactics if not guesses[name]][:_MOST_UNKNOWN]
    # Tactics of one kind could share a fault, so the check is against the plainest kind.
    plainest = type(next(iter(tactics.values())))
    checks = [name for name in (*ranked, *tactics) if name != ranked[0] and type(tactics[name]) is plainest]
    if checked:
        chosen += checks[:1] or ranked[1:2]
    return [name for name in tactics if name in chosen]


def _families(templates: Sequence[Template[Any]]) -> Iterator[list[Template[Any]]]:
    kinds: dict[Hashable, dict[Template[Any], int]] = defaultdict(dict)
    for template in templates:
        if described := _kind_and_size(template):
            kinds[described[0]][template] = described[1]
    for size_of in kinds.values():
        runs: list[list[Template[Any]]] = []
        for template in sorted(size_of, key=size_of.__getitem__):
            if not runs or size_of[template] > _WIDEST_SPAN * size_of[runs[-1][0]]:
                runs.append([])
            runs[-1].append(template)
        yield from (run for run in runs if len(run) >= _LEAST_MEMBERS)


def _kind_and_size(template: Template[Any]) -> tuple[Hashable, int] | None:
    """Products may differ in depth, which leaves their grids alone, and elementwise kernels in length."""
    members = (member for part in template.parts for member in part.group.live)
    work = type(template), *((type(x.op), getattr(x.op, "function", None), x.dtype) for x in members)
    if isinstance(template, Product):
        problem = template.problem()
        return (work, len(problem.depths), replace(problem, depths=())), sizes.typical(problem.depth)
    if isinstance(template, Pointwise) and not isinstance(template.group.root.op, Reduce):
        return (work, *template.tactics_by_name), sizes.typical(sizes.product(template.group.domain))
    return None


def _tiles(template: Template[Any]) -> set[Hashable]:
    return set(map(_tile, template.tactics_by_name.values()))


def _tile(tactic: Hashable) -> Hashable:
    """A tactic without what follows from a product's depth."""
    return replace(tactic, k=0, stages=0) if isinstance(tactic, Tiling) else tactic
