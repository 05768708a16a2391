"""A backend whose sessions take images, each device in its own way."""

from __future__ import annotations

import copy
from typing import Any

from tensorkiln.plan.cpu_plan import CpuPlan
from tensorkiln.plan.describe import device_kind
from tensorkiln.plan.program import Plan
from tensorkiln.runtime.backend import Session
from tensorkiln.runtime.batches import Batches
from tensorkiln.runtime.images import Feeder, HostFeeder, ImageSession
from tensorkiln.runtime.tensors import Signature


class ImageBackend:
    def __init__(self, inner: Any, plan: Plan | CpuPlan, signature: Signature) -> None:
        self._inner, self._signature, self._kind = inner, signature, device_kind(plan)
        self._ports = [(port, Batches(plan, port.name)) for port in plan.images]
        self.idle_routes: dict[Any, Any] = {}  # those of the last `map`, under its settings

    @property
    def gpu(self) -> Any:
        return self._inner.gpu

    def keep_routes(self, settings: Any, routes: Any) -> None:
        self.idle_routes = {settings: routes}

    def session(self) -> Session:
        feeders: list[Feeder]
        if self._kind == "cuda":
            from tensorkiln.runtime.cuda.images import GpuFeeder

            session, infos = self._inner.session(), {info.name: info for info in self._signature.inputs}
            feeders = [GpuFeeder(port, batches, session, infos[port.name]) for port, batches in self._ports]
        elif self._kind == "emulator":
            from tensorkiln.runtime.emulator.images import EmulatorFeeder

            backend = copy.copy(self._inner)
            backend.images = []
            session = backend.session()
            feeders = [EmulatorFeeder(*entry, backend.images, not place) for place, entry in enumerate(self._ports)]
        else:
            session = self._inner.session()
            feeders = [HostFeeder(port, batches) for port, batches in self._ports]
        return ImageSession(session, self._signature, dict(zip((p.name for p, _ in self._ports), feeders, strict=True)))

    def close(self) -> None:
        self.idle_routes.clear()
        self._inner.close()
