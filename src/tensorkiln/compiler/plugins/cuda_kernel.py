"""A plugin's CUDA C as a kernel of the plan."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tensorkiln.compiler.graph import dtypes
from tensorkiln.compiler.graph.primitives import Custom
from tensorkiln.compiler.kernels.code import Draft, is_wide
from tensorkiln.compiler.kernels.custom import HandWritten
from tensorkiln.errors import ModelError
from tensorkiln.plan.program import Kernel, Pointer, Target
from tensorkiln.plan.targets import cuda_version

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CudaC(Custom):
    """`source` is CUDA C, whose entry point `function` takes the same parameters. `arguments` are all open sizes."""

    shared_bytes: int = 0


class CompiledCuda(HandWritten):
    def draft(self, tactic: str) -> Draft:
        from tensorkiln.compiler.plugins.nvrtc import compile_cubin

        node, target = self.group.root, self.options.target
        op = node.op
        assert isinstance(op, CudaC)
        try:
            if op.shared_bytes > target.shared_bytes:
                raise ModelError(f"it needs {op.shared_bytes} bytes of shared memory, of {target.shared_bytes}")
            cubin = compile_cubin(op.source, target.arch)
        except ModelError as error:
            raise ModelError(f"Can't compile {op.function} for node '{node.origins[0]}': {error}.") from None
        inputs, results = [self.storage.dense_region(x) for x in node.inputs], self.storage.results[node]
        pointers = [*(Pointer(x.buffer, "read") for x in inputs), *(Pointer(y.buffer, "write") for y in results)]
        parameters = (
            *(f"*{dtypes.TRITON_NAMES[region.dtype][1]}" for region in (*inputs, *results)),
            *("i64" if is_wide(size) else "i32" for size in op.arguments),
        )
        # It doesn't wait for the kernels before it, so it must not be started early: `overlaps` stays False.
        kernel = Kernel(op.function, parameters, op.warps, cubin=cubin, shared_bytes=op.shared_bytes)
        return Draft(
            op.function, op.source, parameters, (*pointers, *op.arguments), op.grid, op.warps, 1, compiled=kernel
        )


def with_needed_driver(target: Target, templates: Iterable[object]) -> Target:
    """A cubin loads only on drivers of at least its compiler's major version."""
    if not any(isinstance(template, CompiledCuda) for template in templates):
        return target
    from tensorkiln.compiler.plugins.nvrtc import version

    needed = version() // 1000 * 1000
    if needed <= target.driver_version:
        return target
    log.warning("The engine needs a CUDA %s driver, since that NVRTC compiled its plugins.", cuda_version(needed))
    return replace(target, driver_version=needed)
