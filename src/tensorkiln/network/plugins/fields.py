"""A plugin's attributes: their types, from its function's signature, and the conversion of what a node gives."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, ModelError

_SCALARS = (bool, int, float, str)


@dataclass(frozen=True)
class Field:
    name: str
    type: type  # bool, int, float, str, bytes or np.ndarray
    is_list: bool
    default: Any

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty

    def convert(self, value: Any) -> Any:
        """Exporters and TensorRT's plugin fields make no difference between a number and a list of one."""
        try:
            if self.type is np.ndarray:
                return np.asarray(value)
            if self.type in (str, bytes) and isinstance(value, np.ndarray) and value.dtype.name in ("int8", "uint8"):
                value = value.tobytes()
            items = value if isinstance(value, list | tuple | np.ndarray | np.generic) else [value]
            converted = [_exactly(self.type, item) for item in np.array(items, object).ravel().tolist()]
            if self.is_list:
                return converted
            (only,) = converted
        except (TypeError, ValueError, OverflowError):
            wanted = f"list[{self.type.__name__}]" if self.is_list else self.type.__name__
            raise ModelError(f"the attribute '{self.name}' must be {wanted}, but is {value!r:.200}") from None
        return only


def _exactly(kind: type, item: Any) -> Any:
    if kind is bytes and isinstance(item, str | bytes):
        return item.encode() if isinstance(item, str) else item
    if kind is str and isinstance(item, str | bytes):
        return (item if isinstance(item, str) else item.decode()).rstrip("\0")
    if kind in (str, bytes) or isinstance(item, str | bytes) or (kind is not float and kind(item) != item):
        raise ValueError(item)
    return kind(item)


def without_none(annotation: Any) -> Any:
    """`X` for `X | None`."""
    if typing.get_origin(annotation) not in (typing.Union, UnionType):
        return annotation
    others = [each for each in typing.get_args(annotation) if each is not NoneType]
    return others[0] if len(others) == 1 else annotation


def is_array(annotation: Any) -> bool:
    annotation = without_none(annotation)
    return np.ndarray in (annotation, typing.get_origin(getattr(annotation, "__value__", annotation)))


def read_field(parameter: inspect.Parameter, plugin: str) -> Field:
    """Typed by its annotation, or else by its default."""
    kind, default = without_none(parameter.annotation), parameter.default
    if kind is parameter.empty:
        is_list = isinstance(default, list | tuple) and len(default) > 0
        kind = type(default[0] if is_list else default)
    elif is_list := typing.get_origin(kind) in (list, tuple, Sequence):
        kind = next(iter(typing.get_args(kind)), None)
    if is_array(kind) and not is_list:
        kind = np.ndarray
    elif kind not in (*_SCALARS, bytes):
        raise InputError(
            f"The attribute '{parameter.name}' of the plugin '{plugin}' needs a type: annotate it as int, float, bool, "
            "str, bytes, a list of one of them such as list[int], or np.ndarray."
        )
    return Field(parameter.name, kind, is_list, default)
