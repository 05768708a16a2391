"""An engine as a stage of a Ray dataset. It is built once, and each actor loads it from Ray's object store."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from tensorkiln.cluster.start import import_ray
from tensorkiln.errors import DeviceError, Error, InputError
from tensorkiln.plan.choices import read_choice
from tensorkiln.runtime.batches import Batches
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.loading import load

log = logging.getLogger(__name__)

_ROWS_IN_A_TASK = 256  # enough for `Engine.map` to overlap its stages, and little to do again after a failure
_TASKS_FOR_EACH_ACTOR = 8  # at least, so that none is left idle at the end

Columns = dict[str, np.ndarray]


def map_dataset(
    engine: Engine,
    dataset: Any,
    columns: Mapping[str, str] | None = None,
    *,
    workers: int | None = None,
    on_error: str = "raise",
    **options: Any,
) -> Any:
    """A Ray dataset in which the engine's outputs take the place of its inputs. Other columns stay.

    Args:
        columns: the column for each input that has another name. A row holds one image, or one sample without the
            batch axis.
        workers: the number of actors. By default, one for each GPU, or for each node if the engine is for the CPU.
        on_error: for a bad row: "raise" or "skip".
        options: `batch_size`, `array_channels` and `decoder`, as in `Engine.map`.
    """
    sources = {each.name: each.name for each in engine.inputs}
    if unknown := [name for name in columns or () if name not in sources]:
        raise InputError(f"The engine has no input {unknown[0]!r}. Its inputs are {[*sources]}.")
    sources |= columns or {}
    skips = read_choice("on_error", on_error, ("raise", "skip")) == "skip"
    workers = _count_workers(engine, workers)
    return _with_actors(dataset, _RowActor, engine, workers, _ROWS_IN_A_TASK, options, sources, skips)


def map_on_ray(engine: Engine, items: Iterable[Any], *, workers: int | None = None, **options: Any) -> Iterator[Any]:
    """What `engine.map(items, on_error="return")` gives, in order, but worked out by Ray's actors."""
    ray, workers = import_ray(), _count_workers(engine, workers)
    rows = [{"item": pickle.dumps(item)} for item in items]
    if not rows:
        return
    step = min(-(-len(rows) // (workers * _TASKS_FOR_EACH_ACTOR)), _ROWS_IN_A_TASK)
    dataset = ray.data.from_items(rows, override_num_blocks=-(-len(rows) // step))
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    try:
        for row in _with_actors(dataset, _ItemActor, engine, workers, None, options).iter_rows():
            if isinstance(result := pickle.loads(row["result"]), _Failure):
                raise result.error
            yield result
    except ray.exceptions.RayError as error:
        raise DeviceError(f"Ray could not finish the job: {error}") from error


def _count_workers(engine: Engine, asked: int | None) -> int:
    ray = import_ray()
    if not ray.is_initialized():
        raise InputError("Ray is not running. Call this within `with tk.start_ray():`.")
    if asked is not None:
        if not isinstance(asked, int) or asked < 1:
            raise InputError(f"Expected workers to be 1 or more, but got {asked!r}.")
        return asked
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    # ONNX Runtime uses all the cores of its node.
    kind = "CPU" if engine.device == "cpu" else "GPU"
    if count := sum("CPU" in node if kind == "CPU" else int(node.get("GPU", 0)) for node in nodes):
        return count
    raise DeviceError(f"The engine needs a {kind}, but the Ray cluster has none. To wait for some, give `workers`.")


def _with_actors(dataset: Any, actor: type, engine: Engine, workers: int, rows: int | None, *arguments: Any) -> Any:
    ray = import_ray()
    data = np.frombuffer(engine.to_bytes(), np.uint8)
    return dataset.map_batches(
        actor,
        fn_constructor_args=([ray.put(data)], *arguments),  # in a list, it stays a reference
        batch_size=rows,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_gpus=int(engine.device != "cpu"),
        num_cpus=0,  # actors that held all of a node's CPUs would starve the tasks that feed them
        memory=2 * data.nbytes,  # Ray spreads actors over the nodes only if they ask for something
    )


class _Actor:
    def __init__(self, stored: list[Any], options: dict[str, Any]) -> None:
        self._stored, self._options = stored[0], options

    @cached_property
    def engine(self) -> Engine:
        """Loaded by the first task, since Ray would hide an error of the constructor behind its own."""
        return load(import_ray().get(self._stored).data)


class _Failure:
    """An error that ends the job, where an `InputError` among the results concerns one item."""

    def __init__(self, error: Error) -> None:
        self.error = error


class _ItemActor(_Actor):
    def __call__(self, batch: Columns) -> Columns:
        try:
            results = list(self.engine.map(list(map(pickle.loads, batch["item"])), on_error="return", **self._options))
        except Error as error:
            results = [_Failure(error)]
        return {"result": np.array(list(map(pickle.dumps, results)), object)}


class _RowActor(_Actor):
    def __init__(self, stored: list[Any], options: dict[str, Any], sources: dict[str, str], skips: bool) -> None:
        super().__init__(stored, options)
        self._sources, self._skips = sources, skips

    def __call__(self, batch: Columns) -> Iterator[dict[str, Any]]:
        engine, sources = self.engine, self._sources
        if missing := [column for column in sources.values() if column not in batch]:
            raise InputError(f"The dataset has no column {missing[0]!r}, but {[*batch]}. Name it in `columns`.")
        kept = {name: column for name, column in batch.items() if name not in sources.values()}
        if taken := [each.name for each in engine.outputs if each.name in kept]:
            raise InputError(f"The output {taken[0]!r} would overwrite the dataset's column of that name.")
        items = [
            {name: x if name in engine.images else np.asarray(x)[None] for name, x in zip(sources, row, strict=True)}
            for row in zip(*(batch[column] for column in sources.values()), strict=True)
        ]
        batches = Batches(engine.plan, engine.inputs[0].name)
        options = {"batch_size": batches.most if batches.has_rows else 1, **self._options}
        results = list(engine.map(items, on_error="return" if self._skips else "raise", **options))
        good = np.array([not isinstance(result, InputError) for result in results], bool)
        for error in (result for result in results if isinstance(result, InputError)):
            log.warning("Skipped: %s", error)
        results = [result for result in results if not isinstance(result, InputError)]
        if results:
            yield {name: column[good] for name, column in kept.items()} | {
                each.name: [result[each.name][0] if batches.has_rows else result[each.name] for result in results]
                for each in engine.outputs
            }
