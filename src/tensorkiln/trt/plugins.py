"""TensorRT's plugin registry, over the built-in plugins and those of `@tk.plugin`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

import tensorkiln as tk
from tensorkiln.trt.base import Strict
from tensorkiln.trt.enums import Choice, LayerType, PluginFieldType
from tensorkiln.trt.layers.layer import ILayer

if TYPE_CHECKING:
    from tensorkiln.trt.translation import Translation

COMPILED_PLUGINS = (
    "TensorRT's compiled plugins and plugin classes can't be used: write it with @tk.plugin, as "
    "examples/group_norm_plugin.py does."
)
_FIELD_TYPES = {bool: "INT32", int: "INT32", float: "FLOAT32", str: "CHAR", bytes: "CHAR", np.ndarray: "FLOAT32"}


class PluginField(Strict):
    def __init__(self, name: str = "", data: Any = None, type: Choice = PluginFieldType.UNKNOWN) -> None:
        vars(self).update(name=name, data=data, type=type)

    size = property(lambda self: 0 if self.data is None else np.size(self.data))

    def _value(self) -> Any:
        """TensorRT reads raw bytes as `type`."""
        if isinstance(self.data, bytes | bytearray | memoryview) and self.type.name.startswith(("FLOAT", "INT")):
            return np.frombuffer(self.data, self.type.name.lower())
        return self.data


class PluginFieldCollection(list[PluginField]):
    pass


class IPluginV2(Strict):
    """A plugin with its fields filled in. Made by a creator."""

    def __init__(self, plugin: tk.Plugin, attributes: dict[str, Any]) -> None:
        self._plugin, self._attributes = plugin, attributes
        vars(self).update(plugin_type=plugin.name, plugin_version=plugin.version, plugin_namespace=plugin.namespace)

    def __init_subclass__(cls) -> None:
        raise tk.InputError(f"{cls.__name__} is a TensorRT plugin. {COMPILED_PLUGINS}")


class IPluginCreator(Strict):
    def __init__(self, plugin: tk.Plugin) -> None:
        self._plugin = plugin
        vars(self).update(name=plugin.name, plugin_version=plugin.version, plugin_namespace=plugin.namespace)

    def __init_subclass__(cls) -> None:
        raise tk.InputError(f"{cls.__name__} creates TensorRT plugins. {COMPILED_PLUGINS}")

    @property
    def field_names(self) -> PluginFieldCollection:
        fields = self._plugin.fields
        return PluginFieldCollection(PluginField(f.name, None, PluginFieldType[_FIELD_TYPES[f.type]]) for f in fields)

    def create_plugin(self, name: str, field_collection: Iterable[PluginField], phase: object = None) -> IPluginV2:
        given = {field.name: field._value() for field in field_collection}
        return IPluginV2(self._plugin, self._plugin.read_attributes(given))


class IPluginRegistry(Strict):
    parent_search_enabled = True

    @property
    def plugin_creator_list(self) -> list[IPluginCreator]:
        return list(map(IPluginCreator, tk.Plugin.registered()))

    all_creators = plugin_creator_list

    def get_plugin_creator(self, type: str, version: str, plugin_namespace: str = "") -> IPluginCreator | None:
        wanted = type, version, plugin_namespace
        found = [
            plugin for plugin in tk.Plugin.registered() if (plugin.name, plugin.version, plugin.namespace) == wanted
        ]
        return IPluginCreator(found[-1]) if found else None

    def get_creator(self, name: str, version: str, namespace: str = "") -> IPluginCreator | None:
        return self.get_plugin_creator(name, version, namespace)

    def register_creator(self, creator: object, plugin_namespace: str = "") -> bool:
        raise tk.InputError(f"{type(creator).__name__} can't be registered. {COMPILED_PLUGINS}")

    def load_library(self, plugin_path: str) -> list[tk.Plugin]:
        """Run a Python file that defines plugins."""
        return tk.Plugin.load(plugin_path)


def plugins_for_unknown_operators() -> list[tk.Plugin]:
    """A script names no plugins, so one that is merely defined somewhere must not replace a standard operator."""
    import onnx

    return [plugin for plugin in tk.Plugin.registered() if plugin.domain or not onnx.defs.has(plugin.name)]


def get_plugin_registry() -> IPluginRegistry:
    return IPluginRegistry()


def init_libnvinfer_plugins(logger: object, namespace: str) -> bool:
    """The built-in plugins are always there."""
    return True


class IPluginV2Layer(ILayer):
    _type = LayerType.PLUGIN_V2

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tuple[tk.Tensor, ...]:
        return add_plugin(t, self.plugin, inputs)


def add_plugin(t: Translation, plugin: IPluginV2, inputs: Iterable[tk.Tensor]) -> tuple[tk.Tensor, ...]:
    if not isinstance(plugin, IPluginV2):
        raise tk.InputError(f"Expected a plugin from creator.create_plugin, but got {plugin!r}. {COMPILED_PLUGINS}")
    return plugin._plugin.add(t.net, list(inputs), plugin._attributes)
