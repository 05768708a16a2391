"""Chooses each kernel's tactic: by timing on the GPU, from the timing cache, or by rule."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import xxhash

from tensorkiln.compiler.kernels.code import Draft
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.tuning import trials
from tensorkiln.compiler.tuning.timing_cache import Times, TimingCache
from tensorkiln.errors import DeviceError, Error, ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.program import Kernel, Pointer
from tensorkiln.plan.targets import FIRST_OVERLAPPING_ARCH
from tensorkiln.runtime.workers import Pool, Worker, shared_pool

log = logging.getLogger(__name__)

_TOOLCHAIN, _TIMER = "tensorkiln.compiler.tuning.toolchain", "tensorkiln.compiler.tuning.timer"
_NODES_PER_WORKER = 8
_TRITON = version("triton")


@dataclass(frozen=True)
class Choice:
    tactic: str
    draft: Draft
    kernel: Kernel


@dataclass
class _Contest:
    """The tactics of all templates that would generate the same kernel."""

    key: str
    template: Template[Any]
    tactics: dict[str, Any]  # by name, the likeliest first
    drafts: dict[str, Draft] = field(default_factory=dict)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    winner: str = ""

    def draft(self, name: str) -> Draft:
        if name not in self.drafts:
            self.drafts[name] = self.template.draft(self.tactics[name])
        return self.drafts[name]

    def first_draft(self) -> Draft:
        return self.draft(next(iter(self.tactics)))


class Tuner:
    def __init__(self, options: Options, nodes: int) -> None:
        self._options = options
        self._early_workers = min(shared_pool().size, nodes // _NODES_PER_WORKER + 1)
        self._cache = TimingCache(options.timing_cache if options.gpu is not None else None)
        self._timer = Worker()
        self._entered: dict[Template[Any], _Contest] = {}
        self._contests: dict[str, _Contest] = {}  # the first with each key

    def __enter__(self) -> Tuner:
        for _ in range(0 if self._options.target.emulated else self._early_workers):
            _in_background(shared_pool(), f"{_TOOLCHAIN}:start")
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.close()
        self._cache.save()

    @property
    def is_timing(self) -> bool:
        return self._options.gpu is not None and self._options.effort > 0

    def first_draft(self, template: Template[Any]) -> Draft:
        return self._enter(template).first_draft()

    def measure(self, templates: Sequence[Template[Any]]) -> dict[Template[Any], float]:
        """The microseconds of each one's best tactic, for those that can be timed."""
        self._time(
            [
                contest
                for contest in self._shared(templates)
                if contest.template.is_timed and not self._cache.get(contest.key)
            ]
        )
        times = {
            template: [us for us in self._cache.get(self._enter(template).key).values() if us] for template in templates
        }
        return {template: min(each) for template, each in times.items() if each}

    def choose(self, templates: Sequence[Template[Any]]) -> dict[Template[Any], Choice]:
        self._settle(self._shared(templates))
        choices = {}
        for template in templates:
            own = self._enter(template)
            contest = self._contests[own.key]
            if own.draft(contest.winner).source != contest.draft(contest.winner).source:  # the key has only the first
                self._settle([contest := own])
            choices[template] = Choice(contest.winner, own.draft(contest.winner), contest.kernels[contest.winner])
        return choices

    def _shared(self, templates: Sequence[Template[Any]]) -> list[_Contest]:
        return [self._contests[key] for key in dict.fromkeys(self._enter(template).key for template in templates)]

    def _enter(self, template: Template[Any]) -> _Contest:
        if template not in self._entered:
            contest = self._entered[template] = _Contest("", template, template.tactics_by_name)
            draft = contest.first_draft()
            extents = (*draft.grid, *template.group.domain, *(x for x in draft.arguments if isinstance(x, sizes.Expr)))
            shapes = [(sizes.typical(size), sizes.lowest(size), sizes.highest(size)) for size in extents]
            identity = (
                draft.source,
                draft.parameters,
                draft.warps,
                shapes,
                [x.buffer.space == "arena" for x in draft.arguments if isinstance(x, Pointer)],  # those may get maps
                list(contest.tactics),
                self._options.target,
                _TRITON,
            )
            contest.key = xxhash.xxh3_128_hexdigest(repr(identity).encode())
            self._contests.setdefault(contest.key, contest)
        return self._entered[template]

    def _time(self, contests: list[_Contest]) -> None:
        if not contests:
            return
        _in_background(self._timer, f"{_TIMER}:start", self._options.gpu)
        # Merged kernels take the longest to compile, so they start first.
        contests = sorted(contests, key=lambda contest: -len(contest.template.parts))
        self._compile([(contest, name) for contest in contests for name in contest.tactics], "Compiling tactics")
        for done, contest in enumerate(contests, 1):
            if names := [name for name in contest.tactics if name in contest.kernels]:
                self._race(contest, names)
            self._options.progress("Timing tactics", done, len(contests))

    def _race(self, contest: _Contest, names: list[str]) -> None:
        trial = trials.prepare([(contest.drafts[name], contest.kernels[name]) for name in names])
        try:
            measured = self._timer.call(f"{_TIMER}:time_trial", self._options.gpu, trial)
        except DeviceError as error:
            log.warning("The tactics of %s can't be timed, so one is chosen by rule: %s", _place(contest), error)
            self._timer.close()
            return
        times: Times = dict.fromkeys(contest.tactics) | dict(zip(names, measured, strict=True))
        self._cache.put(contest.key, times)
        for name in names:
            if times[name] is None:
                log.warning("The tactic %s of %s disagrees with the others, and is not used.", name, _place(contest))
        log.debug("Times in us of %s %s: %s", _place(contest), list(contest.template.group.domain), times)

    def _settle(self, contests: list[_Contest]) -> None:
        """Each contest gets the best of its tactics that compiles."""
        while contests:
            for contest in contests:
                times = self._cache.get(contest.key)
                usable = [
                    name for name in contest.tactics if name not in contest.failures and times.get(name, 0) is not None
                ]
                if not usable:
                    reason = next(iter(contest.failures.values()), "its tactics disagree")
                    raise ModelError(f"No kernel could be made for {_place(contest)}: {reason}")
                contest.winner = min(usable, key=lambda name: times.get(name) or float("inf"))
            self._compile(
                [(contest, contest.winner) for contest in contests if contest.winner not in contest.kernels],
                "Compiling",
            )
            contests = [contest for contest in contests if contest.winner not in contest.kernels]

    def _compile(self, wanted: list[tuple[_Contest, str]], stage: str) -> None:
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
                log.debug("The tactic %s of %s is not used: %s", name, _place(contest), result)
            self._options.progress(stage, done, len(wanted))


def as_kernel(draft: Draft, arch: int) -> Kernel:
    if draft.compiled:
        return draft.compiled
    return Kernel(draft.name, draft.parameters, draft.warps, draft.source, overlaps=arch >= FIRST_OVERLAPPING_ARCH)


def _place(contest: _Contest) -> str:
    origins = [name for member in contest.template.group.live for name in member.origins]
    return f"node {origins[0]!r}" if origins else "a copy"


def _in_background(worker: Worker | Pool, function: str, *arguments: Any) -> None:
    def call() -> None:
        with suppress(Error):  # the first real job will report it
            worker.call(function, *arguments)

    threading.Thread(target=call, daemon=True).start()
