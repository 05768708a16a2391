"""Which GPUs there are, and whether a plan can run on one. Nothing here makes a CUDA context."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from tensorkiln.errors import DeviceError, EngineFileError
from tensorkiln.plan.program import Plan, Target
from tensorkiln.plan.targets import OLDEST_ARCH, cuda_version
from tensorkiln.runtime import forks
from tensorkiln.runtime.cuda.driver import call, cu, failure

# Where one of these exists, this process has been given an NVIDIA GPU: on a PC, and on a Jetson.
_DEVICE_FILES = ("nvidia[0-9]*", "nvgpu", "nvhost-gpu")
_DEVICE_FOLDER = Path("/dev")
_USE_CPU = "Pass device='cpu' to work without it."

_started_at: int | None = None  # `forks.count` when the driver was started


def gpu_count() -> int:
    global _started_at
    if _started_at not in (None, forks.count):
        raise forks.error()
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return _absent(f"its driver can't be loaded ({error})")
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:
        raise DeviceError(f"The NVIDIA driver can't be used: {error}. {_USE_CPU}") from error
    if status in (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return _absent(f"its driver reports {status.name}")
    if status:
        raise DeviceError(f"The GPU can't be used: {failure(cu.cuInit, status)} {_USE_CPU}")
    _started_at = forks.count
    return int(call(cu.cuDeviceGetCount))


def current_index() -> int:
    """The GPU of the calling thread's CUDA context, or else the first."""
    return int(call(cu.cuCtxGetDevice)) if gpu_count() and int(call(cu.cuCtxGetCurrent)) else 0


def gpu_target(index: int) -> Target:
    count = gpu_count()
    if not 0 <= index < count:
        found = f"{count} NVIDIA GPU(s), numbered from 0" if count else "no NVIDIA GPU"
        raise DeviceError(f"The device 'cuda:{index}' was asked for, but this process sees {found}.")
    device = call(cu.cuDeviceGet, index)

    def attribute(name: str) -> int:
        return int(call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))

    target = Target(
        arch=attribute("COMPUTE_CAPABILITY_MAJOR") * 10 + attribute("COMPUTE_CAPABILITY_MINOR"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        name=call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(),
        driver_version=call(cu.cuDriverGetVersion),
    )
    if target.arch < OLDEST_ARCH:
        raise DeviceError(
            f"GPU {index} ({target.name}) is sm_{target.arch}, and TensorKiln needs sm_{OLDEST_ARCH} or later. "
            + _USE_CPU
        )
    return target


def check_fit(plan: Plan, gpu: Target) -> None:
    built = plan.target
    if built.arch != gpu.arch:
        raise EngineFileError(
            f"This engine was built for sm_{built.arch}, but the GPU ({gpu.name}) is sm_{gpu.arch}. "
            f"Build it again here, or elsewhere with arch='sm_{gpu.arch}'."
        )
    # Machine code runs on every driver of the major version that assembled it.
    if built.driver_version // 1000 > gpu.driver_version // 1000:
        raise EngineFileError(
            f"This engine was built for a CUDA {cuda_version(built.driver_version)} driver, but this one is "
            f"CUDA {cuda_version(gpu.driver_version)}. Update the driver, or build the engine again here."
        )
    needed = max((kernel.shared_bytes for kernel in plan.kernels), default=0)
    if needed > gpu.shared_bytes:
        raise EngineFileError(
            f"This engine needs {needed:,} bytes of shared memory, but the GPU ({gpu.name}) has "
            f"{gpu.shared_bytes:,}. Build it again here."
        )


def _absent(symptom: str) -> int:
    """0, unless there is a GPU that the user has not hidden."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower() in ("", "-1", "none", "nodevfiles")
    if not hidden and any(any(_DEVICE_FOLDER.glob(pattern)) for pattern in _DEVICE_FILES):
        raise DeviceError(f"This machine has an NVIDIA GPU, but {symptom}. {_USE_CPU}")
    return 0
