"""Triton's interpreter, made to use the emulator's memory, and relieved of its worst overheads.

Import this only where TRITON_INTERPRET is set: it changes Triton for the whole process.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

from tensorkiln.plan.program import Kernel
from tensorkiln.runtime.emulator import reductions, shortcuts, tensor_maps
from tensorkiln.runtime.emulator.memory import AddressSpace, EmulationError
from tensorkiln.runtime.sources import load_module

_scalar_numpy_type = cache(interpreter._get_np_dtype)
_triton_dot = InterpreterBuilder.create_dot
_ATOMICS: dict[str, Callable[[Any, Any], Any]] = {
    "ADD": np.add,
    "FADD": np.add,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "UMIN": lambda old, new: np.where(_unsigned(new) < _unsigned(old), new, old),
    "UMAX": lambda old, new: np.where(_unsigned(new) > _unsigned(old), new, old),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "XCHG": lambda old, new: new,
}


def interpret(
    kernel: Kernel,
    arguments: Sequence[Any],
    space: AddressSpace,
    grid: Sequence[int],
    programs: Iterable[Sequence[int]],
) -> None:
    """Run the kernel once for each program id. A tensor map's argument is its `matrix`."""
    function = getattr(load_module(kernel.source), kernel.name).rewrite()
    tensors = [
        tensor_maps.descriptor(kind, *value) if isinstance(value, tuple) else _scalar(value, kind)
        for value, kind in zip(arguments, kernel.parameters, strict=True)
    ]
    interpreter_builder.space = space
    interpreter_builder.set_grid_dim(*grid)
    with np.errstate(all="ignore"):
        for program in programs:
            interpreter_builder.set_grid_idx(*program)
            function(*tensors)


def _numpy_type(dtype: Any) -> np.dtype:
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _scalar_numpy_type(dtype.scalar)


def _scalar(value: int, kind: str) -> Any:
    dtype = tl.str_to_ty(kind, None)
    limits = np.iinfo(_numpy_type(dtype))
    if not limits.min <= value <= limits.max:
        raise EmulationError(f"is given {value} for a parameter of type {kind}")
    return tl.tensor(TensorHandle(np.array([value], _numpy_type(dtype)), dtype), dtype)


def _unsigned(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def _spread(handle: Any, like: Any) -> np.ndarray:
    return handle.data if handle.data.shape == like.data.shape else np.broadcast_to(handle.data, like.data.shape)


def _masked_load(builder: Any, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
    element = pointers.get_element_ty()
    dtype = _numpy_type(element)
    if mask is None or mask.data.all():
        return TensorHandle(builder.space.load(pointers.data, dtype), element)
    chosen = _spread(mask, pointers).astype(bool, copy=False)
    values = np.zeros(chosen.shape, dtype) if other is None else _spread(other, pointers).astype(dtype, order="C")
    values[chosen] = builder.space.load(pointers.data[chosen], dtype)
    return TensorHandle(values, element)


def _masked_store(builder: Any, pointers: Any, value: Any, mask: Any, *_: Any) -> None:
    chosen = ... if mask is None or mask.data.all() else _spread(mask, pointers).astype(bool, copy=False)
    dtype = _numpy_type(pointers.get_element_ty())
    builder.space.store(pointers.data[chosen], _spread(value, pointers)[chosen].astype(dtype, copy=False))


def _atomic(builder: Any, pointers: Any, mask: Any, combine: Callable[..., Any], *operands: Any) -> Any:
    addresses = pointers.data.ravel()
    values = [_spread(operand, pointers).ravel() for operand in operands]
    old = np.zeros_like(values[0])
    waiting = np.arange(addresses.size) if mask is None else np.flatnonzero(_spread(mask, pointers))
    while waiting.size:  # lanes with the same address take turns
        _, firsts = np.unique(addresses[waiting], return_index=True)
        lanes, waiting = waiting[firsts], np.delete(waiting, firsts)
        old[lanes] = builder.space.load(addresses[lanes], old.dtype)
        builder.space.store(addresses[lanes], combine(old[lanes], *(value[lanes] for value in values)))
    return TensorHandle(old.reshape(pointers.data.shape), operands[0].dtype.scalar)


def _atomic_update(builder: Any, operation: Any, pointers: Any, value: Any, mask: Any, *_: Any) -> Any:
    return _atomic(builder, pointers, mask, _ATOMICS[operation.name], value)


def _compare_and_swap(builder: Any, pointers: Any, expected: Any, value: Any, *_: Any) -> Any:
    def swap(old: np.ndarray, wanted: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.where(_unsigned(old) == _unsigned(wanted), new, old)

    return _atomic(builder, pointers, None, swap, expected, value)


def _dot(builder: Any, a: Any, b: Any, total: Any, *options: Any) -> Any:
    if total.data.dtype != np.int32:
        return _triton_dot(builder, a, b, total, *options)
    # Exact for 8-bit operands, and NumPy has a fast matmul only for floats.
    product = np.matmul(a.data, b.data, dtype=np.float64).astype(np.int64).astype(np.int32)
    return TensorHandle(product + total.data, total.dtype.scalar)


def _erf(builder: Any, x: Any) -> Any:
    values = np.fromiter(map(math.erf, x.data.ravel().tolist()), x.data.dtype, x.data.size)
    return TensorHandle(values.reshape(x.data.shape), x.dtype.scalar)


def _install() -> None:
    # Triton patches its language again at every launch and every call of a helper. Once is enough.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    interpreter._get_np_dtype = _numpy_type
    # This check repeats each integer operation in 64 bits, and then reports nothing outside debug mode.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    # Triton 3.6 converts a one-element array to int, which NumPy no longer allows.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    shortcuts.install()
    tensor_maps.install()
    interpreter.ReduceOps.generic_reduce = reductions.reduce
    interpreter.ScanOps.generic_scan = reductions.scan
    replacements = {
        "create_load": lambda builder, pointers, *_: _masked_load(builder, pointers, None, None),
        "create_store": lambda builder, pointers, value, *_: _masked_store(builder, pointers, value, None),
        "create_masked_load": _masked_load,
        "create_masked_store": _masked_store,
        "create_atomic_rmw": _atomic_update,
        "create_atomic_cas": _compare_and_swap,
        "create_dot": _dot,
        "create_erf": _erf,
    }
    for name, function in replacements.items():
        setattr(InterpreterBuilder, name, function)


_install()
