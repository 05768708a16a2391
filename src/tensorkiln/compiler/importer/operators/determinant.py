"""Det."""

from __future__ import annotations

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.launching import covering, launch
from tensorkiln.compiler.importer.registry import operator
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes

TILE = 4096  # holds at least one whole row


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    size = ops.require_equal(x.shape[-2], x.shape[-1], "the rows and columns of the matrices")
    if sizes.highest(size) > TILE:
        raise ModelError(f"matrices may have at most {TILE} rows, but these may have {sizes.highest(size)}")
    dtype, width = dtypes.computed_as(x.dtype), covering(size, 2)
    rows = min(width, TILE // width)
    result, _ = launch(
        "determinant.eliminate",
        [x],
        [(x.shape[:-2], dtype), (x.shape, dtype)],
        grid=[sizes.product(x.shape[:-2])],
        arguments=[size, rows, width],
        warps=covering(rows * width // 256, 1, 8),
    )
    return ops.cast(result, x.dtype)
