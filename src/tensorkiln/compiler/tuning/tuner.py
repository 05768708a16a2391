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

from tensorkiln.compiler.kernels.code import FIRST_OVERLAPPING_ARCH, Draft
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.tuning import trials
from tensorkiln.compiler.tuning.timing_cache import Times, TimingCache
from tensorkiln.errors import Error, ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.program import Kernel
from tensorkiln.runtime.workers import Pool, Worker, shared_pool

log = logging.getLogger(__name__)

_TOOLCHAIN, _TIMER = "tensorkiln.compiler.tuning.toolchain", "tensorkiln.compiler.tuning.timer"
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


class Tuner:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._is_timing = options.gpu is not None and options.effort > 0
        self._cache = TimingCache(options.timing_cache if options.gpu is not None else None)
        self._timer = Worker()

    def __enter__(self) -> Tuner:
        if not self._options.target.emulated:
            _in_background(shared_pool(), f"{_TOOLCHAIN}:start")
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.close()
        self._cache.save()

    def choose(self, templates: Sequence[Template[Any]], weight_bytes: int) -> dict[Template[Any], Choice]:
        contests: dict[str, _Contest] = {}
        entered = {template: self._enter(template) for template in templates}
        for own in entered.values():
            contests.setdefault(own.key, own)
        if self._is_timing:
            self._time([contest for contest in contests.values() if self._is_open(contest)], weight_bytes)
        self._settle(list(contests.values()))
        choices = {}
        for template, own in entered.items():
            contest = contests[own.key]
            choices[template] = Choice(contest.winner, own.draft(contest.winner), contest.kernels[contest.winner])
        return choices

    def _enter(self, template: Template[Any]) -> _Contest:
        contest = _Contest("", template, {str(tactic): tactic for tactic in template.tactics()})
        draft = contest.draft(next(iter(contest.tactics)))
        shapes = [
            [(sizes.typical(size), sizes.lowest(size), sizes.highest(size)) for size in part]
            for part in (draft.grid, template.group.domain)
        ]
        symbols = [sizes.typical(size) for size in draft.arguments if isinstance(size, sizes.Expr)]
        identity = (
            draft.source,
            draft.parameters,
            shapes,
            symbols,
            list(contest.tactics),
            self._options.target,
            _TRITON,
        )
        contest.key = xxhash.xxh3_128_hexdigest(repr(identity).encode())
        return contest

    def _is_open(self, contest: _Contest) -> bool:
        return len(contest.tactics) > 1 and not self._cache.get(contest.key)

    def _time(self, contests: list[_Contest], weight_bytes: int) -> None:
        if not contests:
            return
        _in_background(self._timer, f"{_TIMER}:start", self._options.gpu)
        self._compile([(contest, name) for contest in contests for name in contest.tactics], "Compiling tactics")
        # Weights that overflow L2 come from memory on every run, and the best tactics differ for that.
        cold = weight_bytes > self._options.target.l2_bytes // 2
        for done, contest in enumerate(contests):
            self._options.progress("Timing tactics", done, len(contests))
            times: Times = dict.fromkeys(contest.tactics)
            names = [name for name in contest.tactics if name in contest.kernels]
            if names:
                trial = trials.prepare([(contest.drafts[name], contest.kernels[name]) for name in names], cold)
                times.update(
                    zip(names, self._timer.call(f"{_TIMER}:time_trial", self._options.gpu, trial), strict=True)
                )
                self._cache.put(contest.key, times)
            for name in names:
                if times[name] is None:
                    log.warning(
                        "The tactic %s of %s disagrees with the others, and is not used.", name, _place(contest)
                    )
            log.debug("Times in us of %s %s: %s", _place(contest), list(contest.template.group.domain), times)
        self._options.progress("Timing tactics", len(contests), len(contests))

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
        target = self._options.target
        # A generator, so that workers compile the first drafts while later ones are being written.
        jobs = (
            (as_kernel(contest.draft(name), target.arch), contest.draft(name).stages, target)
            for contest, name in wanted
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
