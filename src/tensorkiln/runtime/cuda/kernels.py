"""Loaded kernels, and launches of them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from tensorkiln.plan.program import Kernel
from tensorkiln.plan.targets import FIRST_OVERLAPPING_ARCH
from tensorkiln.runtime.cuda.driver import call, cu
from tensorkiln.runtime.cuda.gpu import Gpu, Resource
from tensorkiln.runtime.cuda.tensor_maps import MapArgument

_WARP = 32
_SLOT_BYTES = 8


class LoadedKernel(Resource):
    def __init__(self, gpu: Gpu, kernel: Kernel) -> None:
        self.kernel = kernel
        self.overlaps = kernel.overlaps and gpu.target.arch >= FIRST_OVERLAPPING_ARCH
        with gpu:
            module = call(cu.cuModuleLoadData, kernel.cubin)
            super().__init__(gpu, cu.cuModuleUnload, module, wait=True)
            self.function = call(cu.cuModuleGetFunction, module, kernel.name.encode())
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute, self.function, limit, kernel.shared_bytes)


class KernelCall:
    """A kernel with its grid and arguments. Both may be changed between launches."""

    def __init__(
        self, loaded: LoadedKernel, grid: Sequence[int], arguments: Sequence[int], maps: Sequence[MapArgument] = ()
    ) -> None:
        kernel = loaded.kernel
        if len(arguments) != len(kernel.parameters):
            raise ValueError(f"{kernel.name} takes {len(kernel.parameters)} arguments, not {len(arguments)}")
        self.loaded = loaded
        self.grid = (*grid, 1, 1)[:3]
        count = len(arguments) + kernel.hidden_parameters
        # Every GPU host is little-endian, so a narrower integer is the start of its slot.
        self.arguments = (ctypes.c_uint64 * count)(*arguments)
        first = ctypes.addressof(self.arguments)
        # The kernel gets these in place of the first arguments. They must be encoded before a launch.
        self.maps = maps or [MapArgument(layout) for layout in kernel.maps]
        slots = [slot for argument in self.maps for slot in argument.slots]
        slots += range(first + len(self.maps) * _SLOT_BYTES, first + count * _SLOT_BYTES, _SLOT_BYTES)
        self._slots = (ctypes.c_uint64 * len(slots))(*slots)
        self._slots_address = ctypes.addressof(self._slots)
        self._config: Any = None

    def launch(self, stream: int) -> None:
        """Queue it directly. The GPU's context must be current."""
        config = self._config or self.prepare()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.grid
        config.hStream = stream
        call(cu.cuLaunchKernelEx, config, self.loaded.function, self._slots_address, 0)

    def node_parameters(self) -> Any:
        """The call as a graph's node. It points at `arguments`, which the driver copies whenever it is given it."""
        parameters = self._with_block(cu.CUDA_KERNEL_NODE_PARAMS())
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = self.grid
        parameters.func = self.loaded.function
        parameters.kernelParams = self._slots_address
        return parameters

    def prepare(self) -> Any:
        """What the first direct launch would otherwise have to do."""
        config = self._with_block(cu.CUlaunchConfig())
        if self.loaded.overlaps:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        self._config = config
        return config

    def _with_block(self, structure: Any) -> Any:
        structure.blockDimX, structure.blockDimY, structure.blockDimZ = self.loaded.kernel.warps * _WARP, 1, 1
        structure.sharedMemBytes = self.loaded.kernel.shared_bytes
        return structure
