"""Makes the images of `Engine.map` ready to run: by nvJPEG, or by OpenCV on all cores."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkiln.plan.images import ImagePort
from tensorkiln.vision.host import fitted
from tensorkiln.vision.pictures import host_pictures, listed
from tensorkiln.vision.tables import Placed

if TYPE_CHECKING:
    from tensorkiln.runtime.cuda.gpu import Gpu
    from tensorkiln.runtime.cuda.lanes import Lane
    from tensorkiln.runtime.cuda.nvjpeg import JpegDecoder

HOST_BATCH_BYTES = 256 << 20  # for a batch of decoded images. Larger ones are resized at once, which bounds memory.
# Batches at work at one time. Each of nvJPEG's also reads its files and runs the network, so it takes several.
NVJPEG_BATCHES = 5
_OPENCV_BATCHES_ALONE = 4  # one decodes, one uploads, one computes and one downloads
_LEAST_NVJPEG_BATCH = 8
# Images for each core. A job this long waits for nvJPEG, whose start would crawl among threads that fill every core.
LONG_JOB = 256


class Route(NamedTuple):
    """What one batch has to itself until it has run."""

    lane: Lane | None = None
    decoder: JpegDecoder | None = None


class Routes:
    """Lanes and decoders on a GPU. An engine keeps them between jobs, since they take long to make."""

    def __init__(self, gpu: Gpu, ports: dict[str, ImagePort], decoder: str, batch_size: int, cores: int) -> None:
        from tensorkiln.runtime.cuda.jpeg_decoders import JpegDecoders
        from tensorkiln.runtime.cuda.lanes import Lane

        self.jpegs = JpegDecoders(gpu, ports, batch_size, NVJPEG_BATCHES)
        self._insists = decoder == "nvjpeg"
        self._may_use_nvjpeg = self._insists or (decoder == "auto" and batch_size >= _LEAST_NVJPEG_BATCH)
        self._opencv_alone = _OPENCV_BATCHES_ALONE + cores // batch_size
        self._opencv_busy = 0
        self._new_lane = partial(Lane, gpu)
        self._lanes: list[Lane] = []
        self._changed = self.jpegs.changed
        self._cores, self._is_long_job = cores, False

    @property
    def most_at_once(self) -> int:
        return max(self._opencv_alone, self._may_use_nvjpeg * NVJPEG_BATCHES)

    def begin(self, count: int) -> None:
        """A job of `count` items, or 0 where that is not known."""
        self._is_long_job = count >= LONG_JOB * self._cores
        if self._is_long_job:
            self.jpegs.hurry()

    def take(self, items: Sequence[Any]) -> Route:
        """Wait until nvJPEG or else OpenCV has room for a batch. For one thread."""
        with self._changed:
            # The batch that nvJPEG is tried on does not wait, so the engine warms up meanwhile.
            self._changed.wait_for(lambda: not (self._is_long_job and self.jpegs.is_starting))
        if self._may_use_nvjpeg:
            self.jpegs.consider(items, self._insists)
        with self._changed:
            self._changed.wait_for(lambda: self.jpegs.free or self._opencv_busy < self._opencv_limit())
            lane = self._lanes.pop() if self._lanes else self._new_lane()
            if self.jpegs.free:
                return Route(lane, self.jpegs.free.pop())
            self._opencv_busy += 1
            return Route(lane)

    def give_back(self, route: Route) -> None:
        assert route.lane is not None
        with self._changed:
            if route.decoder is None:
                self._opencv_busy -= 1
            else:
                self.jpegs.free.append(route.decoder)
            self._lanes.append(route.lane)
            self._changed.notify()

    def _opencv_limit(self) -> int:
        """Beside nvJPEG it would only slow the job, since results come in order."""
        return 0 if self.jpegs.is_in_use else self._opencv_alone


def load_images(images: Any, port: ImagePort, batch_size: int, always_fit: bool, lane: Lane | None) -> list[Any]:
    """One input's pictures, in the lane if there is one."""
    images, order = listed(images, port)
    loaded: list[Any] = []
    for image in images:
        if type(image) is Placed:
            loaded.append(image)
            continue
        for picture in host_pictures(image, order, port):
            if always_fit or picture.pixels.nbytes * batch_size > HOST_BATCH_BYTES:
                picture = fitted(picture, port)
            loaded.append(picture if lane is None else lane.place(picture, port, batch_size))
    return loaded
