"""What `plugins=` may hold: plugins, modules and Python files."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from tensorkiln.errors import InputError
from tensorkiln.network.plugins.built_in import BUILT_IN
from tensorkiln.network.plugins.definition import Identity, Plugin, describe_failure


def read_plugins(given: Any) -> tuple[Plugin, ...]:
    """Without the built-in ones, which are always there."""
    is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    found: dict[Identity, Plugin] = {}
    for plugin in (each for item in (given if is_several else [given]) for each in _plugins_in(item)):
        if plugin not in BUILT_IN and found.setdefault(plugin.identity, plugin) is not plugin:
            raise InputError(f"Two plugins are named '{plugin.name}', with the same domain, version and namespace.")
    return tuple(found.values())


def _plugins_in(item: Any) -> list[Plugin]:
    if isinstance(item, Plugin):
        return [item]
    if not isinstance(item, ModuleType | str | os.PathLike):
        raise InputError(f"Expected plugins as @tk.plugin functions, modules or Python files, but got {item!r}.")
    module = item if isinstance(item, ModuleType) else _run_file(Path(item).expanduser())
    if not (plugins := [value for value in vars(module).values() if isinstance(value, Plugin)]):
        raise InputError(f"'{getattr(module, '__file__', module.__name__)}' defines no plugin with @tk.plugin.")
    return plugins


def _run_file(path: Path) -> ModuleType:
    """As a script is run: from its text as it is now, and able to import its neighbours."""
    if path.suffix.lower() != ".py" and {".so", ".dll"} & {suffix.lower() for suffix in path.suffixes}:
        raise InputError(
            f"'{path}' is a compiled library, and TensorRT's compiled plugins can't be loaded. Write the plugin in "
            "Python, as in examples/group_norm_plugin.py; its CUDA C kernels can be kept."
        )
    try:
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"Can't read the plugin file '{path}': {error.strerror}.") from error
    path = path.resolve()
    module = ModuleType(f"tensorkiln_plugin_{xxhash.xxh3_64_hexdigest(os.fsencode(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise InputError(f"The plugin file '{path}' {describe_failure(error)}.") from error
    finally:
        sys.path.remove(str(path.parent))
    return module
