"""Times on the GPU's own clock, in milliseconds."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.graph import Graph
from tensorkiln.runtime.cuda.kernels import KernelCall
from tensorkiln.runtime.cuda.streams import Event, Stream


def time_graph(graph: Graph, stream: Stream, runs: int = 5) -> list[float]:
    """Each of `runs` replays, queued back to back after one that is not timed."""
    events = [Event(graph.gpu, timed=True) for _ in range(runs + 1)]
    with graph.gpu:
        for event in events:
            graph.launch(stream.handle)
            event.record(stream.handle)
    return intervals(events)


def time_calls(gpu: Gpu, calls: Sequence[KernelCall], stream: int) -> list[float]:
    """Each call, run once and by itself. As one graph, they never wait for the host."""
    events = [Event(gpu, timed=True) for _ in range(len(calls) + 1)]
    steps: list[KernelCall | Event] = [events[0]]
    for pair in zip(calls, events[1:], strict=True):
        steps += pair
    graph = Graph(gpu, steps)
    with gpu:
        graph.launch(stream)
    gpu.synchronize()
    return intervals(events)


def intervals(events: Sequence[Event]) -> list[float]:
    events[-1].synchronize()
    return [end.ms_since(start) for start, end in pairwise(events)]
