"""Takes the caller's arrays to the kernels, and the outputs back. Every microsecond here is added to every call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.plan.signature import Dimensions
from tensorkiln.runtime.backend import Outputs
from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.runtime.cuda.executor import Executor, Prepared
from tensorkiln.runtime.cuda.foreign import Staged, View, reader_for
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.memory import ALIGNMENT
from tensorkiln.runtime.cuda.output_pool import OutputPool
from tensorkiln.runtime.cuda.staging import BufferPair, Download
from tensorkiln.runtime.cuda.streams import Event, Stream, is_capturing
from tensorkiln.runtime.cuda.timeline import Completion, Timeline
from tensorkiln.runtime.tensors import Signature, check_destination, check_output_shape, host_array

_ON_HOST = -1  # in place of an address. It is misaligned, so one test finds every input that needs a copy.


class Dispatcher:
    def __init__(
        self, gpu: Gpu, signature: Signature, executor: Executor, pool: OutputPool, faults: tuple[str, ...]
    ) -> None:
        self.own_stream = Stream(gpu)
        self.timeline = Timeline(gpu, faults)
        self.marks: list[Event] = []  # while timing: before the upload, the kernels and the download, and at the end
        self._gpu = gpu
        self._inputs = signature.inputs
        self._outputs = signature.outputs
        self._executor = executor
        self._pool = pool
        self._input_pairs = [BufferPair(gpu) for _ in signature.inputs]
        self._output_pairs = [BufferPair(gpu) for _ in signature.outputs]
        self._download: Download | None = None

    def start(
        self, values: Sequence[Any], out: Sequence[Any] | None, stream: int | None
    ) -> tuple[Outputs | Download, Completion | None]:
        """Queue a run; in a capture, it has no completion. With no `stream`, it joins that of its inputs."""
        gpu, own, joins = self._gpu, self.own_stream.handle, stream is None
        switched = gpu.enter()
        try:
            views: list[View] = []
            shapes = []
            to_host = True
            for place, value in enumerate(values):
                view = reader_for(type(value))(value, self._inputs[place], gpu.index, own, True)
                if view is None:
                    array = host_array(value, self._inputs[place])
                    view = _ON_HOST, array.shape, None, array
                else:
                    to_host = to_host and type(view) is Staged and not view[3]
                    if stream is None:
                        stream = view[2]
                views.append(view)
                shapes.append(view[1])
            if stream is None:
                stream = own
            prepared = self._executor.prepare(tuple(shapes))
            if out is not None:
                destinations = self._destinations(out, prepared, views)
                to_host = not destinations
                views += destinations
            addresses = []
            ready = True  # whether the arrays can be used as they are, and their owners keep order by themselves
            for address, _, its_stream, _ in views:
                addresses.append(address)
                if its_stream != stream or its_stream == own or address % ALIGNMENT:
                    ready = False
            if stream and stream != own and is_capturing(stream):
                if out is None or to_host or not ready:
                    raise InputError(
                        "While a stream is being captured, use context.submit(inputs, out=..., cuda_stream=...) "
                        "with aligned GPU arrays of that stream."
                    )
                self.capture(prepared, addresses, stream)
                return self._named(out), None
            if not ready or to_host:
                return self._start_with_care(prepared, views, addresses, out, stream, to_host, joins)
            completion = self.timeline.begin(stream)
            try:
                return self._run_on_gpu(prepared, addresses, out, stream, completion), completion
            finally:
                completion.event.record(stream)
        finally:
            if switched:
                gpu.leave()

    def capture(self, prepared: Prepared, addresses: list[int], stream: int) -> Sequence[Dimensions]:
        """Launch into the caller's capture, with no allocation and no waiting."""
        if self._executor.reads_sizes(prepared.binding):
            raise InputError("This engine reads sizes from its data as it runs, so it can't be captured in a graph.")
        return self._executor.execute(prepared, addresses, stream, self.timeline.standing_word, directly=True)

    def collect(self) -> None:
        """Free the pinned buffers for the next run."""
        download, self._download = self._download, None
        if download is not None:
            download.collect()

    def _start_with_care(
        self,
        prepared: Prepared,
        views: list[View],
        addresses: list[int],
        out: Sequence[Any] | None,
        stream: int,
        to_host: bool,
        joins: bool,
    ) -> tuple[Outputs | Download, Completion]:
        """A run with copies, or with arrays of other streams."""
        own = self.own_stream.handle
        on_gpu = [view for view in views if view[0] != _ON_HOST]
        self.collect()
        if len(on_gpu) < len(views) and not self.timeline.last.settled:
            self.timeline.last.settle()  # it may still be reading the pinned buffers
        completion = self.timeline.begin(stream)
        completion.held = on_gpu or None
        try:
            for other in {own if view[2] is None else view[2] for view in on_gpu} - {stream}:
                self.timeline.order(other, stream)
            self._mark(0, stream)
            for place, pair in enumerate(self._input_pairs):
                address, shape, _, owner = views[place]
                if address == _ON_HOST:
                    addresses[place] = pair.upload(owner, stream)
                elif address % ALIGNMENT:
                    addresses[place] = pair.realign(
                        address, math.prod(shape) * self._inputs[place].dtype.itemsize, stream
                    )
            if to_host:
                return self._run_to_host(prepared, addresses, out, stream, completion), completion
            outputs = self._run_on_gpu(prepared, addresses, out, stream, completion)
        finally:
            completion.event.record(stream)
        # Once `run` returns, the caller may overwrite an input on a stream that doesn't wait for ours.
        if joins and any(view[2] not in (stream, own) for view in on_gpu):
            completion.wait()
        return outputs, completion

    def _run_on_gpu(
        self, prepared: Prepared, addresses: list[int], out: Sequence[Any] | None, stream: int, completion: Completion
    ) -> Outputs:
        if out is not None:
            self._executor.execute(prepared, addresses, stream, completion.word)
            return self._named(out)
        pool = self._pool
        blocks = []
        for nbytes in prepared.output_bytes:
            blocks.append(pool.take(nbytes, stream))
            addresses.append(blocks[-1].address)
        shapes = self._executor.execute(prepared, addresses, stream, completion.word)
        outputs = {}
        for place, info in enumerate(self._outputs):
            outputs[info.name] = DeviceArray(pool, blocks[place], shapes[place], info.dtype, completion)
        return outputs

    def _run_to_host(
        self, prepared: Prepared, addresses: list[int], out: Sequence[Any] | None, stream: int, completion: Completion
    ) -> Download:
        pairs = self._output_pairs
        addresses += [pair.device_address(nbytes) for pair, nbytes in zip(pairs, prepared.output_bytes, strict=True)]
        self._mark(1, stream)
        shapes = self._executor.execute(prepared, addresses, stream, completion.word)
        self._mark(2, stream)
        pinned = {
            info.name: pair.download(info, shape, stream, out is None)
            for info, pair, shape in zip(self._outputs, pairs, shapes, strict=True)
        }
        self._mark(3, stream)
        self._download = Download(pinned, out, completion)
        return self._download

    def _destinations(self, out: Sequence[Any], prepared: Prepared, inputs: list[View]) -> list[View]:
        """Check the arrays to write into, and give them if they are on the GPU."""
        views: list[View] = []
        for place, value in enumerate(out):
            info, shape = self._outputs[place], prepared.binding.output_shapes[place]
            view = reader_for(type(value))(value, info, self._gpu.index, self.own_stream.handle, False)
            if view is None:
                check_destination(value, info, shape)
                continue
            check_output_shape(info, shape, view[1])
            if view[0] % ALIGNMENT:
                raise InputError(f"out[{info.name!r}] must start at a multiple of {ALIGNMENT} bytes.")
            for other in inputs + views:
                if other[0] == view[0] and prepared.output_bytes[place]:
                    raise InputError(f"out[{info.name!r}] shares its memory with another tensor of the run.")
            views.append(view)
        if views and len(views) != len(out):
            raise InputError("The arrays in `out` must be all on the GPU or all on the host.")
        return views

    def _named(self, out: Sequence[Any]) -> Outputs:
        return {info.name: out[place] for place, info in enumerate(self._outputs)}

    def _mark(self, place: int, stream: int) -> None:
        if self.marks:
            self.marks[place].record(stream)
