"""A stand-in for libcuda.so.1, under the real cuda.bindings.

Device memory is host memory, and kernels are Python functions. Queued work runs only when something waits for it, so
a missing wait gives a wrong result. Misuse is recorded in `problems`, and answered with an error code.
"""

import contextlib
import ctypes
import gc
import itertools
import random
import subprocess
import threading
import traceback
from collections import Counter, deque
from ctypes import c_float, c_int, c_uint, c_uint64

import numpy as np

from tensorkiln.plan.order import random_order
from tensorkiln.runtime.host_session import array_at

# cuda.bindings finds every function through this one.
SHIM = """
void *(*lookup)(const char *, int);
int cuInit(unsigned flags) { return 100; }
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *found) {
    *function = lookup(name, version);
    if (found) *found = !*function;
    return 0;
}
"""
INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, NOT_READY = 1, 2, 100, 600
NEEDS_NO_CONTEXT = ("cuInit", "cuDevice", "cuDriver", "cuGetError", "cuCtxGetCurrent", "cuCtxSet", "cuCtxPush")
ATTRIBUTES = {75: 9, 76: 0, 16: 132, 97: 227 << 10, 38: 50 << 20}
ERROR_TEXT = ctypes.create_string_buffer(b"the double refused")


class NodeParameters(ctypes.Structure):
    _fields_ = (
        ("function", c_uint64),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("slots", c_uint64),
    )


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_uint64),
        ("attributes", c_uint64),
        ("count", c_uint),
    )


class Refusal(Exception):
    pass


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def low(value):
    """An argument of type int: the rest of its register means nothing."""
    return value & 0xFFFFFFFF


@contextlib.contextmanager
def no_collection():
    """A finalizer would call the driver in the middle of a kernel, and run the work that is queued behind it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Driver:
    """One made-up machine with two GPUs. Its methods named cu* are the driver's functions."""

    current = None

    def __init__(self, kernels, twins):
        self.kernels, self.twins = {kernel.name: kernel for kernel in kernels}, twins
        self.attributes, self.version, self.init_status = dict(ATTRIBUTES), 13000, 0
        self.free_bytes = 1 << 30
        self.calls, self.problems, self.edges, self.overlapped_launches = Counter(), [], [], 0
        self.objects, self.memory = {}, {}  # by handle; by address
        self.queues, self.captures = {0: deque()}, {}
        self.lock, self._thread = threading.RLock(), threading.local()
        self._handles, self._clock = itertools.count(1 << 12), itertools.count()

    @property
    def contexts(self):
        return self._thread.__dict__.setdefault("stack", [])

    def answer(self, name, arguments):
        with self.lock, no_collection():
            self.calls[name] += 1
            function = getattr(self, name)
            try:
                assert self.contexts or name.startswith(NEEDS_NO_CONTEXT), "no current context"
                assert not (self.captures and ("Alloc" in name or "Synchronize" in name)), "breaks a capture"
                function(*arguments[: function.__code__.co_argcount - 1])
            except Refusal as refusal:
                return refusal.args[0]
            except Exception:
                self.problems.append(traceback.format_exc())
                return INVALID_VALUE
            return 0

    def create(self, where, value):
        handle = next(self._handles)
        self.objects[handle] = value
        put(where, handle)
        return handle

    def destroy(self, handle):
        del self.objects[handle]

    cuModuleUnload = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = destroy

    # Devices and contexts. The primary context of GPU n is 100 + n.

    def cuInit(self):
        if self.init_status:
            raise Refusal(self.init_status)

    def cuGetErrorString(self, code, text):
        put(text, ctypes.addressof(ERROR_TEXT))

    def cuDriverGetVersion(self, version):
        put(version, self.version, c_int)

    def cuDeviceGetCount(self, count):
        put(count, 2, c_int)

    def cuDeviceGet(self, device, index):
        put(device, low(index), c_int)

    def cuDeviceGetAttribute(self, value, attribute):
        put(value, self.attributes[low(attribute)], c_int)

    def cuDeviceGetName(self, name):
        ctypes.memmove(name, b"Double\0", 7)

    def cuDevicePrimaryCtxRetain(self, context, device):
        put(context, 100 + low(device))

    def cuCtxGetCurrent(self, context):
        put(context, self.contexts[-1] if self.contexts else 0)

    def cuCtxGetDevice(self, device):
        put(device, self.contexts[-1] % 100, c_int)

    def cuCtxSetCurrent(self, context):
        self.contexts[-1:] = [context]

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        put(context, self.contexts.pop())

    def cuCtxSynchronize(self):
        for stream in list(self.queues):
            self.cuStreamSynchronize(stream)

    # Memory

    def allocate(self, nbytes, kind="device"):
        assert nbytes > 0
        if nbytes > self.free_bytes:
            raise Refusal(OUT_OF_MEMORY)
        self.free_bytes -= nbytes
        array = np.full(nbytes + 256, 0xFF, np.uint8)
        address = array.ctypes.data + -array.ctypes.data % 256
        self.memory[address] = (nbytes, kind, self.contexts[-1] if self.contexts else 100, array)
        return address

    def find(self, address, nbytes):
        for start, (size, kind, context, _) in list(self.memory.items()):
            if start <= address and address + nbytes <= start + size:
                return kind, context
        raise AssertionError(f"{nbytes} bytes at {address:#x} are in no allocation")

    def view(self, address, dtype, count):
        if count:
            self.find(address, np.dtype(dtype).itemsize * count)
        return array_at(address, np.dtype(dtype), (count,))

    def cuMemAlloc(self, address, nbytes):
        put(address, self.allocate(nbytes))

    def cuMemHostAlloc(self, address, nbytes, flags):
        put(address, self.allocate(nbytes, "pinned"))

    def cuMemFree(self, address):
        self.free_bytes += self.memory.pop(address)[0]

    cuMemFreeHost = cuMemFree

    def cuMemHostRegister(self, address, nbytes, flags):
        if nbytes > self.free_bytes:
            raise Refusal(OUT_OF_MEMORY)
        assert address not in self.memory
        self.free_bytes -= nbytes
        self.memory[address] = (nbytes, "registered", self.contexts[-1], None)

    cuMemHostUnregister = cuMemFree

    def cuMemHostGetDevicePointer(self, result, address):
        assert self.find(address, 1)[0] == "pinned"
        put(result, address)

    def cuPointerGetAttribute(self, result, attribute, address):
        assert low(attribute) == 3
        if self.find(address, 1)[1] != self.contexts[-1]:
            raise Refusal(INVALID_VALUE)
        put(result, address)

    def cuMemsetD8(self, address, byte, nbytes):
        self.queue(0, lambda: self.view(address, "u1", nbytes).fill(byte & 0xFF))

    def cuMemsetD32Async(self, address, word, count, stream):
        self.queue(stream, lambda: self.view(address, "u4", count).fill(word & 0xFFFFFFFF))

    def cuMemcpyHtoD(self, target, source, nbytes):
        data = array_at(source, np.dtype("u1"), (nbytes,)).copy()
        self.queue(0, lambda: np.copyto(self.view(target, "u1", nbytes), data))

    def cuMemcpyDtoH(self, target, source, nbytes):
        self.cuStreamSynchronize(0)
        array_at(target, np.dtype("u1"), (nbytes,))[:] = self.view(source, "u1", nbytes)

    def copy(self, target, source, nbytes, stream):
        self.queue(stream, lambda: np.copyto(self.view(target, "u1", nbytes), self.view(source, "u1", nbytes)))

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync = copy

    # Streams and events

    def queue(self, stream, work):
        stream = 0 if stream == 1 else stream
        assert stream in (0, 2) or stream in self.objects, "no such stream"
        (self.captures[stream] if stream in self.captures else self.queues.setdefault(stream, deque())).append(work)

    def new_stream(self):
        handle = c_uint64()
        return self.create(ctypes.addressof(handle), "stream")

    def cuStreamCreate(self, stream, flags):
        assert low(flags) == 1
        self.create(stream, "stream")

    cuStreamDestroy = destroy

    def cuStreamSynchronize(self, stream):
        while self.queues.get(stream):
            self.queues[stream].popleft()()

    def cuStreamWriteValue64(self, stream, address, value, flags):
        assert not low(flags) and not address % 8
        self.queue(stream, lambda: self.view(address, "u8", 1).fill(value))

    def cuStreamIsCapturing(self, stream, status):
        put(status, stream in self.captures, c_int)

    def cuEventCreate(self, event, flags):
        self.create(event, {"timed": not low(flags) & 2, "mark": {"time": 0}})

    def cuEventRecord(self, event, stream):
        assert stream not in self.captures
        mark = self.objects[event]["mark"] = {"stream": stream}
        self.queue(stream, lambda: mark.update(time=next(self._clock)))

    def reach(self, mark):
        while "time" not in mark:
            self.queues[mark["stream"]].popleft()()

    def cuEventSynchronize(self, event):
        self.reach(self.objects[event]["mark"])

    def cuEventQuery(self, event):
        if "time" not in self.objects[event]["mark"]:
            raise Refusal(NOT_READY)

    def cuStreamWaitEvent(self, stream, event):
        assert stream not in self.captures
        mark = self.objects[event]["mark"]
        self.queue(stream, lambda: self.reach(mark))

    def cuEventElapsedTime(self, ms, start, end):
        start, end = self.objects[start], self.objects[end]
        assert start["timed"] and end["timed"]
        put(ms, end["mark"]["time"] - start["mark"]["time"], c_float)

    # Kernels and graphs

    def cuModuleLoadData(self, module, image):
        self.create(module, {"name": ctypes.string_at(image).decode(), "context": self.contexts[-1]})

    def cuModuleGetFunction(self, function, module, name):
        assert ctypes.string_at(name).decode() == self.objects[module]["name"]
        put(function, module)

    def cuFuncSetAttribute(self, function, attribute, value):
        assert low(attribute) == 8
        self.objects[function]["shared"] = low(value)

    def bound_kernel(self, function, shape, slots):
        module = self.objects[function]
        kernel = self.kernels[module["name"]]
        assert module["context"] == self.contexts[-1]
        assert min(shape.grid) > 0 and tuple(shape.block) == (kernel.warps * 32, 1, 1)
        assert shape.shared == kernel.shared_bytes <= module["shared"]
        kinds = kernel.parameters + ("*",) * kernel.hidden_parameters
        places = (c_uint64 * len(kinds)).from_address(slots)
        values = [
            (c_int if k == "i32" else ctypes.c_int64).from_address(at).value
            for k, at in zip(kinds, places, strict=True)
        ]
        assert not any(value % 16 for kind, value in zip(kinds, values, strict=True) if kind[0] == "*")
        assert not any(values[len(kernel.parameters) :])

        def work():
            assert function in self.objects, "unloaded while queued"
            getattr(self.twins, kernel.name)(self.view, *values[: len(kernel.parameters)])

        return work

    def cuLaunchKernelEx(self, config, function, slots):
        config = LaunchConfig.from_address(config)
        if config.count:
            assert (c_int * 3).from_address(config.attributes)[::2] == [6, 1]
            self.overlapped_launches += 1
        self.queue(config.stream, self.bound_kernel(function, config, slots))

    def node_work(self, parameters):
        parameters = NodeParameters.from_address(parameters)
        return self.bound_kernel(parameters.function, parameters, parameters.slots)

    def cuGraphCreate(self, graph):
        self.create(graph, {"work": [], "edges": []})

    def add_node(self, node, graph, work):
        put(node, graph << 20 | len(self.objects[graph]["work"]))
        self.objects[graph]["work"].append(work)
        self.objects[graph]["edges"].append([])

    def cuGraphAddKernelNode(self, node, graph, waits, count, parameters):
        self.add_node(node, graph, self.node_work(parameters))

    def cuGraphAddEventRecordNode(self, node, graph, waits, count, event):
        self.add_node(node, graph, event)

    def cuGraphAddDependencies(self, graph, sources, targets, data, count):
        sources, targets = (array_at(at, np.dtype("u8"), (count,)).tolist() for at in (sources, targets))
        for source, target, edge in zip(sources, targets, array_at(data, np.dtype("u1"), (count, 8)), strict=True):
            assert edge.tolist() in ([0] * 8, [1, 0, 1, 0, 0, 0, 0, 0])
            source, target = source - (graph << 20), target - (graph << 20)
            assert source not in self.objects[graph]["edges"][target]
            assert not edge[0] or all(callable(self.objects[graph]["work"][end]) for end in (source, target))
            self.objects[graph]["edges"][target].append(source)
            self.edges.append((source, target, bool(edge[0])))

    def cuGraphInstantiateWithFlags(self, executable, graph):
        self.create(executable, {**self.objects[graph], "work": list(self.objects[graph]["work"]), "graph": graph})

    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        assert node >> 20 == self.objects[executable]["graph"] and node >> 20 in self.objects
        self.objects[executable]["work"][node & 0xFFFFF] = self.node_work(parameters)

    def cuGraphUpload(self, executable, stream):
        assert executable in self.objects

    def cuGraphLaunch(self, executable, stream):
        assert stream not in self.captures
        graph = self.objects[executable]
        for place in random_order(graph["edges"], random.Random(self.calls["cuGraphLaunch"])):
            work = graph["work"][place]
            self.queue(stream, work) if callable(work) else self.cuEventRecord(work, stream)


_callbacks = []


def install(folder):
    """Load the stand-in into this process, for good. It reports no GPU while `Driver.current` is None."""
    library = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=SHIM, text=True, check=True)

    def lookup(name, version):
        name = name.decode()
        if not hasattr(Driver, name) or (name == "cuGraphAddDependencies" and version < 12030):
            return None

        def answer(*arguments):
            return Driver.current.answer(name, arguments) if Driver.current else NO_DEVICE

        _callbacks.append(ctypes.CFUNCTYPE(c_int, *[c_uint64] * 6)(answer))
        return ctypes.cast(_callbacks[-1], ctypes.c_void_p).value

    _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, c_int)(lookup))
    slot = ctypes.c_void_p.in_dll(ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL), "lookup")
    slot.value = ctypes.cast(_callbacks[-1], ctypes.c_void_p).value
