"""Chooses tactics by the time of the whole graph.

A small kernel that is timed by itself has its weights in L2, and overlaps only with itself. In the graph, its shared
memory also decides how soon its neighbours can start.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.tuning.contest import Choice, Contest
from tensorkiln.compiler.tuning.timing_cache import Times

Choices = Mapping[Template[Any], Choice]  # in running order

_MOST_MICROSECONDS = 1500  # in longer graphs, kernels overlap little, and heat moves the times more than tactics do
_LEAST_SHARE = 0.04  # of the graph's time
_MOST_RIVALS, _SLOWEST_RIVAL = 4, 1.4
_LEAST_GAIN = 0.003  # less is noise


def find_rivals(graph: Sequence[Contest], times_of: Callable[[str], Times]) -> dict[Contest, list[str]]:
    """The tactics worth trying in place of each winner, for the contests that take the most time first."""
    times = {contest: {name: us for name, us in times_of(contest.key).items() if us} for contest in graph}
    spent = {contest: count * min(times[contest].values(), default=0) for contest, count in Counter(graph).items()}
    total, rivals = sum(spent.values()), {}
    for contest in sorted(spent, key=lambda contest: -spent[contest]):
        best, own = min(times[contest].values(), default=0), times[contest]
        close = [name for name in sorted(own, key=own.__getitem__) if own[name] <= _SLOWEST_RIVAL * best]
        if len(close) > 1 and len(graph) > 1 and _LEAST_SHARE * total <= spent[contest] <= total <= _MOST_MICROSECONDS:
            rivals[contest] = close[1 : 1 + _MOST_RIVALS]
    return rivals


def improve(
    choices: Choices, changes: Mapping[Contest, list[Choices]], time: Callable[[list[Choices]], list[float]]
) -> dict[Contest, tuple[str, float]]:
    """Each contest's tactic, and the graph's microseconds with it. Each is tried beside the best found so far."""
    result = {}
    for contest, own in changes.items():
        candidates = [choices, *({**choices, **change} for change in own)]
        times = time(candidates)
        best = min(range(len(times)), key=lambda place: times[place] * (1 + _LEAST_GAIN * (place > 0)))
        choices = candidates[best]
        result[contest] = choices[next(iter(own[0]))].tactic, times[best]
    return result
