"""`--preprocess`: a `tk.ImageInput` as text."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import tensorkiln as tk

PREPROCESS_HELP = (
    "Take images: the model's channels, then options, as in 'rgb resize=crop mean=0.5,0.4,0.4 std=0.25'. "
    "For several inputs, repeat it with input=NAME last."
)
_NUMBERS = ("pad", "scale", "mean", "std", "crop_fraction")


def parse_preprocess(texts: Sequence[str]) -> tk.ImageInput | dict[str, tk.ImageInput]:
    parts = [text.partition(" input=") for text in texts]
    options = {name: _image_input(text) for text, _, name in parts}
    if len(options) < len(texts) or ("" in options and len(texts) > 1):
        raise tk.InputError("With several of --preprocess, each must end in input=NAME, for another input.")
    return options.get("") or options


def _image_input(text: str) -> tk.ImageInput:
    # Means and deviations are often pasted from Python, brackets and all.
    channels, *words = re.sub(r"\s*([,=/])\s*", r"\1", re.sub(r"[][()]", " ", text)).lower().split() or [""]
    known = [field.name for field in dataclasses.fields(tk.ImageInput)][1:]
    options: dict[str, Any] = {}
    for name, _, value in (word.partition("=") for word in words):
        name = name.replace("-", "_")
        if name not in known:
            raise tk.InputError(f"--preprocess has no option {name!r}. It has {', '.join(known)}.")
        options[name] = (
            _numbers(name, value) if name in _NUMBERS else {"": True, "true": True, "false": False}.get(value, value)
        )
    return tk.ImageInput(channels, **options)


def _numbers(name: str, text: str) -> float | list[float]:
    try:
        numbers = [
            float(top) / float(bottom or 1) for top, _, bottom in (part.partition("/") for part in text.split(","))
        ]
    except (ValueError, ZeroDivisionError):
        raise tk.InputError(f"Expected {name} as numbers such as 0.5, 1/255 or 1,2,3, but got {text!r}.") from None
    return numbers[0] if len(numbers) == 1 else numbers
