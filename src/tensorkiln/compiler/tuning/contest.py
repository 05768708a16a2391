"""A kernel's tactics, what has become of each, and the key that their times are kept under."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from tensorkiln.compiler.kernels.code import Draft
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.plan import sizes
from tensorkiln.plan.program import Kernel, Pointer, Target

_TRITON = version("triton")
# Generated source only imports these, but its speed and its values depend on them.
_HELPER_FILES = sorted(Path(__file__).parents[1].glob("kernels/device/*.py"))
_HELPERS = xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in _HELPER_FILES))


@dataclass(frozen=True)
class Choice:
    tactic: str
    draft: Draft
    kernel: Kernel


@dataclass(eq=False)
class Contest:
    """The tactics of all templates that would generate the same kernel."""

    key: str
    template: Template[Any]
    tactics: dict[str, Any]  # by name, the likeliest first
    drafts: dict[str, Draft] = field(default_factory=dict)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    preferred: str = ""  # by the time of the whole graph
    winner: str = ""

    def draft(self, name: str) -> Draft:
        if name not in self.drafts:
            self.drafts[name] = self.template.draft(self.tactics[name])
        return self.drafts[name]

    def first_draft(self) -> Draft:
        return self.draft(next(iter(self.tactics)))

    def has_no_others(self, names: list[str]) -> bool:
        """Whether all other tactics have failed to compile."""
        return {*names, *self.failures} == set(self.tactics)

    @property
    def place(self) -> str:
        origins = [name for member in self.template.group.live for name in member.origins]
        return f"node {origins[0]!r}" if origins else "a copy"


def contest_of(template: Template[Any], target: Target) -> Contest:
    contest = Contest("", template, template.tactics_by_name)
    draft = contest.first_draft()
    extents = (*draft.grid, *template.group.domain, *(x for x in draft.arguments if isinstance(x, sizes.Expr)))
    identity = (
        draft.source,
        draft.parameters,
        draft.warps,
        [(sizes.typical(size), sizes.lowest(size), sizes.highest(size)) for size in extents],
        [x.buffer.space == "arena" for x in draft.arguments if isinstance(x, Pointer)],  # those may get maps
        list(contest.tactics),
        target,
        _TRITON,
        _HELPERS,
    )
    contest.key = digest(identity)
    return contest


def digest(identity: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(identity).encode())
