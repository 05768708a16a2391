"""A convolution that goes down an image line by line, in Gluon, for Hopper. `line_twins` is for the interpreter."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tensorkiln.compiler.kernels.device import rings, teams

laid_out = gl.convert_layout


@gluon.constexpr_function
def layout(run):
    """What tensor cores give each thread of every other 8 rows, where the columns were dealt in runs."""
    return gl.BlockedLayout([1, run], [8, 4], [4, 1], [1, 0])


@gluon.jit
def await_copies():
    """Also waits until every warp is done with its last product, whose oldest line can then be overwritten."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    hopper.fence_async_shared()
    rings.meet()


@gluon.jit
def multiply(lefts, rights, first, dtype: gl.constexpr):
    """All steps of `rights`, with those from `first` on in the ring `lefts`."""
    sums: gl.constexpr = teams.product_layout(rights.shape[1], rights.dtype.primitive_bitwidth)
    total = gl.full([lefts.shape[1], rights.shape[1]], 0, dtype, sums)
    steps: gl.constexpr = rights.shape[0]
    for step in gl.static_range(steps):
        left, right = lefts.index((first + step) % lefts.shape[0]), rights.index(step).permute((1, 0))
        total = hopper.warpgroup_mma(left, right, total, use_acc=step > 0, is_async=True)
    return hopper.warpgroup_mma_wait(0, (total,))
