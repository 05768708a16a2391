"""What all of TensorRT's objects share: they work in `with`, and refuse by name what they don't have."""

from __future__ import annotations

from typing import Any, TypeVar

import tensorkiln as tk

_Self = TypeVar("_Self")


class Unsupported(tk.InputError, AttributeError):
    """A call or setting that TensorKiln lacks. Libraries that probe with `hasattr` see that it is missing."""


def unsupported(what: str, why: str = "") -> Unsupported:
    return Unsupported(f"TensorKiln has no {what}. {why or 'See docs/from-tensorrt.md for what it offers.'}")


class Scoped:
    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Like TensorRT 8 and later, it frees nothing: that happens when the object is dropped."""


class Strict(Scoped):
    """A setting that nothing would read is an error. Settings exist as class attributes, or in `vars(self)`."""

    def __getattr__(self, name: str) -> Any:
        raise unsupported(f"{type(self).__name__}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name.startswith("_") or name in vars(self) or hasattr(type(self), name)):
            raise unsupported(f"{type(self).__name__}.{name}")
        object.__setattr__(self, name, value)


class Only:
    """A setting that can have only one value."""

    def __init__(self, value: Any, why: str) -> None:
        self._value, self._why = value, why

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{owner.__name__}.{name}"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._value

    def __set__(self, instance: object, value: Any) -> None:
        if value != self._value:
            raise tk.InputError(f"TensorKiln can't set {self._name} to {value}. {self._why}")


def alias(name: str) -> Any:
    """Another name for an attribute."""
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def item(items: Any, index: int) -> Any:
    """TensorRT's getters give None past the end."""
    return items[index] if 0 <= index < len(items) else None
