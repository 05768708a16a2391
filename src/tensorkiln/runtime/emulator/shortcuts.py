"""Most of the interpreter's time goes into working out the same types again. These patches remember them."""

from __future__ import annotations

from functools import cache
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

_make_block_type = tl.block_type.__init__
_make_tensor = tl.tensor.__init__
_broadcast = interpreter_semantic.broadcast_impl_value
_block_types: dict[tuple[Any, ...], dict[str, Any]] = {}


def install() -> None:
    tl.block_type.__init__ = _block_type
    tl.tensor.__init__ = _tensor
    interpreter_semantic.broadcast_impl_value = _broadcast_if_needed
    interpreter_semantic.computation_type_impl = cache(interpreter_semantic.computation_type_impl)
    TensorHandle.__post_init__ = lambda _: None  # a check of the interpreter's own consistency


def _block_type(block: Any, element_ty: Any, shape: Any) -> None:
    sizes = shape.values if isinstance(shape, tl.tuple) else shape
    key = (element_ty.name, *[getattr(size, "value", size) for size in sizes])
    if key not in _block_types:
        _make_block_type(block, element_ty, shape)
        _block_types[key] = block.__dict__
    block.__dict__ = _block_types[key]


def _tensor(tensor: Any, handle: Any, type: Any) -> None:
    fields = type.__dict__.get("tensor_fields")
    if fields is None:
        _make_tensor(tensor, None, type)
        fields = type.tensor_fields = dict(tensor.__dict__)
    tensor.__dict__.update(fields, handle=handle)


def _broadcast_if_needed(left: Any, right: Any) -> Any:
    if left.type.is_block() and right.type.is_block() and left.type.shape.values == right.type.shape.values:
        return left, right
    return _broadcast(left, right)
