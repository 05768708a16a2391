"""Adds up the constant rows in a sum, which leaves an epilogue one load less."""

from __future__ import annotations

import numpy as np

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.primitives import Elementwise
from tensorkiln.compiler.graph.tensor import Tensor, ancestors, origins_of, scope
from tensorkiln.compiler.passes.patterns import is_reshape, is_reshape_of_rows, with_row


def with_one_bias(total: Tensor) -> Tensor | None:
    """(a + b) + d = a + (b + d), and (a + b) + (c + d) = a + (b + d) + c, for constant rows b and d."""
    if dtypes.computed_as(total.dtype) != dtypes.FLOAT32:
        return None
    with scope(origins=origins_of([*ancestors(total.inputs, lambda x: not is_reshape(x)), total])):
        if (outer := with_row(total, "add")) and (inner := _parted(outer[0])):
            return inner[0] + (inner[1] + outer[1])
        if total.op == Elementwise("add") and (a := _parted(total.inputs[0])) and (b := _parted(total.inputs[1])):
            return a[0] + (a[1] + b[1]) + b[0]
    return None


def _parted(x: Tensor) -> tuple[Tensor, np.ndarray] | None:
    """(a, b), if `x` is a + b for a constant row b, behind any reshapes that keep the rows."""
    if is_reshape_of_rows(x) and (inner := _parted(x.inputs[0])):
        return ops.reshape(inner[0], x.shape), inner[1]
    return with_row(x, "add")
