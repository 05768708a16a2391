"""Add inputs, constants and operators to a model."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from tensorkiln.errors import ModelError
from tensorkiln.network import schemas
from tensorkiln.network.graphs import Names, all_nodes, all_values
from tensorkiln.network.tensor import Operand, Tensor


class Builder:
    def __init__(self, model: ir.Model) -> None:
        self.model = model

    @property
    def opset(self) -> int:
        return self.model.opset_imports[""]

    def input(self, name: str, shape: Sequence[int | str | None], dtype: DTypeLike = np.float32) -> Tensor:
        """Add an input. A size given as a name or None is open."""
        element_type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
        sizes = [size if isinstance(size, str | None) else int(size) for size in shape]
        value = ir.Value(name=self._claim(name), type=element_type, shape=ir.Shape(sizes))
        self.model.graph.inputs.append(value)
        return Tensor(self, value)

    def constant(self, array: ArrayLike, name: str | None = None) -> Tensor:
        """Add a copy of `array`, in its own type."""
        name = self._claim(name) if name else self._tensor_names.fresh("constant")
        tensor = ir.tensor(np.array(array, order="C"), name=name)
        value = ir.Value(
            name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
        )
        self.model.graph.register_initializer(value)
        return Tensor(self, value)

    @overload
    def op(self, op_type: str, /, *inputs: Operand | None, outputs: None = None, **keywords: Any) -> Tensor: ...

    @overload
    def op(self, op_type: str, /, *inputs: Operand | None, outputs: int, **keywords: Any) -> tuple[Tensor, ...]: ...

    def op(
        self,
        op_type: str,
        /,
        *inputs: Operand | None,
        outputs: int | None = None,
        name: str | None = None,
        domain: str = "",
        **keywords: Any,
    ) -> Tensor | tuple[Tensor, ...]:
        """Add any ONNX operator. Keywords are its attributes or named inputs; `outputs=n` gives a tuple of n.

        Numbers and arrays become constants of the type needed. `name` goes to the node and its first output.
        """
        keywords = {keyword: argument for keyword, argument in keywords.items() if argument is not None}
        schema = None if domain else schemas.find_schema(op_type, self.opset)
        if schema:
            operands, attributes = schemas.split_arguments(schema, inputs, keywords)
        else:
            operands, attributes = list(inputs), [schemas.make_attribute(*item) for item in keywords.items()]
            self.model.opset_imports.setdefault(domain, 1)

        def value_of(place: int, operand: Operand | None) -> ir.Value | None:
            if operand is None:
                return None
            if isinstance(operand, Tensor):
                return self._own(operand)
            return self.constant(schemas.constant_for(schema, place, operands) if schema else np.asarray(operand)).value

        values = [value_of(*entry) for entry in enumerate(operands)]
        first = self._claim(name) if name else self._tensor_names.fresh(op_type)
        names = [first, *(self._tensor_names.fresh(first) for _ in range(1, outputs or 1))]
        results = [ir.Value(name=each) for each in names]
        node = ir.Node(domain, op_type, values, attributes, outputs=results, name=self._node_names.fresh(first))
        self.model.graph.append(node)
        try:
            if schema:
                schemas.infer_outputs(schema, node, self.opset)
        except ModelError:
            self.model.graph.remove(node, safe=True)
            self._tensor_names.taken.difference_update(names)
            self._node_names.taken.discard(node.name)
            raise
        tensors = tuple(Tensor(self, value) for value in results)
        return tensors[0] if outputs is None else tensors

    @cached_property
    def _tensor_names(self) -> Names:
        return Names(value.name for value in all_values(self.model))

    @cached_property
    def _node_names(self) -> Names:
        return Names(node.name for node in all_nodes(self.model))

    def _claim(self, name: str) -> str:
        if name in self._tensor_names.taken:
            raise ModelError(f"The network already has a tensor named '{name}'.")
        return self._tensor_names.fresh(name)

    def _own(self, tensor: Tensor) -> ir.Value:
        if tensor.network is not self:
            raise ModelError(f"Tensor '{tensor.name}' belongs to another network.")
        return tensor.value


def not_found(what: str, name: str, known: Iterable[str | None]) -> ModelError:
    close = difflib.get_close_matches(name, [each for each in known if each])
    hint = f" Close names: {', '.join(map(repr, close))}." if close else ""
    return ModelError(f"The network has no {what} named '{name}'.{hint}")
