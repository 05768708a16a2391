"""Chooses tactics by the time of the whole graph.

A small kernel that is timed by itself has its weights in L2, and overlaps only with itself. In the graph, its shared
memory also decides how soon its neighbours can start.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.compiler.directions import with_directions
from tensorkiln.compiler.kernels.code import Draft
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.prefetching import with_prefetches
from tensorkiln.compiler.tuning import trials
from tensorkiln.compiler.tuning.contest import Choice, Contest, digest
from tensorkiln.compiler.tuning.timing_cache import Times
from tensorkiln.compiler.tuning.tuner import Tuner
from tensorkiln.plan.program import Kernel

log = logging.getLogger(__name__)

Graph = Sequence[Template[Any]]  # in running order
Choices = Mapping[Template[Any], Choice]

_MOST_MICROSECONDS = 1500  # in longer graphs kernels overlap little, and heat moves the times more than tactics do
_LEAST_SHARE = 0.04  # of the graph's time
_MOST_RIVALS, _SLOWEST_RIVAL = 4, 1.4
_LEAST_GAIN = 0.003  # less is noise


def rehearse(graphs: Sequence[Graph], tuner: Tuner) -> None:
    """Sets the preferred tactic of the contests that take much of a small graph's time."""
    timed = ([template for template in graph if template.is_timed] for graph in graphs)
    by_key = {digest([tuner.contest_for(template).key for template in graph]): graph for graph in timed}
    if unknown := {key: graph for key, graph in by_key.items() if len(graph) > 1 and not tuner.cache.get(key)}:
        choices = tuner.choose([template for graph in unknown.values() for template in graph])
        for key, graph in unknown.items():
            if outcome := _improve({template: choices[template] for template in graph}, tuner):
                tuner.cache.put(key, outcome)
    for key, graph in by_key.items():
        preferred = dict(entry.split(" ", 1) for entry in tuner.cache.get(key))
        for contest in map(tuner.contest_for, graph):
            contest.preferred = preferred.get(contest.key, contest.preferred)


def _improve(choices: Choices, tuner: Tuner) -> Times:
    """Tries each contest's rivals beside the best found so far. Gives the graph's times by contest key and tactic."""
    rivals = _rivals([tuner.contest_for(template) for template in choices], tuner)
    tuner.compile_tactics(rivals)
    outcome: Times = {}
    for contest, names in rivals.items():
        own = [template for template in choices if tuner.contest_for(template) is contest]
        changes = ({x: choice for x in own if (choice := tuner.choice_of(x, name))} for name in names)
        candidates = [choices, *({**choices, **change} for change in changes if len(change) == len(own))]
        job = trials.prepare_graphs([_in_sequence(candidate) for candidate in candidates])
        times = tuner.ask_timer("time_rehearsal", job, "The whole graph")
        if times is None:
            return {}
        tried = [candidate[own[0]].tactic for candidate in candidates]
        log.debug(
            "Times in us of the whole graph, by the tactic of %s: %s", contest.place, [*zip(tried, times, strict=True)]
        )
        best = min(range(len(times)), key=lambda place: times[place] * (1 + _LEAST_GAIN * (place > 0)))
        choices = candidates[best]
        outcome[f"{contest.key} {tried[best]}"] = round(times[best], 3)
    return outcome


def _rivals(graph: Sequence[Contest], tuner: Tuner) -> dict[Contest, list[str]]:
    """The tactics worth trying in place of each winner, for the contests that take the most time first."""
    times = {contest: {name: us for name, us in tuner.cache.get(contest.key).items() if us} for contest in graph}
    spent = {contest: count * min(times[contest].values(), default=0) for contest, count in Counter(graph).items()}
    total, rivals = sum(spent.values()), {}
    for contest in sorted(spent, key=lambda contest: -spent[contest]) if total <= _MOST_MICROSECONDS else ():
        own = times[contest]
        others = [name for name in sorted(own, key=own.__getitem__) if name != contest.winner]
        close = [name for name in others if own[name] <= _SLOWEST_RIVAL * min(own.values())]
        if close and spent[contest] >= _LEAST_SHARE * total:
            rivals[contest] = close[:_MOST_RIVALS]
    return rivals


def _in_sequence(choices: Choices) -> list[tuple[Draft, Kernel]]:
    drafts = with_directions({template: choice.draft for template, choice in choices.items()})
    drafts = with_prefetches(drafts, next(iter(choices)).options.target)
    return [(draft, choices[template].kernel) for template, draft in drafts.items()]
