"""The emulator's side in the caller's process."""

from __future__ import annotations

import itertools
import os
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.program import Launch, Plan
from tensorkiln.plan.signature import Binding
from tensorkiln.runtime.emulator.memory import Region
from tensorkiln.runtime.host_session import HostBackend
from tensorkiln.runtime.tensors import Signature
from tensorkiln.runtime.workers import Worker

_RUN = "tensorkiln.runtime.emulator.machine:run"
_worker = Worker({"TRITON_INTERPRET": "1"})
_plan_numbers = itertools.count()


class EmulatorBackend(HostBackend):
    def __init__(self, plan: Plan, signature: Signature) -> None:
        super().__init__(signature)
        self.images: list[Region] = []  # what kernels can reach besides their arguments
        self._plan = plan
        self._number = next(_plan_numbers)
        seed = os.environ.get("TENSORKILN_EMULATOR_SEED") or "0"
        if not seed.isdecimal():
            raise InputError(f"TENSORKILN_EMULATOR_SEED must be a whole number, but is {seed!r}.")
        self._seeds = itertools.count(int(seed))

    def compute(self, binding: Binding, arrays: list[np.ndarray]) -> list[np.ndarray]:
        outputs, _ = self._run(binding, arrays, next(self._seeds))
        return [
            raw.view(info.dtype).reshape(shape)
            for (raw, shape), info in zip(outputs, self.signature.outputs, strict=True)
        ]

    def time_launches(self, binding: Binding, arrays: list[np.ndarray]) -> list[tuple[int, Launch, float]]:
        _, times = self._run(binding, arrays, None)
        return [(binding.profile, launch, ms) for launch, ms in times]

    def _run(self, binding: Binding, arrays: list[np.ndarray], seed: int | None) -> Any:
        job = (binding, [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays], seed, self.images)
        # The worker remembers a few plans, and answers None for any other.
        return _worker.call(_RUN, self._number, None, *job) or _worker.call(_RUN, self._number, self._plan, *job)
