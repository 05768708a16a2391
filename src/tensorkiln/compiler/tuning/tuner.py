"""Chooses each kernel's tactic: by timing on the GPU, from the timing cache, or by rule."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tensorkiln.compiler.kernels.code import Draft
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.tuning import trials
from tensorkiln.compiler.tuning.contest import Choice, Contest, contest_of
from tensorkiln.compiler.tuning.families import find_leaders, shortlist
from tensorkiln.compiler.tuning.timing_cache import Times, TimingCache
from tensorkiln.errors import DeviceError, Error, ModelError
from tensorkiln.plan.program import Kernel, Target
from tensorkiln.plan.targets import FIRST_OVERLAPPING_ARCH
from tensorkiln.runtime.workers import Pool, Worker, shared_pool

log = logging.getLogger(__name__)

_TOOLCHAIN, _TIMER = "tensorkiln.compiler.tuning.toolchain", "tensorkiln.compiler.tuning.timer"
_NODES_PER_WORKER = 8
_EFFORT_FOR_ALL = 3  # from which no kernel goes by the times of a similar one


def start_compilers(target: Target, nodes: int) -> None:
    """They take seconds to get ready, which calibration and the graph's passes hide."""
    for _ in range(0 if target.emulated else min(shared_pool().size, nodes // _NODES_PER_WORKER + 1)):
        _in_background(shared_pool(), f"{_TOOLCHAIN}:start")


class Tuner:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.cache = TimingCache(options.timing_cache if options.gpu is not None else None)
        self._timer = Worker()
        self._entered: dict[Template[Any], Contest] = {}
        self._contests: dict[str, Contest] = {}  # the first with each key
        self._leaders: dict[Template[Any], Template[Any]] = {}

    def __enter__(self) -> Tuner:
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.close()
        self.cache.save()

    @property
    def is_timing(self) -> bool:
        return self._options.gpu is not None and self._options.effort > 0

    def first_draft(self, template: Template[Any]) -> Draft:
        return self._enter(template).first_draft()

    def measure(self, templates: Sequence[Template[Any]]) -> dict[Template[Any], float]:
        """The microseconds of each one's best tactic, for those that can be timed."""
        contests = [contest for contest in self._shared(templates) if contest.template.is_timed]
        if self._options.effort < _EFFORT_FOR_ALL:
            self._leaders = find_leaders([contest.template for contest in contests])
        untimed = [contest for contest in contests if not self.cache.get(contest.key)]
        self._time({x: list(x.tactics) for x in untimed if x.template not in self._leaders})
        # Merging drops many kernels, so a follower's check waits until it is chosen.
        previews = [_preview(x) for x in untimed if x.template in self._leaders]
        self._time_followers(previews, checked=False)
        times = {}
        for template in templates:
            contest = self._enter(template)
            each = self.cache.get(_preview(contest).key) or self.cache.get(contest.key)
            if best := min(filter(None, each.values()), default=None):
                times[template] = best
        return times

    def choose(self, templates: Sequence[Template[Any]]) -> dict[Template[Any], Choice]:
        contests = self._shared(templates)
        self._time_followers([x for x in contests if x.template in self._leaders], checked=True)
        self._settle(contests)
        choices = {}
        for template in templates:
            own = self._enter(template)
            contest = self._contests[own.key]
            if own.draft(contest.winner).source != contest.draft(contest.winner).source:  # the key has only the first
                self._settle([contest := own])
            choices[template] = Choice(contest.winner, own.draft(contest.winner), contest.kernels[contest.winner])
        return choices

    def contest_for(self, template: Template[Any]) -> Contest:
        return self._contests[self._enter(template).key]

    def choice_of(self, template: Template[Any], name: str) -> Choice | None:
        """If that tactic has compiled, and its kernel serves this template too."""
        draft, contest = self._enter(template).draft(name), self.contest_for(template)
        is_usable = name in contest.kernels and draft.source == contest.draft(name).source
        return Choice(name, draft, contest.kernels[name]) if is_usable else None

    def compile_tactics(self, names: Mapping[Contest, list[str]]) -> None:
        wanted = [(x, name) for x, own in names.items() for name in own if name not in (*x.kernels, *x.failures)]
        self._compile(wanted, "Compiling tactics")

    def ask_timer(self, function: str, job: object, what: str) -> Any:
        """None if the GPU fails at it."""
        try:
            return self._timer.call(f"{_TIMER}:{function}", self._options.gpu, job)
        except DeviceError as error:
            log.warning("%s can't be timed, so tactics are chosen without that: %s", what, error)
            self._timer.close()
            return None

    def _shared(self, templates: Sequence[Template[Any]]) -> list[Contest]:
        return list(dict.fromkeys(map(self.contest_for, templates)))

    def _enter(self, template: Template[Any]) -> Contest:
        if template not in self._entered:
            contest = self._entered[template] = contest_of(template, self._options.target)
            self._contests.setdefault(contest.key, contest)
        return self._entered[template]

    def _time_followers(self, contests: list[Contest], checked: bool) -> None:
        entrants = {}
        for contest in (x for x in contests if not self.cache.get(x.key)):
            leader = self._enter(self._leaders[contest.template])
            entrants[contest] = shortlist(contest.template, leader.template, self.cache.get(leader.key), checked)
        self._time(entrants)
        undecided = [x for x, names in entrants.items() if not self.cache.get(x.key) and len(names) < len(x.tactics)]
        self._time({x: list(x.tactics) for x in undecided})

    def _time(self, entrants: dict[Contest, list[str]]) -> None:
        if not entrants:
            return
        _in_background(self._timer, f"{_TIMER}:start", self._options.gpu)
        # Merged kernels take the longest to compile, so they start first.
        contests = sorted(entrants, key=lambda contest: -len(contest.template.parts))
        self.compile_tactics({contest: entrants[contest] for contest in contests})
        for done, contest in enumerate(contests, 1):
            names = [name for name in entrants[contest] if name in contest.kernels]
            if names and (names == entrants[contest] or contest.has_no_others(names)):
                self._race(contest, names)
            self._options.progress("Timing tactics", done, len(contests))

    def _race(self, contest: Contest, names: list[str]) -> None:
        trial = trials.prepare([(contest.drafts[name], contest.kernels[name]) for name in names])
        measured = self.ask_timer("time_trial", trial, f"The kernel of {contest.place}")
        if measured is None:
            return
        if None in measured and not contest.has_no_others(names):  # a few can't tell which of them is wrong
            return
        times: Times = dict.fromkeys(contest.tactics) | dict(zip(names, measured, strict=True))
        self.cache.put(contest.key, times)
        for name in names:
            if times[name] is None:
                log.warning("The tactic %s of %s disagrees with the others, and is not used.", name, contest.place)
        log.debug("Times in us of %s %s: %s", contest.place, list(contest.template.group.domain), times)

    def _settle(self, contests: list[Contest]) -> None:
        """Each contest gets the best of its tactics that compiles."""
        while contests:
            for contest in contests:
                times = self.cache.get(contest.key)
                usable = [
                    name for name in contest.tactics if name not in contest.failures and times.get(name, 0) is not None
                ]
                if not usable:
                    reason = next(iter(contest.failures.values()), "its tactics disagree")
                    raise ModelError(f"No kernel could be made for {contest.place}: {reason}")
                fastest = min(usable, key=lambda name: times.get(name) or float("inf"))
                contest.winner = contest.preferred if contest.preferred in usable else fastest
            self._compile(
                [(contest, contest.winner) for contest in contests if contest.winner not in contest.kernels],
                "Compiling",
            )
            contests = [contest for contest in contests if contest.winner not in contest.kernels]

    def _compile(self, wanted: list[tuple[Contest, str]], stage: str) -> None:
        target, is_secret = self._options.target, self._options.is_secret
        # A generator, so that workers compile the first drafts while later ones are being written.
        drafts = (contest.draft(name) for contest, name in wanted)
        jobs = (
            (as_kernel(draft, target.arch), draft.stages, target, draft.most_registers, is_secret) for draft in drafts
        )
        results = (
            enumerate(job[0] for job in jobs)
            if target.emulated
            else shared_pool().map_unordered(f"{_TOOLCHAIN}:build", jobs)
        )
        for done, (place, result) in enumerate(results, 1):
            contest, name = wanted[place]
            if isinstance(result, Kernel):
                contest.kernels[name] = result
            else:
                contest.failures[name] = result
                log.debug("The tactic %s of %s is not used: %s", name, contest.place, result)
            self._options.progress(stage, done, len(wanted))


def as_kernel(draft: Draft, arch: int) -> Kernel:
    if draft.compiled:
        return draft.compiled
    return Kernel(draft.name, draft.parameters, draft.warps, draft.source, overlaps=arch >= FIRST_OVERLAPPING_ARCH)


def _preview(contest: Contest) -> Contest:
    """With the same kernels. Its times are unchecked, so they are kept apart, and serve only to choose merges."""
    return replace(contest, key=f"{contest.key} preview")


def _in_background(worker: Worker | Pool, function: str, *arguments: Any) -> None:
    def call() -> None:
        with suppress(Error):  # the first real job will report it
            worker.call(function, *arguments)

    threading.Thread(target=call, daemon=True).start()
