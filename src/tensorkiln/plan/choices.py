"""Options that take one of a few words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import InputError

_SPELLINGS = {"grey": "gray", "centre": "center"}


def read_choice(what: str, value: Any, choices: Sequence[Any]) -> Any:
    if isinstance(value, str):
        value = _SPELLINGS.get(value.lower(), value.lower())
    if not (value is None or isinstance(value, str | bool)) or value not in choices:
        raise InputError(f"Expected {what} to be one of {', '.join(map(repr, choices))}, but got {value!r}.")
    return value
