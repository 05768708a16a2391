"""Stand-ins for `lines`, for Triton's interpreter."""

import triton.language as tl

from tensorkiln.compiler.kernels.device import twins


def laid_out(x, layout):
    return x


def layout(run):
    return None


def await_copies():
    pass


def multiply(lefts, rights, first, dtype):
    total = tl.zeros((lefts[0].shape[0], rights[0].shape[0]), dtype)
    for step, right in rights.items():
        total = twins.dot(lefts[(int(first) + step) % len(lefts)], tl.trans(right), total, "")
    return total
