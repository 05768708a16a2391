"""Device names, and what is behind each. A device's libraries are imported only when it is used."""

from __future__ import annotations

import re
from dataclasses import replace
from importlib.util import find_spec

from tensorkiln.errors import DeviceError, InputError
from tensorkiln.plan.cpu_plan import CpuPlan
from tensorkiln.plan.program import Plan, Target, with_tables
from tensorkiln.runtime.backend import Backend
from tensorkiln.runtime.tensors import Signature


def gpu_count() -> int:
    """0 where there is no GPU at all. One that is there but can't be used is a `DeviceError`."""
    if not _has_bindings():
        return 0
    from tensorkiln.runtime.cuda import discovery

    return discovery.gpu_count()


def gpu_target(index: int) -> Target:
    _expect_bindings()
    from tensorkiln.runtime.cuda import discovery

    return discovery.gpu_target(index)


def device_name(device: str) -> str:
    """`device` in its usual spelling."""
    name = str(device).strip().lower()
    if not re.fullmatch(r"cpu|emulator|cuda(:[0-9]{1,4})?", name):
        raise InputError(f"Expected the device 'cuda', 'cuda:N', 'cpu' or 'emulator', but got {device!r}.")
    return name


def resolve_device(device: str | None) -> str:
    """One of "cuda:N", "cpu" and "emulator". None is the GPU, and the CPU only where there is no GPU at all."""
    if device is None:
        device = "cuda" if gpu_count() else "cpu"
    kind, _, index = device_name(device).partition(":")
    if kind != "cuda":
        return kind
    _expect_bindings()
    from tensorkiln.runtime.cuda import discovery

    chosen = int(index) if index else discovery.current_index()
    discovery.gpu_target(chosen)
    return f"cuda:{chosen}"


def open_backend(plan: Plan | CpuPlan, device: str, signature: Signature) -> Backend:
    """Put `plan` on a device that `resolve_device` has named."""
    if not plan.images:
        return _tensor_backend(plan, device, signature)
    from tensorkiln.runtime.image_backend import ImageBackend

    if isinstance(plan, Plan):
        plan = replace(plan, programs=tuple(with_tables(program, plan.images) for program in plan.programs))
    return ImageBackend(_tensor_backend(plan, device, Signature(plan.programs)), plan, signature)


def _tensor_backend(plan: Plan | CpuPlan, device: str, signature: Signature) -> Backend:
    if isinstance(plan, CpuPlan):
        from tensorkiln.runtime.cpu import CpuBackend

        return CpuBackend(plan, signature)
    if plan.target.emulated:
        from tensorkiln.runtime.emulator.backend import EmulatorBackend

        return EmulatorBackend(plan, signature)
    from tensorkiln.runtime.cuda.backend import CudaBackend

    return CudaBackend(plan, int(device.partition(":")[2]), signature)


def _has_bindings() -> bool:
    return find_spec("cuda") is not None and find_spec("cuda.bindings") is not None


def _expect_bindings() -> None:
    if not _has_bindings():
        raise DeviceError("The 'cuda' device needs Linux and the package cuda-bindings, which is not installed.")
