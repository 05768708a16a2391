"""What only a GPU can do. `twins` has the same names for the interpreter."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_producers():
    """Until here, a kernel may run beside those before it, and must touch no memory but weights."""
    gdc_wait()


@triton.jit
def wait_for_tile_stores():
    """Triton waits only until the copy engine has read a tile, not until it has written it."""
    tl.inline_asm_elementwise("cp.async.bulk.wait_group 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def start_dependents():
    gdc_launch_dependents()


@triton.jit
def prefetch(start, nbytes, share):
    """Each program starts fetching its share of `nbytes` into L2, and does not wait for it."""
    offset = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * share
    tl.inline_asm_elementwise(
        """{
        .reg .pred chosen;
        mov.u32 $0, %tid.x;
        setp.eq.u32 chosen, $0, 0;
        setp.gt.and.s32 chosen, $2, 0, chosen;
        @chosen cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=r,l,r",
        [(start + offset).to(tl.int64), tl.minimum(share, nbytes - offset).to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def convert_float(x, dtype: tl.constexpr):
    return x.to(dtype)


@triton.jit
def fast_exp2(x):
    """Flushes results below 2**-126 to zero. Keeping them, as tl.exp2 does, takes three more instructions."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def fast_tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def nearest_int8(x):
    """Saturating. The assembler makes each pair of conversions, with its packing, one instruction."""
    return tl.inline_asm_elementwise(
        """{
        .reg .s32 first, second, both;
        cvt.rni.s32.f32 first, $1;
        cvt.rni.s32.f32 second, $2;
        cvt.pack.sat.s8.s32.b32 both, second, first, 0;
        cvt.u16.u32 $0, both;
        }""",
        "=h,f,f",
        [x],
        tl.int8,
        is_pure=True,
        pack=2,
    )


@triton.jit
def larger_int8(x, y):
    """Four at a time, on sm_90 and later. Of two 16-bit numbers, the larger has the larger upper byte."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 x, y, odd, even;
        shl.b32 x, $1, 8;
        shl.b32 y, $2, 8;
        max.s16x2 odd, $1, $2;
        max.s16x2 even, x, y;
        prmt.b32 $0, odd, even, 0x3715;
        }""",
        "=r,r,r",
        [x, y],
        tl.int8,
        is_pure=True,
        pack=4,
    )


@triton.jit
def dot(a, b, total, precision: tl.constexpr):
    """`precision` matters for FP32 operands: "tf32", or "tf32x3", whose three products keep FP32's accuracy."""
    return tl.dot(a, b, total, input_precision=precision, out_dtype=total.dtype)
