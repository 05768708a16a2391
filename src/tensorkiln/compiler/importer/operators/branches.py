"""If, and conditions as sizes that the host can test."""

from __future__ import annotations

import logging
from typing import Any

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.primitives import Require
from tensorkiln.compiler.graph.tensor import Tensor, current_scope, scope
from tensorkiln.compiler.importer.arguments import size_list
from tensorkiln.compiler.importer.registry import Site, Subgraph, operator
from tensorkiln.errors import ModelError
from tensorkiln.plan.sizes import Size

log = logging.getLogger(__name__)


def truth(condition: Tensor, node: Site) -> Size:
    """1 or 0. The host waits for the device only if data decides."""
    what = f"the condition of {node.name!r}"
    return size_list(ops.reshape(condition, [1]), what, [(0, 1)])[0]


def require(left: Size, right: Size, message: str) -> None:
    """Refuse a run in which the two differ. `message` has {left} and {right} in it."""
    current_scope().effects.append(Tensor(Require(left, right, message), (), (), dtypes.BOOL))


def tensors_only(values: list[Any]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise ModelError("sequences and optionals can pass only through control flow that is known when building")
    return values


@operator("If")
def branch(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph, node: Site) -> list[Any]:
    with scope(effects=[]) as reading:
        taken = truth(condition, node)
    if isinstance(taken, int):
        return then_branch() if taken else else_branch()
    branches, failed = [else_branch, then_branch], []

    def attempt(side: int) -> list[Tensor]:
        try:
            results = branches[side]()
        except ModelError:
            failed.append(side)
            raise
        return tensors_only(results)

    try:
        with scope(effects=reading.effects):
            results = ops.conditional(taken, lambda: attempt(1), lambda: attempt(0))
        current_scope().effects.extend(reading.effects)
    except ModelError as error:
        if not failed:
            raise
        # A branch may be meant for other input shapes than this engine's. Only a run that takes it is at fault.
        (side,) = failed
        results = branches[1 - side]()
        branch_name = f"the {('else', 'then')[side]} branch of {node.name!r}"
        log.warning("A run that takes %s will be refused. %s", branch_name, error)
        cause = f"these inputs take {branch_name}, which this engine lacks. {error}".rstrip(".")
        ops.check(ops.apply("equal", condition, bool(side)), cause)
    return results
