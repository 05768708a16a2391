"""CUDA graphs, built from explicit nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.runtime.cuda.driver import LEGACY_STREAM, call, cu, failure
from tensorkiln.runtime.cuda.gpu import Gpu, Resource
from tensorkiln.runtime.cuda.kernels import KernelCall
from tensorkiln.runtime.cuda.streams import Event

_launch = cu.cuGraphLaunch
_set_parameters = cu.cuGraphExecKernelNodeSetParams
# CUDA 13 gave the plain name to the version that takes edge data.
_add_edges = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)


class Graph(Resource):
    """Kernel calls and event records. `edges` lists what each waits for, and by default makes a chain."""

    def __init__(
        self, gpu: Gpu, steps: Sequence[KernelCall | Event], edges: Sequence[Sequence[int]] | None = None
    ) -> None:
        self._steps = list(steps)  # keeps the kernels loaded
        if edges is None:
            edges = [[place - 1] if place else [] for place in range(len(steps))]
        with gpu:
            graph = call(cu.cuGraphCreate, 0)
            self._template = Resource(gpu, cu.cuGraphDestroy, graph)  # updates name its nodes
            self._parameters = [step.node_parameters() if isinstance(step, KernelCall) else None for step in steps]
            self._nodes = [
                call(cu.cuGraphAddKernelNode, graph, None, 0, parameters)
                if isinstance(step, KernelCall)
                else call(cu.cuGraphAddEventRecordNode, graph, None, 0, step.handle)
                for step, parameters in zip(steps, self._parameters, strict=True)
            ]
            if pairs := [(earlier, later) for later, waits in enumerate(edges) for earlier in waits]:
                sources = [self._nodes[earlier] for earlier, _ in pairs]
                targets = [self._nodes[later] for _, later in pairs]
                kinds = [_edge(steps[earlier], steps[later]) for earlier, later in pairs]
                call(_add_edges, graph, sources, targets, kinds, len(pairs))
            self._executable = call(cu.cuGraphInstantiate, graph, 0)
        super().__init__(gpu, cu.cuGraphExecDestroy, self._executable)

    def upload(self) -> None:
        """What the first launch would otherwise wait for. The GPU's context must be current."""
        call(cu.cuGraphUpload, self._executable, LEGACY_STREAM)

    def launch(self, stream: int) -> None:
        """Queue it. The GPU's context must be current."""
        if status := _launch(self._executable, stream)[0]:
            raise failure(_launch, status)

    def refresh(self, place: int) -> None:
        """Take up a call's new arguments. Launches that are already queued keep the old ones."""
        if status := _set_parameters(self._executable, self._nodes[place], self._parameters[place])[0]:
            raise failure(_set_parameters, status)

    def close(self) -> None:
        super().close()
        self._template.close()


def _edge(earlier: KernelCall | Event, later: KernelCall | Event) -> Any:
    edge = cu.CUgraphEdgeData()
    if isinstance(earlier, KernelCall) and isinstance(later, KernelCall) and later.loaded.overlaps:
        edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    return edge
