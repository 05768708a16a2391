"""The GPUs that engines can be built for without having one."""

from __future__ import annotations

import re

from tensorkiln.errors import InputError
from tensorkiln.plan.program import Target

_KIB = 1 << 10
_MIB = 1 << 20

# Shared memory is a limit of the architecture. Multiprocessors and L2 are those of a typical card, and only steer
# the choice of tiles. The driver is the first to know the architecture, and no older than 12.6.
_TARGETS = {
    target.arch: target
    for target in (
        Target(80, 108, 163 * _KIB, 40 * _MIB, driver_version=12060),  # A100
        Target(86, 72, 99 * _KIB, 6 * _MIB, driver_version=12060),  # A10
        Target(87, 16, 163 * _KIB, 4 * _MIB, driver_version=12060),  # Jetson AGX Orin
        Target(89, 58, 99 * _KIB, 48 * _MIB, driver_version=12060),  # L4
        Target(90, 132, 227 * _KIB, 50 * _MIB, driver_version=12060),  # H100
        Target(100, 148, 227 * _KIB, 126 * _MIB, driver_version=12080),  # B200
        Target(103, 148, 227 * _KIB, 126 * _MIB, driver_version=12090),  # B300
        Target(110, 20, 227 * _KIB, 32 * _MIB, driver_version=13000),  # Jetson Thor
        Target(120, 84, 99 * _KIB, 64 * _MIB, driver_version=12080),  # RTX 5080
        Target(121, 48, 99 * _KIB, 24 * _MIB, driver_version=12090),  # DGX Spark
    )
}

OLDEST_ARCH = min(_TARGETS)
FIRST_FP8_ARCH = 89
FIRST_OVERLAPPING_ARCH = 90  # from here on, a kernel may start before the one that it waits for has ended
ARCHITECTURES = tuple(f"sm_{arch}" for arch in _TARGETS)
EMULATOR = Target(0, 4, 227 * _KIB, 50 * _MIB, name="emulator")


def arch_target(name: str) -> Target:
    """The target for an architecture such as "sm_87"."""
    match = re.fullmatch(r"sm_?([0-9]{2,3})a?", str(name).strip().lower())
    if match is None or int(match[1]) not in _TARGETS:
        raise InputError(f"The architecture {name!r} is not supported. Expected one of {', '.join(ARCHITECTURES)}.")
    return _TARGETS[int(match[1])]


def cuda_version(driver_version: int) -> str:
    """12060 as "12.6"."""
    return f"{driver_version // 1000}.{driver_version % 1000 // 10}"
