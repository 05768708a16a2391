"""A plan's kernels and weights on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.plan.engine_file import WEIGHT_ALIGNMENT
from tensorkiln.plan.program import Plan
from tensorkiln.plan.schedule import schedule
from tensorkiln.plan.signature import TensorInfo
from tensorkiln.runtime.cuda import discovery
from tensorkiln.runtime.cuda.executor import Executor
from tensorkiln.runtime.cuda.gpu import Gpu, open_gpu
from tensorkiln.runtime.cuda.kernels import LoadedKernel
from tensorkiln.runtime.cuda.memory import DeviceMemory
from tensorkiln.runtime.cuda.output_pool import OutputPool
from tensorkiln.runtime.cuda.session import CudaSession
from tensorkiln.runtime.host_session import array_at
from tensorkiln.runtime.tensors import Signature


class CudaBackend:
    def __init__(self, plan: Plan, index: int, signature: Signature) -> None:
        discovery.check_fit(plan, discovery.gpu_target(index))
        self.gpu = gpu = open_gpu(index)
        self._plan = plan
        self._signature = signature
        self._schedules = [schedule(program.steps) for program in plan.programs]
        self._kernels = [LoadedKernel(gpu, kernel) for kernel in plan.kernels]
        self._weights, self._weight_addresses = _upload(gpu, plan.weights)
        self._outputs = OutputPool(gpu, map(_span, signature.outputs))

    def session(self) -> CudaSession:
        executor = Executor(
            self.gpu,
            self._plan,
            self._signature,
            self._schedules,
            self._kernels,
            self._weights,
            self._weight_addresses,
        )
        return CudaSession(self.gpu, self._signature, executor, self._outputs, self._plan.faults)

    def close(self) -> None:
        self._outputs.close()
        for resource in (self._weights, *self._kernels):
            resource.close()


def _span(info: TensorInfo) -> tuple[int, int]:
    """The least and the most bytes."""
    counts = [math.prod(shape) for each in info.ranges for shape in (each.min, each.max)]
    return min(counts) * info.dtype.itemsize, max(counts) * info.dtype.itemsize


def _upload(gpu: Gpu, weights: Sequence[np.ndarray]) -> tuple[DeviceMemory, list[int]]:
    """One allocation with all the weights, and the address of each."""
    offsets = []
    end = 0
    for weight in weights:
        offsets.append(end + -end % WEIGHT_ALIGNMENT)
        end = offsets[-1] + weight.nbytes
    memory = DeviceMemory(gpu, end)
    placed = [(weight, offset) for weight, offset in zip(weights, offsets, strict=True) if weight.nbytes]
    origins = {(id(weight.base), weight.ctypes.data - offset) for weight, offset in placed}
    if len(origins) == 1 and all(weight.base is not None and weight.flags.c_contiguous for weight, _ in placed):
        ((_, origin),) = origins  # as in an engine file, they already lie as they will on the GPU
        memory.upload(array_at(origin, np.dtype(np.uint8), (placed[-1][1] + placed[-1][0].nbytes,)))
    else:
        for weight, offset in placed:
            memory.upload(weight, offset)
    return memory, [memory.address + offset for offset in offsets]
