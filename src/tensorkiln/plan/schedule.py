"""Follows a program's steps: the part of running a plan that is the same on every device."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

from tensorkiln.errors import InputError
from tensorkiln.plan.program import Buffer, If, Launch, Loop, Pointer, ReadSize, Require, SetSize, Step, TensorMap, walk
from tensorkiln.plan.sizes import Size, evaluate, highest, substitute, variables

Sizes = dict[str, int]


@dataclass(frozen=True, eq=False)
class Run:
    """Launches with nothing for the host to decide between them."""

    launches: tuple[Launch, ...]
    symbols: tuple[str, ...]  # those in the launches' grids and arguments
    steady: bool  # whether their values follow from the input shapes, so that the run is worth recording


@dataclass(frozen=True)
class Branch:
    """An `If`, or with `repeats` a `Loop`."""

    condition: Size
    then: Schedule
    otherwise: Schedule
    repeats: bool


Schedule = tuple[Run | ReadSize | SetSize | Require | Branch, ...]


def schedule(steps: tuple[Step, ...], varying: set[str] | None = None) -> Schedule:
    """`steps`, with launches gathered into runs that are as long as can be."""
    varying = set() if varying is None else varying
    result: list[Run | ReadSize | SetSize | Require | Branch] = []
    launches: list[Launch] = []
    used: set[str] = set()
    sizing_buffers: set[str] = set()

    def end_run() -> None:
        if launches:
            result.append(Run(tuple(launches), tuple(sorted(used)), used.isdisjoint(varying)))
        launches.clear()
        used.clear()
        sizing_buffers.clear()

    for step in steps:
        if isinstance(step, Launch):
            launches.append(step)
            used.update(_names(*step.grid, *(a for a in step.arguments if not isinstance(a, Pointer))))
            used.update(_names(*(a.rows for a in step.arguments if isinstance(a, TensorMap))))
            sizing_buffers.update(_names(*(a.buffer.nbytes for a in step.arguments if isinstance(a, Pointer))))
            continue
        # A check, or a size that the launches so far don't use, can go ahead of them.
        if isinstance(step, SetSize):
            if step.symbol in used or step.symbol in sizing_buffers:
                end_run()
            if not varying.isdisjoint(_names(step.value)):
                varying.add(step.symbol)
        elif not isinstance(step, Require):
            end_run()
        if isinstance(step, ReadSize | Loop):
            varying.update(_bound_by((step,)))
        if isinstance(step, If):
            result.append(
                Branch(step.condition, schedule(step.then, varying), schedule(step.otherwise, varying), False)
            )
        elif isinstance(step, Loop):
            result.append(Branch(step.condition, schedule(step.body, varying), (), True))
        else:
            result.append(step)
    end_run()
    return tuple(result)


def runs_in(steps: Iterable[Run | ReadSize | SetSize | Require | Branch]) -> Iterator[Run]:
    """All, whichever way each branch goes."""
    for step in steps:
        if isinstance(step, Run):
            yield step
        elif isinstance(step, Branch):
            yield from runs_in(step.then + step.otherwise)


def follow(steps: Schedule, sizes: Sizes, read: Callable[[Buffer], int]) -> Iterator[Run]:
    """The runs to launch, in order, with `sizes` kept up to date. `read` fetches an int64 from the device."""
    for step in steps:
        if isinstance(step, Run):
            yield step
        elif isinstance(step, SetSize):
            sizes[step.symbol] = evaluate(step.value, sizes)
        elif isinstance(step, Require):
            _require(step, sizes)
        elif isinstance(step, ReadSize):
            value = sizes[step.symbol] = read(step.buffer)
            if not step.low <= value <= step.high:
                raise InputError(f"Expected {step.what} to be from {step.low} to {step.high}, but it is {value}.")
        elif step.repeats:
            while evaluate(step.condition, sizes):
                yield from follow(step.then, sizes, read)
        else:
            yield from follow(step.then if evaluate(step.condition, sizes) else step.otherwise, sizes, read)


def foresee(steps: tuple[Step, ...], sizes: Sizes) -> bool:
    """Do what needs no device: check requirements, and leave in `sizes` what is known to hold at the end.

    Tells whether the input shapes alone decide every launch.
    """
    decided = True
    for step in steps:
        if isinstance(step, Launch):
            continue
        if isinstance(step, Require) and is_known(step.left, sizes) and is_known(step.right, sizes):
            _require(step, sizes)
        elif isinstance(step, SetSize) and is_known(step.value, sizes):
            sizes[step.symbol] = evaluate(step.value, sizes)
        elif isinstance(step, If) and is_known(step.condition, sizes):
            decided &= foresee(step.then if evaluate(step.condition, sizes) else step.otherwise, sizes)
        else:
            decided = False
            for name in _bound_by((step,)):
                sizes.pop(name, None)
    return decided


def without_launches(steps: tuple[Step, ...], given: Container[str]) -> tuple[Step, ...]:
    """All that `foresee` needs. An `If` on the `given` sizes that only chooses between launches goes too."""
    kept = []
    for step in steps:
        if isinstance(step, If):
            step = If(step.condition, without_launches(step.then, given), without_launches(step.otherwise, given))
            if not step.then and not step.otherwise and is_known(step.condition, given):
                continue
        if not isinstance(step, Launch):
            kept.append(step)
    return tuple(kept)


def is_known(size: Size, sizes: Container[str]) -> bool:
    return all(atom.name in sizes for atom in variables(size))


def at_most(size: Size, sizes: Mapping[str, int]) -> int:
    """The value of `size`, or its bound where a symbol has no value yet."""
    if is_known(size, sizes):
        return int(evaluate(size, sizes))
    known = {atom: sizes[atom.name] for atom in variables(size) if atom.name in sizes}
    return min(highest(size), highest(substitute(size, known)))


def grid_of(launch: Launch, sizes: Mapping[str, int]) -> tuple[int, int, int] | None:
    """None where there is nothing to launch."""
    x, y, z = (int(evaluate(size, sizes)) for size in launch.grid)
    return (x, y, z) if min(x, y, z) > 0 else None


def _require(step: Require, sizes: Sizes) -> None:
    left, right = evaluate(step.left, sizes), evaluate(step.right, sizes)
    if left != right:
        raise InputError(step.message.replace("{left}", str(left)).replace("{right}", str(right)))


def _names(*sizes: Size) -> set[str]:
    return {atom.name for size in sizes for atom in variables(size)}


def _bound_by(steps: tuple[Step, ...]) -> set[str]:
    return {step.symbol for step in walk(steps) if isinstance(step, ReadSize | SetSize)}
