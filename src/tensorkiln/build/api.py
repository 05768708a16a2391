"""`tk.build`: check the options, then take the engine from the cache or make it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import EllipsisType, ModuleType
from typing import TYPE_CHECKING, Any

from tensorkiln.build import request as options
from tensorkiln.build.cache import Cache
from tensorkiln.build.calibrating import read_calibration
from tensorkiln.build.images import Preprocess, read_preprocess
from tensorkiln.build.keys import engine_key
from tensorkiln.build.shapes import Shapes, read_shapes
from tensorkiln.build.source import Source
from tensorkiln.errors import InputError
from tensorkiln.network.files import Bytes, PathLike
from tensorkiln.plan.choices import read_choice
from tensorkiln.runtime import loading
from tensorkiln.runtime.engine import Engine

if TYPE_CHECKING:
    import onnx

    from tensorkiln.compiler.options import Progress
    from tensorkiln.network.network import Network
    from tensorkiln.network.plugins.definition import Plugin


def build(
    model: PathLike | Bytes | onnx.ModelProto | Network,
    *,
    precision: str | None = None,
    device: str | None = None,
    arch: str | None = None,
    shapes: Shapes | None = None,
    preprocess: Preprocess | None = None,
    calibration: Any = None,
    layer_precisions: Mapping[str, str] | None = None,
    plugins: Iterable[Plugin | ModuleType | PathLike] = (),
    workspace_bytes: int | None = None,
    effort: int = 2,
    timing_cache: PathLike | EllipsisType | None = ...,
    cache_dir: PathLike | EllipsisType | None = ...,
    progress: Progress | None = None,
) -> Engine:
    """Compile `model` into an engine, or load the one that the same model and options gave before.

    Args:
        precision: "fp32", "tf32", "fp16", "bf16", "int8" or "fp8". None keeps the model's types.
        device: "cuda", "cuda:1", "cpu" or "emulator". None is the GPU, or the CPU if there is no GPU at all.
        arch: such as "sm_87", to build for a GPU that is not at hand.
        shapes: sizes or `Range`s by input or dimension name. A list gives several profiles.
        preprocess: an `ImageInput`, or a dict of them by input. The engine then takes images there.
        calibration: for 8 bits: an image folder, an iterable of inputs, or a `Calibration`.
        layer_precisions: precisions by patterns of node names, such as {"/head/*": "fp32"}.
        plugins: the custom operators that the model uses, or modules or Python files that define them.
        workspace_bytes: the most scratch memory that one kernel may use.
        effort: 0 picks kernels by rule; 1 to 3 time ever more of them.
        timing_cache: the file that remembers those timings. By default it is in the cache folder; None keeps none.
        cache_dir: by default $TENSORKILN_CACHE or the user's cache folder; None turns the cache off. A model given
            as bytes or an object may be secret, so it is cached only in a folder given here.
        progress: called with a stage's name, the steps done and the steps in all.
    """
    if progress is not None and not callable(progress):
        raise InputError(f"Expected progress as a function of a stage, steps done and steps in all, not {progress!r}.")
    device, target = options.choose_target(device, arch)
    precision = None if precision is None else read_choice("precision", precision, options.PRECISIONS)
    request = options.Request(
        target=target,
        is_offline=arch is not None,
        precision=precision,
        layer_precisions=options.read_layer_precisions(layer_precisions, precision),
        profiles=read_shapes(shapes),
        workspace_bytes=None if workspace_bytes is None else options.read_count("workspace_bytes", workspace_bytes),
        effort=options.read_count("effort", effort, options.MOST_EFFORT),
        preprocess=read_preprocess(preprocess),
    )
    source = Source(model, plugins, options.kernel_languages(target))
    cache = None if cache_dir is None else Cache(None if cache_dir is ... else _as_path("cache_dir", cache_dir))

    def make() -> Engine:
        from tensorkiln.build.steps import make_engine

        times_kernels = options.gpu_index(device) is not None and not request.is_offline
        return make_engine(source, request, device, _timing_file(timing_cache, cache, times_kernels), progress)

    with read_calibration(calibration, precision, bool(request.preprocess)) as calibrating:
        request = dataclasses.replace(request, calibration=calibrating, is_secret=_is_secret(source, cache_dir))
        if cache is None or (source.path is None and cache_dir is ...) or device == "emulator":
            return make()
        return _through_cache(cache, source, request, device, make)


def _is_secret(source: Source, cache_dir: PathLike | EllipsisType | None) -> bool:
    return source.path is None and (cache_dir is None or cache_dir is ...)


def _through_cache(
    cache: Cache, source: Source, request: options.Request, device: str | None, make: Callable[[], Engine]
) -> Engine:
    load = functools.partial(loading.load, device=device, lazy=True)
    fingerprint = source.fingerprint()
    key_for = functools.partial(engine_key, fingerprint + _kernel_fingerprint(source, request))
    key = key_for(request)
    if engine := cache.find(key, load):
        return engine
    with cache.lock(key):
        if engine := cache.find(key, load):
            return engine
        engine = make()
        # External weights are mapped, so they may have been overwritten during the build.
        if source.fingerprint() == fingerprint:
            cache.store(key_for(request), engine)  # with the calibration cache that was written
        return engine


def _kernel_fingerprint(source: Source, request: options.Request) -> str:
    if not source.may_use_plugins:
        return ""
    from tensorkiln.build.plugins import kernel_fingerprint

    return kernel_fingerprint(source.model, request)


def _timing_file(given: PathLike | EllipsisType | None, cache: Cache | None, is_needed: bool) -> Path | None:
    if given is not ...:
        return None if given is None else _as_path("timing_cache", given)
    return cache.usable_timings() if cache and is_needed else None


def _as_path(what: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise InputError(f"Expected {what} as a path or None, but got {value!r}.")
    return Path(value).expanduser()
