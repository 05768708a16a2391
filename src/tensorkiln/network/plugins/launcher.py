"""What a kernel plugin's function works with. Nothing runs here: its launches are only written down."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.errors import ModelError
from tensorkiln.network.plugins.definition import Plugin
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size

WARP = 32
_MOST_THREADS = 1024
_MOST_GRID = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense, row-major tensor on the device. Its open sizes take +, -, *, // and %."""

    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)


@dataclass(frozen=True)
class Room:
    """Memory that a kernel is to write."""

    shape: Shape
    dtype: np.dtype
    is_output: bool


@dataclass(frozen=True)
class CudaKernel:
    """The `__global__` function `name` in CUDA C++ `source`, run in blocks of `threads`."""

    source: str
    name: str
    threads: int = 256
    shared_bytes: int = 0  # for `extern __shared__`


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: Shape
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    written: Mapping[Buffer, Room]  # among the arguments

    @property
    def given(self) -> tuple[Any, ...]:
        return (*self.arguments, *self.keywords.values())


@dataclass
class Launcher:
    language: str | None
    launches: list[Launch] = field(default_factory=list)
    requirements: list[tuple[Size, Size, str]] = field(default_factory=list)

    def output(self, shape: Sequence[Size], dtype: DTypeLike) -> Room:
        """As an argument of `launch`, a tensor that the kernel fills and the launch gives back."""
        return Room(_shape(shape), np.dtype(dtype), is_output=True)

    def workspace(self, shape: Sequence[Size], dtype: DTypeLike = np.uint8) -> Room:
        """As an argument of `launch`, scratch memory. It holds anything at the start."""
        return Room(_shape(shape), np.dtype(dtype), is_output=False)

    def largest(self, size: Size) -> int:
        """The most that `size` can be in this engine."""
        return sizes.highest(size)

    def require_equal(self, left: Size, right: Size, what: str) -> None:
        """Refuse other sizes: when building if they are fixed, or else at each run."""
        self.requirements.append((sizes.as_size(left), sizes.as_size(right), what))

    def launch(self, kernel: Any, grid: Sequence[Size] | Size, /, *arguments: Any, **keywords: Any) -> Any:
        """Run `kernel`, which may only read the tensors among its arguments. Gives its output, or a tuple of them."""
        self._check_kernel(kernel, keywords)
        grid = _shape(grid)
        if not 1 <= len(grid) <= len(_MOST_GRID) or any(map(operator.gt, map(sizes.typical, grid), _MOST_GRID)):
            raise ModelError(f"a grid has one to three sizes, of at most {_MOST_GRID}, but got {grid}")
        written: dict[Buffer, Room] = {}

        def placed(argument: Any) -> Any:
            if not isinstance(argument, Room):
                return argument.item() if isinstance(argument, np.generic) else argument
            written[buffer := Buffer(argument.shape, argument.dtype)] = argument
            return buffer

        arguments, keywords = tuple(map(placed, arguments)), {key: placed(x) for key, x in keywords.items()}
        if not (outputs := tuple(buffer for buffer, room in written.items() if room.is_output)):
            raise ModelError("a launch needs an output(shape, dtype) among its arguments")
        for size, most in zip(grid, _MOST_GRID, strict=False):
            self.require_equal(size, sizes.minimum(size, most), "a size of the grid and the part that CUDA allows")
        self.launches.append(Launch(kernel, grid, arguments, keywords, written))
        return outputs[0] if len(outputs) == 1 else outputs

    def _check_kernel(self, kernel: Any, keywords: Mapping[str, Any]) -> None:
        if isinstance(kernel, CudaKernel) != (self.language == "cuda"):
            wanted = "a tk.CudaKernel" if self.language == "cuda" else "a @triton.jit function"
            raise ModelError(f"kernel={self.language!r} launches {wanted}, but got {type(kernel).__name__}")
        if isinstance(kernel, CudaKernel):
            if keywords:
                raise ModelError(f"a CUDA kernel takes its arguments by position, but got {', '.join(keywords)}")
            if kernel.threads not in range(WARP, _MOST_THREADS + 1, WARP):
                raise ModelError(f"threads must be a multiple of {WARP} to {_MOST_THREADS}, but is {kernel.threads}")


def _shape(given: Any) -> Shape:
    extents = given if isinstance(given, Sequence) else [given]
    shape = tuple(size if isinstance(size, sizes.Expr) else operator.index(size) for size in extents)
    if any(sizes.highest(size) < 0 for size in shape):
        raise ModelError(f"sizes can't be negative, but got {shape}")
    return shape


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def working_type(plugin: Plugin, own: np.dtype, preferred: np.dtype | None) -> np.dtype:
    """The type in which the kernels get an input. Floats are converted to one that they take."""
    choices = [own]
    if is_float(own):
        first = [] if preferred is None or own == np.float64 else [preferred]
        choices = [*first, own, np.dtype(np.float32), *filter(is_float, plugin.dtypes)]
    for dtype in choices:
        if dtype in plugin.dtypes:
            return dtype
    raise ModelError(f"{plugin} takes {', '.join(each.name for each in plugin.dtypes)}, but an input is {own}")


def trace(plugin: Plugin, arguments: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Launcher, list[Buffer]]:
    launcher = Launcher(plugin.kernel)
    results = plugin.run(plugin.function, [launcher, *arguments], attributes)
    for result in results:
        if not isinstance(result, Buffer):
            raise ModelError(f"{plugin} must return what `launch` gives, but returned {result!r:.200}")
    return launcher, results
