"""From a graph to steps: fused kernels, still without tactics, and the control flow around them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorkiln.compiler.fusion import Group, fuse
from tensorkiln.compiler.graph import constants, dtypes, indexing, primitives
from tensorkiln.compiler.graph.tensor import Graph, Tensor, scope
from tensorkiln.compiler.kernels.custom import HandWritten
from tensorkiln.compiler.kernels.pointwise import Pointwise
from tensorkiln.compiler.kernels.reduction import Reduction
from tensorkiln.compiler.kernels.rowwise import Rowwise
from tensorkiln.compiler.kernels.stacked_conv import StackedConv
from tensorkiln.compiler.kernels.team_attention import TeamAttention
from tensorkiln.compiler.kernels.team_product import TeamProduct
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.layout import assign_layouts
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.passes.order import optimize
from tensorkiln.compiler.plugins.cuda_kernel import CompiledCuda, CudaC
from tensorkiln.compiler.storage import Region, Storage, assign_storage
from tensorkiln.plan import program, sizes
from tensorkiln.plan.sizes import Shape

# A plan's steps, with a Template wherever the plan will have a Launch.
Steps = list[Any]


@dataclass
class Lowering:
    storage: Storage
    options: Options

    def lower(self, graph: Graph, inputs: Sequence[Region], outputs: Sequence[Region]) -> Steps:
        input_types, output_types = ([region.dtype for region in regions] for regions in (inputs, outputs))
        graph, layouts = assign_layouts(optimize(graph, self.options), input_types, output_types, self.options)
        self.storage.regions.update(zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True))
        fusion = fuse(graph, layouts)
        assign_storage(fusion, layouts, self.storage)

        steps: Steps = []
        kernels: Steps = []  # held back, so that sizes are checked before any kernel relies on them
        for unit in fusion.units:
            if isinstance(unit, Group):
                kernels += [self._template(unit)] if unit.live and not _is_empty(unit) else []
            elif isinstance(unit.op, primitives.Require):
                steps.append(program.Require(unit.op.left, unit.op.right, unit.op.message))
            else:
                steps += [*kernels, *self._control(unit)]
                kernels = []
        return steps + kernels

    def _template(self, group: Group) -> Template[Any]:
        kind: type[Template[Any]] = Pointwise
        match group.root.op:
            case primitives.MatMul(lines=lines):
                kind = StackedConv if lines else TeamProduct
            case primitives.Attention():
                kind = TeamAttention
            case primitives.Reduce(window=False):
                kind = Reduction
            case primitives.RunMoment() | primitives.RowStatistic():
                kind = Rowwise
            case CudaC():
                kind = CompiledCuda
            case primitives.Custom():
                kind = HandWritten
        return kind(group, self.storage, self.options)

    def _control(self, node: Tensor) -> Steps:
        operands = [_dense(self.storage.dense_region(x), x.shape) for x in node.inputs]
        match node.op:
            case primitives.ReadSize(size, what):
                return [program.ReadSize(str(size), operands[0].buffer, sizes.lowest(size), sizes.highest(size), what)]
            case primitives.If():
                return self._conditional(node, node.op, operands)
            case primitives.Loop():
                return self._loop(node, node.op, operands)
        raise AssertionError(node)

    def _conditional(self, node: Tensor, op: primitives.If, operands: list[Region]) -> Steps:
        results = [self._allocate_most(shape, x) for shape, x in zip(op.shapes, op.then.outputs, strict=True)]
        self.storage.results[node] = results
        branches = []
        for branch in (op.then, op.otherwise):
            steps = self.lower(
                branch, operands, [_dense(region, x.shape) for region, x in zip(results, branch.outputs, strict=True)]
            )
            for shape, a, b, own in zip(op.shapes, op.then.outputs, op.otherwise.outputs, branch.outputs, strict=True):
                differing = (axis for axis in range(own.rank) if a.shape[axis] != b.shape[axis])
                steps += [
                    program.SetSize(str(shape[axis]), own.shape[axis])
                    for axis in differing
                    if not isinstance(shape[axis], int)
                ]
            branches.append(tuple(steps))
        return [program.If(op.condition, *branches)]

    def _loop(self, node: Tensor, op: primitives.Loop, operands: list[Region]) -> Steps:
        carried, stacked = op.body.outputs[: op.carried], op.body.outputs[op.carried :]
        current, following = ([self._allocate_most(x.shape, x) for x in carried] for _ in range(2))
        stacks = [self._allocate_most((op.count, *x.shape), x) for x in stacked]
        self.storage.results[node] = current + stacks
        rows = [
            replace(stack, strides=stack.strides[1:], offset=op.iteration * stack.strides[0], access="fill")
            for stack in stacks
        ]
        going = sizes.symbol(f"{op.count} goes on", 0, 1, 1)
        body = [
            program.SetSize(str(op.iteration), op.count),
            *self.lower(op.body, current + operands[op.carried :], following + rows),
            *self._copy(carried, following, current),
            program.SetSize(str(going), _truth(op.again)),
            program.SetSize(str(op.count), op.iteration + 1),
        ]
        return [
            *self._copy(carried, operands[: op.carried], current),
            program.SetSize(str(op.count), 0),
            program.SetSize(str(going), _truth(op.first)),
            program.Loop(going * sizes.maximum(op.trips - op.count, 0), tuple(body)),
        ]

    def _copy(self, like: Sequence[Tensor], sources: Sequence[Region], destinations: Sequence[Region]) -> Steps:
        with scope(origins=()):
            tensors = tuple(constants.placeholder(x.shape, x.dtype) for x in like)
        return self.lower(Graph(tensors, tensors), sources, destinations)

    def _allocate_most(self, shape: Shape, like: Tensor) -> Region:
        """Room for a result whose size is set only after it has been written."""
        most = tuple(max(sizes.highest(extent), 0) for extent in shape)
        return _dense(self.storage.allocate(most, dtypes.computed_as(like.dtype)), shape)


def _dense(region: Region, shape: Shape) -> Region:
    return replace(region, strides=indexing.dense_strides(shape))


def _truth(condition: sizes.Size) -> sizes.Size:
    return sizes.minimum(condition * condition, 1)


def _is_empty(group: Group) -> bool:
    return not isinstance(group.root.op, primitives.Custom) and 0 in group.domain
