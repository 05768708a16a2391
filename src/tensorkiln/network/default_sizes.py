"""Sizes that open dimensions take unless `shapes=` says otherwise. They travel in the model's metadata."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

_PREFIX = "tensorkiln.default_size."


def default_sizes(model: ir.Model) -> dict[str, int]:
    entries = model.metadata_props.items()
    return {
        key.removeprefix(_PREFIX): int(size) for key, size in entries if key.startswith(_PREFIX) and size.isdecimal()
    }


def set_default_sizes(model: ir.Model, sizes: Mapping[str, int]) -> None:
    model.metadata_props.update({_PREFIX + name: str(size) for name, size in sizes.items()})
