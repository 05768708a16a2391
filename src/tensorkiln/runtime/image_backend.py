"""A backend whose sessions take images, each device in its own way."""

from __future__ import annotations

from tensorkiln.plan.cpu_plan import CpuPlan
from tensorkiln.plan.program import Plan
from tensorkiln.runtime.backend import Backend, Session
from tensorkiln.runtime.batches import Batches
from tensorkiln.runtime.images import Feeder, HostFeeder, ImageSession
from tensorkiln.runtime.tensors import Signature


class ImageBackend:
    def __init__(self, inner: Backend, plan: Plan | CpuPlan, signature: Signature) -> None:
        self._inner, self._signature = inner, signature
        self._ports = [(port, Batches(plan, port.name)) for port in plan.images]

    def session(self) -> Session:
        feeders: dict[str, Feeder] = {port.name: HostFeeder(port, batches) for port, batches in self._ports}
        return ImageSession(self._inner.session(), self._signature, feeders)

    def close(self) -> None:
        self._inner.close()
