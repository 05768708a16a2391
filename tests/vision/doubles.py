"""The preprocessing kernel and nvJPEG for the driver's double, which runs Python in place of GPU code."""

import ctypes
import dataclasses
import io
from types import SimpleNamespace

import numpy as np
from PIL import Image

from tensorkiln.plan.images import TABLE_FIELDS
from tensorkiln.plan.program import Pointer
from tensorkiln.runtime.devices import gpu_target
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.host_session import array_at
from tests.vision.pictures import levels_engine


def engine_on_double(double):
    """Like `levels_engine`."""
    plan = levels_engine("emulator").plan
    (kernel,), (launch,) = plan.kernels, plan.programs[0].steps
    kernel = dataclasses.replace(kernel, cubin=kernel.name.encode() + b"\0")
    roles = [x.buffer.space if isinstance(x, Pointer) else "batch" for x in launch.arguments]

    def twin(view, *arguments):
        given = dict(zip(roles, arguments, strict=True))
        table = view(given["input"], "i8", given["batch"] * len(TABLE_FIELDS)).reshape(given["batch"], -1)
        output = view(given["output"], "f4", given["batch"] * 3 * 24 * 32).reshape(-1, 3, 24, 32)
        output[...] = 0
        for row, planes in zip(table.tolist(), output, strict=True):
            image = SimpleNamespace(**dict(zip(TABLE_FIELDS, row, strict=True)))
            planes[:, : image.resized_height, : image.resized_width] = _resized(view, image)

    double.kernels[kernel.name], double.twins = kernel, SimpleNamespace(**{kernel.name: twin})
    return Engine.from_plan(dataclasses.replace(plan, target=gpu_target(0), kernels=(kernel,)), "cuda")


def _resized(view, image):
    def taps(size, resized, scale):
        at = np.clip((np.arange(resized) + 0.5) * scale / 2**32 - 0.5, 0, size - 1)
        return np.stack([at.astype(int), np.minimum(at.astype(int) + 1, size - 1)]), np.stack([1 - at % 1, at % 1])

    rows, down = taps(image.height, image.resized_height, image.row_scale)
    columns, across = taps(image.width, image.resized_width, image.column_scale)
    if image.packed_rows:
        rows = np.arange(image.resized_height) * image.packed_rows + np.array([[0], [image.packed_rows - 1]])
    steps = np.array([2, 1, 0]) * image.channel_step, rows * image.row_step, columns * image.column_step
    addresses = image.address + np.add.outer(np.add.outer(*steps[:2]), steps[2])
    memory = view(int(addresses.min()), "u1", int(np.ptp(addresses)) + 1)
    return np.rint(np.einsum("ciyjx,iy,jx->cyx", memory[addresses - addresses.min()], down, across))


class NvJpeg:
    """Decodes with Pillow, when the stream gets there."""

    def __init__(self, double):
        self.double, self.decoded, self.batches, self.status, self.mode = double, 0, {}, 0, "RGB"
        self.handles, self.states = [], {}

    def nvjpegCreateEx(self, backend, device_allocator, host_allocator, flags, handle):
        handle._obj.value = 1
        self.handles.append(handle._obj)

    def nvjpegJpegStateCreate(self, handle, state):
        state._obj.value = 2
        self.states[id(state._obj)] = handle

    def nvjpegDestroy(self, handle):
        if any(handle is other for other in self.states.values()):
            self.double.problems.append("a handle was destroyed before its state")
        self.handles.remove(handle)

    def nvjpegJpegStateDestroy(self, state):
        del self.states[id(state)]

    def nvjpegDecodeBatchedPreAllocate(self, handle, state, count, width, height, subsampling, output_format):
        assert state.value == 2

    def nvjpegDecodeBatchedInitialize(self, handle, state, count, threads, output_format):
        self.batches[id(state)] = count.value

    def nvjpegDecodeBatched(self, handle, state, data, lengths, outputs, stream):
        assert len(data) == self.batches[id(state)]
        addresses = ctypes.cast(data, ctypes.POINTER(ctypes.c_void_p))
        destinations = array_at(outputs.value, np.dtype("i8"), (len(data), 2, 4)).tolist()

        def work():
            for place, (channels, pitches) in enumerate(destinations):
                image = Image.open(io.BytesIO(ctypes.string_at(addresses[place], lengths[place])))
                for name, address, pitch in zip(self.mode, channels, pitches, strict=False):
                    plane = self.double.view(address, "u1", image.height * pitch).reshape(-1, pitch)
                    plane[:, : image.width] = image.getchannel(name)
                self.decoded += 1

        with self.double.lock:
            self.double.queue(stream.value, work if not self.status else lambda: None)
        return self.status
