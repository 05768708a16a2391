"""Arithmetic that means the same compiled and interpreted.

The interpreter lacks libdevice and inline PTX, and is wrong in bf16 and FP8, so those parts have NumPy twins.
"""

import triton
import triton.language as tl

from tensorkiln.compiler.kernels.device import norms
from tensorkiln.compiler.kernels.device.images import sample_image

if triton.knobs.runtime.interpret:
    from tensorkiln.compiler.kernels.device import twins as hardware
    from tensorkiln.compiler.kernels.device import twins as library
else:
    from triton.language.extra.cuda import libdevice as library

    from tensorkiln.compiler.kernels.device import hardware

__all__ = ["norms", "sample_image"]

convert_float = hardware.convert_float
dot = hardware.dot
fast_exp2 = hardware.fast_exp2
fast_tanh = hardware.fast_tanh
larger_int8 = hardware.larger_int8
nearest_int8 = hardware.nearest_int8
prefetch = hardware.prefetch
start_dependents = hardware.start_dependents
wait_for_producers = hardware.wait_for_producers
wait_for_tile_stores = hardware.wait_for_tile_stores
acos, acosh, asin, asinh = library.acos, library.acosh, library.asin, library.asinh
atan, atanh, cos, cosh = library.atan, library.atanh, library.cos, library.cosh
erf, expm1, log, log1p = library.erf, library.expm1, library.log, library.log1p
rint, sin, sinh, tan, tanh = library.rint, library.sin, library.sinh, library.tan, library.tanh


@triton.jit
def size_from(argument):
    """An open size, which comes as it is, or as minus the address of an int32 that holds it."""
    held = tl.load((-argument).to(tl.pointer_type(tl.int32)), argument < 0, 0)
    return tl.where(argument < 0, held, argument.to(tl.int32))


@triton.jit
def cast(x, dtype: tl.constexpr):
    if dtype == tl.int1:
        return x != 0
    elif dtype.is_floating() and x.dtype.is_floating():
        return convert_float(x, dtype)
    elif dtype.is_floating() and dtype.primitive_bitwidth < 32:
        return convert_float(x.to(tl.float32), dtype)
    elif x.dtype.is_floating() and dtype.primitive_bitwidth < 32:
        return x.to(tl.int32).to(dtype)  # wraps like the host; a direct conversion out of range is undefined
    else:
        return x.to(dtype)


@triton.jit
def dequantize(x, zero, scale):
    """(x - zero) * scale"""
    if x.dtype == tl.int8:
        return (x.to(tl.float32) - zero) * scale
    else:
        return cast(x, tl.float32) * scale - zero * scale  # one instruction for each element


@triton.jit
def exp(x):
    return tl.exp(x)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


# These three take one special-function instruction each. A multiprocessor does only 16 of those a cycle.
@triton.jit
def fast_silu(x, slope: tl.constexpr):
    """x * sigmoid(slope * x)"""
    half = x * 0.5
    return half * fast_tanh(x * (0.5 * slope)) + half


@triton.jit
def fast_tanh_gelu(x):
    half = x * 0.5
    return half * fast_tanh(x * (x * x * 0.035677408 + 0.79788456)) + half


@triton.jit
def fast_gelu(x):
    """max(x, 0) - |x| * P(normal > |x|), within 2e-6. The polynomial is a fit to that probability's log2."""
    a = tl.minimum(tl.abs(x), 8.0)
    power = ((((a * -0.00042586047 + 0.0068378648) * a - 0.051444518) * a - 0.4601297) * a - 1.1508619) * a - 1.0000091
    return maximum(x, 0.0) - a * fast_exp2(power)


@triton.jit
def sqrt(x):
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)


@triton.jit
def pow(x, y):
    x, y = tl.broadcast(x, y)
    return library.pow(x, y)


@triton.jit
def divide(x, y):
    """Correctly rounded, which `/` is not: it gives 41 / 41 < 1. Integers divide toward zero."""
    if x.dtype == tl.float32:
        x, y = tl.broadcast(x, y)
        return tl.div_rn(x, y)
    elif x.dtype == tl.float64:
        return x / y
    else:
        return x // y


@triton.jit
def remainder(x, y):
    if x.dtype.is_floating():
        x, y = tl.broadcast(x, y)
        return library.fmod(x, y)
    else:
        return x % y


@triton.jit
def floor_divide(x, y):
    quotient = x // y
    return quotient - ((quotient * y != x) & ((x < 0) != (y < 0))).to(quotient.dtype)


@triton.jit
def add(x, y):
    return x + y


@triton.jit
def mul(x, y):
    return x * y


@triton.jit
def maximum(x, y):
    if x.dtype.is_floating():
        return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.maximum(x, y)


@triton.jit
def minimum(x, y):
    if x.dtype.is_floating():
        return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.minimum(x, y)
