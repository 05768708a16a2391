"""Tensor maps in Triton's interpreter. Their accesses become masked ones, which the emulator checks like any other."""

from __future__ import annotations

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorDescHandle, TensorHandle, interpreter_semantic

_materialize = TensorDescHandle.materialize_pointers


def install() -> None:
    TensorDescHandle.materialize_pointers = _pointers_and_mask


def descriptor(kind: str, address: int, rows: int, columns: int, stride: int) -> Any:
    block = tl.str_to_ty(kind, None).block_type
    pointer = tl.pointer_type(block.element_ty)
    base = tl.tensor(TensorHandle(np.array([address], np.uint64), pointer), pointer)
    return interpreter_semantic.make_tensor_descriptor(base, [rows, columns], [stride, 1], list(block.shape))


def _pointers_and_mask(handle: Any, offsets: Any) -> tuple[Any, Any]:
    pointers, mask = _materialize(handle, offsets)
    return pointers, TensorHandle(mask, tl.int1) if isinstance(mask, np.ndarray) else mask  # bare in Triton 3.6
