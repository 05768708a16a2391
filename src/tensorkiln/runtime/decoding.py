"""Decodes images for `Engine.map`, and chooses between OpenCV and nvJPEG."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import DeviceError, InputError
from tensorkiln.plan.images import ImagePort, read_choice
from tensorkiln.vision.files import decode, read_bytes
from tensorkiln.vision.host import fitted
from tensorkiln.vision.jpeg import Jpeg, plain_size
from tensorkiln.vision.pictures import Picture, host_pictures, listed
from tensorkiln.vision.transform import transform_for

log = logging.getLogger(__name__)

# For a batch of decoded images. Larger ones are resized on the host at once, which bounds memory.
HOST_BATCH_BYTES, GPU_BATCH_BYTES = 256 << 20, 1 << 30
# Starting nvJPEG takes longer than a short job.
TRIAL_AFTER = 512
_LEAST_BATCH = 8


class Decoder:
    """Safe from any thread."""

    def __init__(self, name: str, device: str, batch_size: int, threads: int, verdicts: dict[Any, bool]) -> None:
        """`verdicts` remembers for an engine whether nvJPEG has won."""
        self._name = read_choice("decoder", name, ("auto", "opencv", "nvjpeg"))
        self._device, self._batch_size, self._threads, self._verdicts = device, batch_size, threads, verdicts
        is_cuda = device.startswith("cuda")
        if self._name == "nvjpeg" and not is_cuda:
            raise InputError(f"nvJPEG decodes for a GPU, but this engine is on the device {device!r}.")
        self._key = self._name, batch_size, threads
        self._may_use_gpu = self._name == "nvjpeg" or (self._name == "auto" and is_cuda and batch_size >= _LEAST_BATCH)
        self._samples: list[Jpeg] = []
        self._seen = 0
        self._lock = threading.Lock()

    def load(self, images: Any, port: ImagePort) -> list[Picture | Jpeg]:
        images, order = listed(images, port)
        loaded: list[Picture | Jpeg] = []
        for image in images:
            if isinstance(image, str | bytes | os.PathLike):
                data = image if isinstance(image, bytes) else read_bytes(image)
                if self._may_use_gpu and (jpeg := self._for_gpu(data, image, port)):
                    loaded.append(jpeg)
                    continue
                pixels = decode(image, data)
                pictures = [Picture(pixels, "bgr", transform_for(port, *pixels.shape[:2]))]
            else:
                pictures = host_pictures(image, order, port)
            loaded += (self._bounded(picture, port) for picture in pictures)
        return loaded

    def _bounded(self, picture: Picture, port: ImagePort) -> Picture:
        is_large = picture.pixels.nbytes * self._batch_size > HOST_BATCH_BYTES
        return fitted(picture, port) if is_large or self._device == "cpu" else picture

    def _for_gpu(self, data: bytes, source: Any, port: ImagePort) -> Jpeg | None:
        verdict = self._verdicts.get(self._key)
        if verdict is False or (size := plain_size(data)) is None:
            return None
        if 3 * size[0] * size[1] * self._batch_size > GPU_BATCH_BYTES:
            return None
        jpeg = Jpeg(data, source, transform_for(port, *size))
        if verdict is None:
            self._note(jpeg)
        return jpeg if self._verdicts.get(self._key) else None

    def _note(self, jpeg: Jpeg) -> None:
        """Gather a batch for the trial. It runs beside the job, which goes on with OpenCV meanwhile."""
        with self._lock:
            if self._name == "nvjpeg":
                if self._key not in self._verdicts:
                    self._try_out([jpeg])
                    self._verdicts[self._key] = True
                return
            self._seen += 1
            if TRIAL_AFTER - self._batch_size < self._seen <= TRIAL_AFTER:
                self._samples.append(jpeg)
            if self._seen != TRIAL_AFTER:
                return
        threading.Thread(target=self._judge, name="tensorkiln-nvjpeg").start()

    def _judge(self) -> None:
        try:
            on_gpu, on_core = self._try_out(self._samples)
        except DeviceError as error:
            log.info("JPEGs are decoded by OpenCV. %s", error)
            self._verdicts[self._key] = False
        else:
            self._verdicts[self._key] = on_gpu < on_core / self._threads
        self._samples = []

    def _try_out(self, jpegs: Sequence[Jpeg]) -> tuple[float, float]:
        from tensorkiln.runtime.cuda.nvjpeg import try_out

        on_gpu, on_core, difference = try_out(int(self._device.partition(":")[2] or 0), jpegs)
        message = "nvJPEG decodes %.0f images/s, and OpenCV %.0f on each of %d cores. They differ by %.2f grey levels."
        log.info(message, 1 / on_gpu, 1 / max(on_core, 1e-9), self._threads, difference)
        return on_gpu, on_core
