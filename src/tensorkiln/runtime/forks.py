"""Neither CUDA nor ONNX Runtime's threads survive a fork."""

from __future__ import annotations

import os

from tensorkiln.errors import DeviceError

# The forks between the first process and this one. Reading it is cheaper than asking for the process id.
count = 0


def error() -> DeviceError:
    return DeviceError(
        "This process was forked after TensorKiln had opened the device, which can't be used across a fork. "
        "Load the engine after the fork, or start processes with the 'spawn' method."
    )


def _forked() -> None:
    global count
    count += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)
