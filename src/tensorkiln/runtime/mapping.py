"""`Engine.map`: loads items on many threads, runs them in batches on a few, and gives each its own outputs."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.choices import read_choice
from tensorkiln.plan.images import COLOUR_ORDERS
from tensorkiln.runtime import stacking
from tensorkiln.runtime.backend import Outputs
from tensorkiln.runtime.batches import Batches
from tensorkiln.runtime.decoding import Route, Routes, load_images
from tensorkiln.runtime.pipeline import Pipeline
from tensorkiln.runtime.tensors import Signature, host_array
from tensorkiln.runtime.workers import usable_cores
from tensorkiln.vision.files import Video, image_files
from tensorkiln.vision.tables import Placed

if TYPE_CHECKING:
    from tensorkiln.runtime.engine import Engine

log = logging.getLogger(__name__)

_GPU_RUNNERS = 3  # one uploads, one computes and one downloads
_FINISHED_EARLY = 3  # batches that may wait for a slower one before them
_LOADED_TOGETHER = 4  # a task for each item would cost a tenth of a small image's decoding


@dataclass
class _Done:
    """An item that has been run already."""

    result: Outputs | InputError


class Mapper:
    def __init__(
        self,
        engine: Engine,
        signature: Signature,
        batch_size: int | None,
        decoder: str,
        open_backend: Callable[[], Any],
    ) -> None:
        self._engine, self._signature = engine, signature
        batches = Batches(engine.plan, signature.input_names[0]) if signature.inputs else None
        most = batches.most if batches and batches.has_rows else 1
        if batch_size is None:
            # Only images are sure to be independent along the first axis.
            batch_size = most if len(signature.images) == len(signature.inputs) else 1
        if not isinstance(batch_size, int | np.integer) or not 1 <= batch_size <= most:
            raise InputError(
                f"Expected batch_size to be from 1 to {most}, but got {batch_size!r}. An engine can batch items "
                "as far as the first axis of all its inputs and outputs is one size with that range."
            )
        self._batch_size: int = int(batch_size)
        self._most, self._cores = most, usable_cores()
        self._decoder = read_choice("decoder", decoder, ("auto", "opencv", "nvjpeg"))
        self._is_cuda, self._open_backend = engine.device.startswith("cuda"), open_backend
        if self._decoder == "nvjpeg" and not self._is_cuda:
            raise InputError(f"nvJPEG decodes for a GPU, but this engine is on the device {engine.device!r}.")
        self._routes: Routes | None = None
        self._order: str | None = None

    def results(self, items: Any, max_wait: float, on_error: str, array_channels: str | None) -> Iterator[Any]:
        on_error = read_choice("on_error", on_error, ("raise", "skip", "return"))
        if not isinstance(max_wait, Real) or not 0 <= float(max_wait) <= 3600:
            raise InputError(f"Expected max_wait as seconds from 0 to 3600, but got {max_wait!r}.")
        if isinstance(items, str | os.PathLike):
            items = image_files(items)
        if not isinstance(items, Iterable) or isinstance(items, Mapping | bytes):
            raise InputError(f"Expected a folder, or a list or iterable of inputs, but got {type(items).__name__}.")
        if self._signature.images and _is_one_image(items):
            raise InputError(f"Expected many images, but got one of the shape {np.shape(items)}. Put it in a list.")
        array_channels = read_choice("array_channels", array_channels, (*COLOUR_ORDERS, None))
        self._order = "bgr" if isinstance(items, Video) else array_channels
        return _with_errors(self._all_results(items, float(max_wait)), on_error)

    def _all_results(self, items: Iterable[Any], max_wait: float) -> Iterator[Outputs | InputError]:
        if not isinstance(items, list | tuple):
            items = map(self._secured, items)
        elif any(map(stacking.is_on_gpu, items)):  # they belong to this thread's streams, and running only queues them
            yield from map(self._run_alone, items)
            return
        runners = _GPU_RUNNERS if self._is_cuda else 1
        depth = runners + 1 + -(-2 * self._cores // self._batch_size) * bool(self._signature.images)
        if self._is_cuda and self._signature.images:
            backend, settings = self._open_backend(), (self._decoder, self._batch_size, self._cores)
            self._routes = backend.idle_routes.pop(settings, None) or Routes(
                backend.gpu, self._signature.images, *settings
            )
            self._routes.begin(len(items) if isinstance(items, list | tuple) else 0)
            runners = self._routes.most_at_once
            depth = runners + _FINISHED_EARLY
        self._loaders = ThreadPoolExecutor(self._cores, "tensorkiln-load")
        self._runners = ThreadPoolExecutor(runners, "tensorkiln-run")
        try:
            yield from Pipeline(self._start, self._batch_size, depth).results(items, max_wait)
        finally:
            for pool in (self._loaders, self._runners):
                pool.shutdown(wait=False, cancel_futures=True)
        if self._routes is not None:  # after a job that was cut short, threads may still be using them
            backend.keep_routes(settings, self._routes)

    def _secured(self, item: Any) -> Any:
        """A camera may write its next frame over this one."""
        return _Done(self._run_alone(item)) if stacking.is_on_gpu(item) else stacking.copied(item)

    def _start(self, items: Sequence[Any]) -> Future[list[Any]]:
        if (routes := self._routes) is None:
            return self._runners.submit(self._run, self._start_loading(items, Route()), Route())
        route = routes.take(items)
        work = self._runners.submit(self._run_on_route, items, routes, route)
        work.add_done_callback(lambda _: routes.give_back(route))
        return work

    def _run_on_route(self, items: Sequence[Any], routes: Routes, route: Route) -> list[Any]:
        if route.decoder is not None:
            items = routes.jpegs.decoded(items, route.decoder)
            if len(items) > 1 and set(map(type, items)) == {Placed}:
                with suppress(InputError):
                    return stacking.shared_out(self._engine.run(items), [1] * len(items))
        return self._run(self._start_loading(items, route), route)

    def _start_loading(self, items: Sequence[Any], route: Route) -> list[Future[list[Any]]]:
        step = min(-(-len(items) // self._cores), _LOADED_TOGETHER)
        return [self._loaders.submit(self._load, items[at : at + step], route) for at in range(0, len(items), step)]

    def _load(self, items: Sequence[Any], route: Route) -> list[stacking.Loaded | _Done]:
        always_fit = self._engine.device == "cpu"
        signature, ports = self._signature, self._signature.images
        loaded: list[stacking.Loaded | _Done] = []
        for item in items:
            try:
                if type(item) is not _Done:
                    values = zip(signature.inputs, signature.input_values(item, self._order), strict=True)
                    item = {
                        info.name: load_images(x, ports[info.name], self._batch_size, always_fit, route.lane)
                        if info.name in ports
                        else host_array(x, info)
                        for info, x in values
                    }
                loaded.append(item)
            except InputError as error:
                loaded.append(_Done(error))
        return loaded

    def _run(self, loading: list[Future[list[Any]]], route: Route) -> list[Outputs | InputError]:
        for part in reversed(loading):
            part.exception()  # even if one fails, the lane is theirs until all have ended
        items = [item for part in loading for item in part.result()]
        loading.clear()
        if route.lane is not None:
            route.lane.upload()
        waiting = [item for item in items if type(item) is not _Done]
        results = (result for group in stacking.groups(waiting, self._most) for result in self._run_together(group))
        return [item.result if type(item) is _Done else next(results) for item in items]

    def _run_together(self, group: list[stacking.Loaded]) -> Sequence[Outputs | InputError]:
        if len(group) > 1:
            try:
                return stacking.shared_out(self._engine.run(stacking.stacked(group)), map(stacking.row_count, group))
            except InputError:
                pass  # alone, only the items at fault fail
        return list(map(self._run_alone, group))

    def _run_alone(self, item: Any) -> Outputs | InputError:
        try:
            return self._engine.run(item, self._order)
        except InputError as error:
            self._open_backend()  # that the engine has been closed is no item's fault
            return error


def _is_one_image(items: Any) -> bool:
    """Whether it is an array whose rows would pass for grey images."""
    shape: Sequence[int] = getattr(items, "shape", ())
    return len(shape) == 3 and shape[2] in (1, 3, 4)


def _with_errors(results: Iterator[Outputs | InputError], on_error: str) -> Iterator[Any]:
    with closing(results):  # type: ignore[type-var]
        for result in results:
            if not isinstance(result, InputError) or on_error == "return":
                yield result
            elif on_error == "raise":
                raise result
            else:
                log.warning("Skipped: %s", result)
