"""A user's Triton kernel as the text of a module that stands alone, since workers can't import the user's code."""

from __future__ import annotations

import ast
import inspect
import re
import sys
import textwrap
from collections import ChainMap
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import triton
import triton.language as tl

from tensorkiln.compiler.kernels.code import INT32_REACH
from tensorkiln.errors import ModelError
from tensorkiln.network.plugins.launcher import Buffer, Launch
from tensorkiln.plan import sizes

_LIBRARIES = {"triton", "numpy", *sys.stdlib_module_names} - {"__main__"}
_JIT_TYPES = {
    "JITFunction": "triton.jit",
    "InterpretedFunction": "triton.jit",
    "ConstexprFunction": "triton.constexpr_function",
}
_OPTIONS = ("num_warps", "num_stages")


def adapter_source(name: str, launch: Launch, parameters: Sequence[Buffer | sizes.Expr]) -> str:
    """A module whose function `name` takes `parameters`, and calls the kernel with them and the launch's constants."""
    if type(launch.kernel).__name__ not in _JIT_TYPES:
        raise ModelError(f"expected a plain @triton.jit function to launch, but got {type(launch.kernel).__name__}")
    function = launch.kernel.fn
    signature = inspect.signature(function)
    keywords = {key: x for key, x in launch.keywords.items() if key not in _OPTIONS or key in signature.parameters}
    try:
        bound = signature.bind(*launch.arguments, **keywords)
    except TypeError as error:
        raise ModelError(f"the launch doesn't fit the kernel '{function.__name__}': {error}") from None
    bound.apply_defaults()
    module = _Module()
    names = {parameter: f"given_{place}" for place, parameter in enumerate(parameters)}

    def text(key: str, argument: Any) -> str:
        is_constant = "constexpr" in str(signature.parameters[key].annotation)
        if not isinstance(argument, Buffer | sizes.Expr):
            return module.literal(key, argument) if is_constant else _scalar(argument, module.literal(key, argument))
        if is_constant:
            raise ModelError(f"'{key}' is a tl.constexpr, so it can't be a tensor or an open size; see `largest`")
        return names[argument]

    call = (
        f"{module.name_for(function.__name__, launch.kernel)}({', '.join(text(*x) for x in bound.arguments.items())})"
    )
    return "\n\n".join([*module.statements, f"@triton.jit\ndef {name}({', '.join(names.values())}):\n    {call}"])


def _scalar(argument: Any, literal: str) -> str:
    """A number in the type that Triton's own launch gives it, so that the kernel can't tell fixed sizes from open."""
    if not isinstance(argument, int | float):
        return literal
    kinds = {bool: "int1", int: "int64" if abs(argument) > INT32_REACH else "int32"}
    return f"tl.full([], {literal}, tl.{kinds.get(type(argument), 'float32')})"


class _Module:
    """Collects jit functions with all the functions, constants and libraries that they name."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self._bound: dict[str, Any] = {"triton": triton, "tl": tl, "maths": None}  # the entry point's own names

    def name_for(self, wanted: str, value: Any) -> str:
        name = wanted
        while self._bound.get(name, value) is not value or re.fullmatch(r"(given|plugin|custom)_\w*[^_]", name):
            name += "_"
        if name not in self._bound:
            self._bound[name] = value
            self.statements.append(self._definition(name, value))
        return name

    def literal(self, name: str, value: Any) -> str:
        if isinstance(value, tl.constexpr):
            return self.literal(name, value.value)
        if isinstance(value, np.generic):
            return self.literal(name, value.item())
        if isinstance(value, np.dtype):
            return "tl.int1" if value == np.bool_ else f"tl.{value.name}"
        if isinstance(value, tl.dtype):
            return f"tl.{value.codegen_name()}"
        if isinstance(value, tuple | list):
            return f"({''.join(f'{self.literal(name, each)}, ' for each in value)})"
        if isinstance(value, float) and not np.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        if type(value).__name__ in _JIT_TYPES:
            return self.name_for(value.fn.__name__, value)
        raise ModelError(f"its kernel can't take '{name}', which is {value!r:.200}")

    def _definition(self, name: str, value: Any) -> str:
        if isinstance(value, ModuleType) and _is_library(value.__name__):
            return f"import {value.__name__} as {name}"
        function = getattr(value, "fn", value)
        if callable(value) and hasattr(function, "__qualname__") and _is_library(function.__module__):
            return f"from {function.__module__} import {function.__name__} as {name}"
        if decorator := _JIT_TYPES.get(type(value).__name__):
            return f"@{decorator}\n{self._function(name, value)}"
        return f"{name} = tl.constexpr({self.literal(name, value)})"

    def _function(self, name: str, jitted: Any) -> str:
        function = jitted.fn
        # `src` was read when the function was defined, and the file may have changed since.
        tree = ast.parse(getattr(jitted, "src", None) or textwrap.dedent(inspect.getsource(function))).body[0]
        assert isinstance(tree, ast.FunctionDef)
        tree.name, tree.decorator_list = name, []
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        outside = ChainMap({key: cell.cell_contents for key, cell in cells}, function.__globals__)
        own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        return ast.unparse(_Relinker(self, outside, own).visit(tree))


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


class _Relinker(ast.NodeTransformer):
    """Points each outer name in a function, and each `users_module.name`, at its definition in the new module."""

    def __init__(self, module: _Module, outside: Mapping[str, Any], own: set[str]) -> None:
        self._module, self._outside, self._own = module, outside, own

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._own or node.id not in self._outside:
            return node
        return ast.Name(self._module.name_for(node.id, self._outside[node.id]), node.ctx)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if (owner := self._users_module(node.value)) is None:
            return self.generic_visit(node)
        wanted = ast.unparse(node).replace(".", "__")
        return ast.Name(self._module.name_for(wanted, getattr(owner, node.attr)), node.ctx)

    def _users_module(self, node: ast.expr) -> ModuleType | None:
        found = None
        if isinstance(node, ast.Name) and node.id not in self._own:
            found = self._outside.get(node.id)
        elif isinstance(node, ast.Attribute):
            found = getattr(self._users_module(node.value), node.attr, None)
        return found if isinstance(found, ModuleType) and not _is_library(found.__name__) else None
