"""`tensorkiln run` on images, folders of them and videos."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tensorkiln as tk
from tensorkiln.cli.display import progress_bars
from tensorkiln.cli.image_results import Ranking, Source, open_results


@dataclasses.dataclass
class ImageFlags:
    top_k: Annotated[int | None, typer.Option(min=1, metavar="K", help="For images: only the K best classes.")] = None
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="The classes' names, one a line.")] = None
    softmax: Annotated[bool, typer.Option("--softmax", help="Turn the best classes' scores into shares.")] = False
    batch_size: Annotated[int | None, typer.Option(metavar="N", help="Images in one run. Default: the most.")] = None
    decoder: Annotated[str, typer.Option(metavar="NAME", help="For JPEGs: auto, opencv or nvjpeg.")] = "auto"
    ray: Annotated[bool, typer.Option("--ray", help="Share the images out among Ray's workers.")] = False
    ray_address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Default: start Ray here.")] = None
    workers: Annotated[int | None, typer.Option(min=1, metavar="N", help="On Ray. Default: one for each GPU.")] = None

    @property
    def uses_ray(self) -> bool:
        return bool(self.ray or self.ray_address or self.workers)


def is_array_file(argument: str) -> bool:
    return Path(argument).suffix.lower() in (".npy", ".npz")


def run_on_images(
    engine: tk.Engine, arguments: Sequence[str], arrays: dict[str, np.ndarray], output: Path | None, flags: ImageFlags
) -> None:
    if len(engine.images) != 1:
        raise tk.InputError(
            f"To run on images, an engine needs one input that takes them, but this has {len(engine.images)}."
        )
    expected = [each.name for each in engine.inputs if each.name not in engine.images]
    if set(arrays) != set(expected):
        raise tk.InputError(f"Besides images, expected NAME=FILE.npy for the inputs {expected}, but got {[*arrays]}.")
    ranking = Ranking(engine, flags.top_k, flags.labels, flags.softmax) if flags.top_k or flags.labels else None
    if flags.softmax and not ranking:
        raise tk.InputError("--softmax goes with --top-k or --labels.")
    job = _Job([Path(argument).expanduser() for argument in arguments])
    with (
        open_results(output, ranking) as write,
        _results(engine, job, arrays, flags) as results,
        progress_bars() as progress,
    ):
        for done, result in enumerate(results, 1):
            source = job.sources.popleft()
            if isinstance(result, tk.Error):
                job.fail(source.file, result)
            else:
                write(source, result)
            if progress:
                progress("Images", done, max(job.total, done))
    if job.failures:
        raise tk.InputError(f"{job.failures} of {len(job.files)} files failed.")


@contextlib.contextmanager
def _results(engine: tk.Engine, job: _Job, arrays: dict[str, np.ndarray], flags: ImageFlags) -> Iterator[Iterator[Any]]:
    options: dict[str, Any] = {"batch_size": flags.batch_size, "array_channels": "bgr", "decoder": flags.decoder}
    # Ray's workers have another working directory.
    images = (image.absolute() for image in job.images()) if flags.uses_ray else job.images()
    # Bare images take map's shortest way.
    items = ({**arrays, **dict.fromkeys(engine.images, image)} for image in images) if arrays else images
    if not flags.uses_ray:
        yield engine.map(items if job.has_videos else list(items), max_wait=0.05, on_error="return", **options)
    elif job.has_videos:
        raise tk.InputError("--ray takes images, but no videos.")
    else:
        with tk.start_ray(flags.ray_address, log_to_driver=False):
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            yield tk.map_on_ray(engine, items, workers=flags.workers, **options)


class _Job:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.files = [file for path in paths for file in (tk.image_files(path) if path.is_dir() else [path])]
        self.has_videos = any(map(_is_video, self.files))
        self.total, self.failures = len(self.files), 0
        self.sources: deque[Source] = deque()  # of the images that have no result yet

    def images(self) -> Iterator[Any]:
        for file in self.files:
            if not _is_video(file):
                self.sources.append(Source(str(file), None))
                yield file
                continue
            try:
                video = tk.Video(file)
                self.total += (video.frames or 1) - 1
                for number, frame in enumerate(video):
                    self.sources.append(Source(str(file), number))
                    yield frame
            except tk.InputError as error:
                self.fail(str(file), error)

    def fail(self, file: str, error: Exception) -> None:
        self.failures += 1
        print(f"error: {error}" if repr(file) in str(error) else f"error: {file!r}: {error}", file=sys.stderr)


def _is_video(file: Path) -> bool:
    return file.suffix.lower() in tk.Video.ENDINGS
