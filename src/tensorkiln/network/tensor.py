"""A handle on a tensor of a network, with arithmetic that adds layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Union

import numpy as np
import onnx_ir as ir

if TYPE_CHECKING:
    from tensorkiln.network.builder import Builder

Operand = Union["Tensor", np.ndarray, np.generic, float, Sequence[Any]]


@dataclass(frozen=True, repr=False)
class Tensor:
    network: Builder
    value: ir.Value

    # Makes `array + tensor` call `__radd__` once, and not once for each element.
    __array_ufunc__ = None

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def dtype(self) -> np.dtype | None:
        """None where it is unknown, as after a custom operator."""
        return None if self.value.dtype is None else self.value.dtype.numpy()

    @property
    def shape(self) -> tuple[int | str | None, ...] | None:
        """An open size is its name, or None if it has none. The whole is None where the rank is unknown."""
        if self.value.shape is None:
            return None
        return tuple(size if isinstance(size, int) else size.value for size in self.value.shape)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.dtype}, {self.shape})"

    def __add__(self, other: Operand) -> Tensor:
        return self.network.op("Add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return self.network.op("Add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return self.network.op("Sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self.network.op("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self.network.op("Mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return self.network.op("Mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.network.op("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.network.op("Div", other, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return self.network.op("MatMul", self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return self.network.op("MatMul", other, self)

    def __pow__(self, exponent: Operand) -> Tensor:
        return self.network.op("Pow", self, exponent)

    def __neg__(self) -> Tensor:
        return self.network.op("Neg", self)
