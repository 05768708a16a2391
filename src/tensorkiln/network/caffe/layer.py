"""What the function that translates one kind of layer is given, and the table of those functions.

A network is translated at the shapes that its prototxt declares, so that weights can be checked against them.
The operators must hold for any batch and image size all the same: they take such sizes from `Shape`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import onnx_ir as ir

from tensorkiln.errors import ModelError
from tensorkiln.network.network import Network
from tensorkiln.network.tensor import Tensor

# Takes the layer and its bottoms, and gives its top or tops.
Translation = Callable[..., Tensor | Sequence[Tensor]]
Function = TypeVar("Function", bound=Translation)

TRANSLATIONS: dict[str, Translation] = {}


def type_key(layer_type: str) -> str:
    """The same for "InnerProduct" and the old format's INNER_PRODUCT."""
    return layer_type.replace("_", "").lower()


def translates(*layer_types: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys(map(type_key, layer_types), function))
        return function

    return register


@dataclass
class Layer:
    net: Network
    spec: Any  # its entry in the prototxt
    blobs: list[np.ndarray]  # those not yet taken
    has_caffemodel: bool

    def weight(self, *shape: int) -> np.ndarray:
        """Take the next blob, which must have `shape`. Old files pad every shape to four axes with ones."""
        require(self.has_caffemodel, "it needs weights, but no caffemodel is given.")
        if not self.blobs:
            raise ModelError(f"it needs a weight of shape {shape}, which the caffemodel lacks under this name.")
        blob = self.blobs.pop(0)
        if [size for size in blob.shape if size != 1] != [size for size in shape if size != 1]:
            raise ModelError(f"it needs a weight of shape {shape}, but the caffemodel's has shape {blob.shape}.")
        return blob.reshape(shape)


def shape_of(x: Tensor) -> tuple[int, ...]:
    """The shape at the declared input size."""
    if x.shape is None or not all(isinstance(size, int) for size in x.shape):
        raise ModelError("it reads a blob whose size depends on the data.")
    return cast(tuple[int, ...], x.shape)


def with_shape(x: Tensor, shape: Sequence[int | None]) -> Tensor:
    """Record the shape at the declared input size, where ONNX can't infer it."""
    x.value.shape = ir.Shape(shape)
    return x


def axis_of(x: Tensor, axis: int) -> int:
    rank = len(shape_of(x))
    require(-rank <= axis < rank, f"axis {axis} is out of range for its input of shape {x.shape}.")
    return axis % rank


def along(values: np.ndarray, x: Tensor, axis: int) -> np.ndarray:
    """`values`, shaped to broadcast against `x` from `axis` on."""
    return values.reshape(values.shape + (1,) * (len(shape_of(x)) - axis - values.ndim))


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ModelError(problem)
