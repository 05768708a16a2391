"""`tk.check_plugin`: compare a plugin with its reference, without a model around it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.build.api import build
from tensorkiln.build.differences import Verification, compare
from tensorkiln.build.request import choose_target, kernel_languages
from tensorkiln.build.shapes import read_shapes
from tensorkiln.build.verify import default_tolerance, verify
from tensorkiln.errors import InputError, ModelError
from tensorkiln.network.network import Network
from tensorkiln.network.plugins.definition import Plugin
from tensorkiln.network.plugins.fields import is_array
from tensorkiln.runtime.devices import gpu_count


def check_plugin(
    plugin: Plugin,
    *arrays: np.ndarray | None,
    attributes: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    **options: Any,
) -> Verification:
    """Run `plugin` on `arrays`, and compare it with its NumPy reference, or else with its composed form.

    `options` are those of `tk.build`. The device is the GPU, or without one the emulator. Inputs are named as the
    function's parameters, so that `shapes={"x": tk.Range(...)}` checks a kernel with open sizes.
    """
    if not isinstance(plugin, Plugin):
        raise InputError(f"Expected a @tk.plugin function, but got {plugin!r}.")
    if not plugin.reference and not (plugin.kernel and plugin.composed):
        raise InputError(f"There is nothing to check {plugin} against. Give it a reference=.")
    options = {"device": None, "cache_dir": None, "effort": 0, **options}
    options["device"] = options["device"] or ("cuda" if gpu_count() else "emulator")
    if plugin.kernel not in (None, *kernel_languages(choose_target(options["device"], None)[1])):
        raise InputError(
            f"The kernel of {plugin} can't run on the device '{options['device']}', so it can't be checked."
        )
    network, feed = Network(), {}
    inputs: list[Any] = []
    for place, array in enumerate(arrays):
        parameter = plugin.input_at(place)
        if array is None or is_array(parameter.annotation):
            inputs.append(array)
            continue
        name = parameter.name + (str(place) if parameter.kind is parameter.VAR_POSITIONAL else "")
        feed[name] = array = np.asarray(array)
        inputs.append(network.input(name, _declared(name, array.shape, options.get("shapes")), array.dtype))
    for number, result in enumerate(plugin.add(network, inputs, attributes or {})):
        network.output(result, f"output {number}")
    if not plugin.reference:
        return replace(verify(network, feed, tolerance=tolerance, **options), against="its composed form")

    with build(network, **options) as engine:
        actual = engine.run(feed)
    copies = [None if array is None else np.array(array) for array in arrays]
    try:
        expected = plugin.run(plugin.reference, plugin.arguments(copies, np.asarray), attributes or {})
    except ModelError as error:
        raise ModelError(f"The reference fails: {error}.") from error
    if len(expected) != len(actual):
        raise ModelError(f"The reference of {plugin} gives {len(expected)} outputs, not {len(actual)}.")
    limit = default_tolerance(network.model, options) if tolerance is None else tolerance
    pairs = zip(actual.items(), expected, strict=True)
    differences = tuple(compare(name, ours, np.asarray(theirs), limit) for (name, ours), theirs in pairs)
    return Verification(differences, limit, against=f"the reference of {plugin}")


def _declared(name: str, shape: tuple[int, ...], shapes: Any) -> list[int | str]:
    """Open where `shapes=` gives this input a range."""
    entry = read_shapes(shapes)[0].get(name)
    bounds = entry if isinstance(entry, list) else [entry]
    is_open = [each is not None and each.low != each.high for each in bounds] + [False] * len(shape)
    return [f"{name}[{axis}]" if is_open[axis] else size for axis, size in enumerate(shape)]
