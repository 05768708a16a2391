"""What only a GPU can do. `twins` has the same names for the interpreter."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait


@triton.jit
def wait_for_producers():
    """Until here, a kernel may run beside those before it, and must touch no memory but weights."""
    gdc_wait()


@triton.jit
def convert_float(x, dtype: tl.constexpr):
    return x.to(dtype)


@triton.jit
def fast_tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def dot(a, b, total, precision: tl.constexpr):
    """`precision` matters for FP32 operands: "tf32", or "tf32x3", whose three products keep FP32's accuracy."""
    return tl.dot(a, b, total, input_precision=precision, out_dtype=total.dtype)
