"""`@tk.plugin`, and what it makes."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.errors import Error, InputError, ModelError
from tensorkiln.network.files import PathLike
from tensorkiln.network.plugins.fields import Field, is_array, read_field

if TYPE_CHECKING:
    from tensorkiln.network.builder import Builder
    from tensorkiln.network.tensor import Operand, Tensor

Function = Callable[..., Any]
Identity = tuple[str | None, str, str, str]
LANGUAGES = ("triton", "cuda")

_defined: dict[Identity, Plugin] = {}


@dataclass(frozen=True, eq=False)
class Plugin:
    name: str
    domain: str | None  # None matches any
    version: str
    namespace: str
    kernel: str | None  # one of LANGUAGES, if `function` launches kernels
    function: Function = field(repr=False)
    composed: Function | None = field(repr=False)
    reference: Function | None = field(repr=False)
    dtypes: tuple[np.dtype, ...] = field(repr=False)
    inputs: tuple[inspect.Parameter, ...] = field(repr=False)
    fields: tuple[Field, ...] = field(repr=False)

    @property
    def identity(self) -> Identity:
        return self.domain, self.name, self.version, self.namespace

    @staticmethod
    def registered() -> list[Plugin]:
        """The built-in plugins, then all that this process has defined."""
        from tensorkiln.network.plugins.built_in import BUILT_IN

        return list(({each.identity: each for each in BUILT_IN} | _defined).values())

    @staticmethod
    def load(path: PathLike) -> list[Plugin]:
        """Run a Python file, and give the plugins among its names."""
        from tensorkiln.network.plugins.loading import read_plugins

        return list(read_plugins(path))

    def __call__(
        self,
        network: Builder,
        /,
        *inputs: Operand | None,
        name: str | None = None,
        outputs: int | None = None,
        **attributes: Any,
    ) -> Any:
        """Add this operator to `network`. Gives its output, or a tuple of several."""
        results = self.add(network, inputs, attributes, name, outputs)
        return results[0] if len(results) == 1 and outputs is None else results

    def add(
        self,
        network: Builder,
        inputs: Sequence[Operand | None],
        attributes: Mapping[str, Any],
        name: str | None = None,
        outputs: int | None = None,
    ) -> tuple[Tensor, ...]:
        from tensorkiln.network.plugins.nodes import add_node

        return add_node(self, network, inputs, attributes, name, outputs)

    def read_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute in its declared type, with defaults for those not given."""
        names = [each.name for each in self.fields]
        for unknown in sorted(given.keys() - names):
            raise ModelError(f"{self} has no attribute '{unknown}'; it has {', '.join(names) or 'none'}")
        for missing in (each for each in self.fields if each.is_required and each.name not in given):
            raise ModelError(f"{self} needs the attribute '{missing.name}'")
        values = ((each, given.get(each.name, each.default)) for each in self.fields)
        return {each.name: None if value is None else each.convert(value) for each, value in values}

    def input_at(self, place: int) -> inspect.Parameter:
        return self.inputs[min(place, len(self.inputs) - 1)]

    def arguments(self, inputs: Sequence[Any], constant: Callable[[Any], np.ndarray | None]) -> list[Any]:
        """One for each parameter, from a node's inputs. Where an array is asked for, `constant` finds it."""
        named = [each for each in self.inputs if each.kind is not each.VAR_POSITIONAL]
        if len(named) == len(self.inputs) and any(x is not None for x in inputs[len(named) :]):
            raise ModelError(f"{self} takes at most {len(named)} inputs, but got {len(inputs)}")
        arguments = []
        for place in range(len(named) if len(named) == len(self.inputs) else max(len(inputs), len(named))):
            parameter, x = self.input_at(place), inputs[place] if place < len(inputs) else None
            if x is None and place < len(named):
                if (x := parameter.default) is parameter.empty:
                    raise ModelError(f"{self} needs the input '{parameter.name}'")
            elif x is not None and is_array(parameter.annotation):
                if (x := constant(x)) is None:
                    raise ModelError(f"{self} needs a constant for its input '{parameter.name}'")
                x = np.array(x)  # the plugin's to change, while weights may be shared
            arguments.append(x)
        return arguments

    def run(self, function: Function, arguments: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        """The results of one of this plugin's functions. Whatever it raises comes back with the plugin's name."""
        keywords = self.read_attributes(attributes)
        try:
            results = function(*arguments, **keywords)
        except Exception as error:
            raise ModelError(f"{self} {describe_failure(error)}") from error
        return list(results) if isinstance(results, list | tuple) else [results]

    def __str__(self) -> str:
        return f"the plugin '{self.name}'"


def describe_failure(error: Exception) -> str:
    """With the line of the user's code that led to it."""
    package = Path(__file__).parents[2]
    frames = traceback.extract_tb(error.__traceback__)
    own = next((frame for frame in frames if not Path(frame.filename).is_relative_to(package)), None)
    place = f" at {Path(own.filename).name}:{own.lineno}" if own else ""
    what = "failed" if isinstance(error, Error) else f"raised {type(error).__name__}"
    return f"{what}{place}: {str(error).rstrip('.')}"


def plugin(
    name: str,
    *,
    domain: str | None = None,
    version: str | int = "1",
    namespace: str = "",
    kernel: Literal["triton", "cuda"] | None = None,
    dtypes: Iterable[DTypeLike] = ("float32",),
    composed: Function | None = None,
    reference: Function | None = None,
) -> Callable[[Function], Plugin]:
    """Define the ONNX operator `name` by a function of (network, *inputs, **attributes).

    Inputs annotated as `np.ndarray` must be constants, and arrive as arrays. Attributes are keyword-only.

    Args:
        domain: the node's, where "" is ONNX's own. None matches any.
        version, namespace: match the node's `plugin_version` and `plugin_namespace`.
        kernel: the function takes a `tk.Launcher` in place of the network, and launches kernels in this language.
        dtypes: the types of input that those kernels take.
        composed: a function on a network, for devices that can't run them.
        reference: a function of (*arrays, **attributes) that gives the right answers.
    """
    if not isinstance(name, str) or not name:
        raise InputError(f"Expected the operator's name, as in @tk.plugin('MyOperator'), but got {name!r}.")
    if kernel not in (None, *LANGUAGES):
        raise InputError(f"Expected kernel='triton' or 'cuda' for the plugin '{name}', but got {kernel!r}.")
    if composed and not kernel:
        raise InputError(f"The plugin '{name}' has no kernel=, so its own function is the composed form.")

    def define(function: Function) -> Plugin:
        try:
            types = tuple(np.dtype(each) for each in ([dtypes] if isinstance(dtypes, str) else dtypes))
            first, *parameters = inspect.signature(function, eval_str=True).parameters.values()
        except (AttributeError, NameError, TypeError, ValueError) as error:
            raise InputError(f"Can't read the types or the parameters of the plugin '{name}': {error}.") from error
        if first.kind > first.POSITIONAL_OR_KEYWORD or any(each.kind is each.VAR_KEYWORD for each in parameters):
            raise InputError(f"Expected the plugin '{name}' to take (network, inputs..., *, named attributes...).")
        inputs = tuple(each for each in parameters if each.kind is not each.KEYWORD_ONLY)
        fields = tuple(read_field(each, name) for each in parameters[len(inputs) :])
        own_domain = "" if domain == "ai.onnx" else domain
        forms = (function, composed if kernel else function, reference)
        made = Plugin(name, own_domain, str(version), namespace, kernel, *forms, types, inputs, fields)
        if not function.__module__.startswith("tensorkiln."):  # the built-in ones must not displace a user's
            _defined[made.identity] = made
        return made

    return define
