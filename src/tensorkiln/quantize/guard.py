"""The accuracy guard: moves the most harmful layers out of 8 bits until the outputs are close to FP32's."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.errors import ModelError
from tensorkiln.quantize.deviation import deviation
from tensorkiln.quantize.editing import with_outputs
from tensorkiln.quantize.observe import Opener, Run
from tensorkiln.quantize.placement import Placement, Site
from tensorkiln.quantize.recording import Arrays
from tensorkiln.quantize.rewrite import Rewriter
from tensorkiln.quantize.samples import Sample, Samples

Progress = Callable[[str, int, int], None]
Outputs = list[Mapping[str, np.ndarray]]  # for each batch

# Trying each layer alone takes a run for each, so it uses as many samples as this many multiplications pay for.
_RANKING_MULTIPLICATIONS = 10**12
_RANKING_SAMPLES = (2, 8)
_MOST_CORRECTIONS = 4
_CLOSE_ENOUGH = 0.8  # of the tolerance


@dataclass(frozen=True)
class Guard:
    original: ir.Model
    rewriter: Rewriter
    place: Callable[[Collection[str]], Placement]  # given the nodes to leave in floats
    watched: list[str]
    samples: Samples
    held_aside: Sequence[Sample]
    multiplications: Mapping[str, int]
    open_model: Opener
    progress: Progress

    def enforce(self, tolerance: float, unmovable: Collection[str]) -> tuple[list[str], dict[str, float]]:
        """The nodes to move, the most harmful first, and each output's error without them."""
        expected = self._outputs_of(self.original)

        def errors_without(moved: Collection[str]) -> dict[str, float]:
            return _errors(self._outputs_of(self.rewriter.quantized(self.place(moved))), expected)

        errors = errors_without(())
        if max(errors.values()) <= tolerance:
            return [], errors
        ranking, count = self._search(tolerance, unmovable, expected)
        # The switches only imitate the real kernels, so the real graph has the last word.
        step = 1
        while max((errors := errors_without(ranking[:count])).values()) > tolerance:
            if count >= len(ranking):
                name = max(errors, key=errors.__getitem__)
                raise ModelError(
                    f"With every layer that may move out of 8 bits, '{name}' still has an error of "
                    f"{errors[name]:.3g}, above the tolerance of {tolerance:g}."
                )
            count, step = count + step, step * 2
        return ranking[:count], errors

    def _search(self, tolerance: float, unmovable: Collection[str], expected: Outputs) -> tuple[list[str], int]:
        full = self.place(())
        model, switches = self.rewriter.switchable(full)
        movable = [name for name in dict.fromkeys([*full.layers, *full.costs]) if name not in unmovable]
        total = max(sum(self.multiplications.values()), 1)
        affordable = _RANKING_MULTIPLICATIONS // (total * max(len(movable), 1))
        few = self.held_aside[: int(np.clip(affordable, *_RANKING_SAMPLES))]

        with self.open_model(with_outputs(model, self.watched)) as run:

            def outputs_with(on: Collection[Site | str], samples: Sequence[Sample]) -> Outputs:
                return self._run(run, samples, {name: np.array(key in on) for key, name in switches.items()})

            @functools.cache
            def error_without(moved: frozenset[str]) -> float:
                trial = self.place(moved)
                actual = outputs_with({*trial.layers, *trial.sites}, self.held_aside)
                return max(_errors(actual, expected).values())

            exact, harms = outputs_with((), few), {}
            for done, name in enumerate(movable):
                errors = _errors(outputs_with({name, *full.costs.get(name, ())}, few), exact)
                # Squares of errors add up. Moving a layer costs its products, and an extra tensor in floats.
                cost = self.multiplications.get(name, 0) / total + 1 / len(movable)
                harms[name] = math.fsum(error**2 for error in errors.values()) / cost
                self.progress("Trying layers", done + 1, len(movable))
            return _fewest(sorted(movable, key=lambda name: -harms[name]), error_without, tolerance)

    def _outputs_of(self, model: ir.Model) -> Outputs:
        with self.open_model(with_outputs(model, self.watched)) as run:
            return self._run(run, self.held_aside, {})

    def _run(self, run: Run, samples: Sequence[Sample], switches: Arrays) -> Outputs:
        return [run(batch | switches) for batch in self.samples.batches(samples)]


def _fewest(
    ranking: list[str], error_without: Callable[[frozenset[str]], float], tolerance: float
) -> tuple[list[str], int]:
    """The ranking, corrected, and how many of its first nodes have to move."""

    def holds(count: int) -> bool:
        return error_without(frozenset(ranking[:count])) <= tolerance

    count = len(ranking)
    for corrections in range(_MOST_CORRECTIONS + 1):
        count = bisect.bisect_left(range(count), True, lo=min(1, count), key=holds)
        if count <= corrections + 1 or error_without(frozenset(ranking[:count])) > _CLOSE_ENOUGH * tolerance:
            break
        # The last one mattered more than its rank says. With it first, some of the others may stay.
        ranking.insert(0, ranking.pop(count - 1))
    return ranking, count


def _errors(actual: Outputs, expected: Outputs) -> dict[str, float]:
    return {
        name: deviation([batch[name] for batch in actual], [batch[name] for batch in expected]) for name in expected[0]
    }
