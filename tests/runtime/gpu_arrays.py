"""Stand-ins for other libraries' GPU arrays. They work on a real GPU too."""

import sys
from types import SimpleNamespace

import numpy as np

from tensorkiln.runtime.cuda import dlpack
from tensorkiln.runtime.cuda.gpu import open_gpu
from tensorkiln.runtime.cuda.memory import DeviceMemory


class Uploaded:
    def __init__(self, array, stream=None, offset=0, gpu=0, strides=None):
        self.memory = DeviceMemory(open_gpu(gpu), array.nbytes + offset)
        self.memory.upload(array, offset)
        self.address, self.offset = self.memory.address + offset, offset
        self.shape, self.dtype, self.stream, self.strides = array.shape, array.dtype, stream, strides

    def numpy(self):
        self.memory.gpu.synchronize()
        return self.memory.download(offset=self.offset).view(self.dtype).reshape(self.shape)


class InterfaceArray(Uploaded):
    @property
    def __cuda_array_interface__(self):
        layout = {"shape": self.shape, "typestr": self.dtype.str, "strides": self.strides}
        return {"version": 3, "data": (self.address, False), "stream": self.stream, **layout}


class DlpackArray(Uploaded):
    def __dlpack_device__(self):
        return dlpack.CUDA, self.memory.gpu.index

    def __dlpack__(self, stream):
        return dlpack.make_capsule(self.address, self.shape, self.dtype, self.memory.gpu.index, self)


class TorchTensor(Uploaded):
    is_cuda = True

    def __init__(self, array, dense=True):
        super().__init__(array)
        self.array, self.dense, self.dtype = array, dense, sys.intern(f"torch.{array.dtype}")
        self.min, self.max = array.min, array.max

    def get_device(self):
        return 0

    def numel(self):
        return self.array.size

    def is_contiguous(self):
        return self.dense

    def contiguous(self):
        return TorchTensor(self.array)

    def to(self, dtype):
        return TorchTensor(self.array.astype(dtype.removeprefix("torch.")))

    def data_ptr(self):
        return self.address


def torch_double():
    types = {name: sys.intern(f"torch.{name}") for name in (np.dtype(t).name for t in ("f4", "i4", "i8"))}
    return SimpleNamespace(Tensor=TorchTensor, _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda _: 0), **types)
