"""Opens engine files."""

from __future__ import annotations

from typing import Any

from tensorkiln.plan.describe import describe, device_kind
from tensorkiln.plan.engine_file import EngineSource, read_engine
from tensorkiln.runtime.engine import Engine


def load(source: EngineSource, device: str | None = None, *, lazy: bool = False) -> Engine:
    """The engine in a file, or in bytes. It goes on the kind of device that it was built for.

    A `lazy` engine without a `device` looks for one only if it is run, so it may be for another machine's GPU.
    """
    plan, metadata = read_engine(source)
    return Engine(plan, device_kind(plan) if device is None and not lazy else device, metadata)


def inspect(source: EngineSource) -> dict[str, Any]:
    """What `Engine.inspect` gives, on any machine."""
    return describe(*read_engine(source))
