"""A session that takes images, around one that takes tensors."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, Protocol

from tensorkiln.errors import InputError
from tensorkiln.plan.images import ImagePort
from tensorkiln.plan.program import Launch
from tensorkiln.plan.signature import Dimensions
from tensorkiln.runtime.backend import Outputs, Pending, Session
from tensorkiln.runtime.batches import Batches, first_rows
from tensorkiln.runtime.tensors import Signature
from tensorkiln.vision.host import all_pictures, to_tensor
from tensorkiln.vision.transform import Transform


class ImageOutputs(dict[str, Any]):
    """Outputs by name, with the transform of each image."""

    __slots__ = ("transforms_by_input",)
    transforms_by_input: dict[str, Sequence[Transform]]

    @property
    def transforms(self) -> Sequence[Transform]:
        """Those of the first input that takes images."""
        return next(iter(self.transforms_by_input.values()))


def with_transforms(outputs: Outputs, transforms: dict[str, Sequence[Transform]]) -> ImageOutputs:
    result = ImageOutputs(outputs)
    result.transforms_by_input = transforms
    return result


class Feeder(Protocol):
    """Turns one input's images into what a device's own session takes there."""

    def feed(self, images: Any, stream: int | None) -> tuple[Any, Sequence[Transform], int]:
        """That value, each image's transform, and the batch size, which padding may make larger than their count."""


class HostFeeder:
    def __init__(self, port: ImagePort, batches: Batches) -> None:
        self._port, self._batches = port, batches

    def feed(self, images: Any, stream: int | None) -> tuple[Any, Sequence[Transform], int]:
        pictures = all_pictures(images, self._port)
        batch = self._batches.holding(len(pictures))
        return to_tensor(pictures, self._port, batch), [picture.transform for picture in pictures], batch


class ImageSession:
    def __init__(self, inner: Session, signature: Signature, feeders: dict[str, Feeder]) -> None:
        self.stream = inner.stream
        self._inner = inner
        self._feeders = [(signature.input_names.index(name), name, feeder) for name, feeder in feeders.items()]

    def run(self, values: Sequence[Any]) -> Outputs:
        values, transforms, kept = self._feed(values, None)
        return _finished(self._inner.run(values), transforms, kept)

    def submit(self, values: Sequence[Any], out: Sequence[Any] | None, stream: int | None) -> Pending:
        values, transforms, kept = self._feed(values, stream)
        pending = self._inner.submit(values, out, stream)
        return Pending(lambda: _finished(pending.result(), transforms, kept), pending.done)

    def enqueue(self, addresses: Sequence[int], shapes: tuple[Dimensions, ...], stream: int) -> Sequence[Dimensions]:
        raise InputError("This engine takes images, which an address alone does not describe. Use run or submit.")

    def synchronize(self) -> None:
        self._inner.synchronize()

    def time_run(self, values: Sequence[Any]) -> tuple[float, ...]:
        start = time.perf_counter()
        values = self._feed(values, None)[0]
        feeding = (time.perf_counter() - start) * 1e3
        latency, enqueue, upload, *others = self._inner.time_run(values)
        return latency + feeding, enqueue + feeding, upload + feeding, *others

    def time_launches(self, values: Sequence[Any]) -> list[tuple[int, Launch, float]]:
        return self._inner.time_launches(self._feed(values, None)[0])

    def close(self) -> None:
        self._inner.close()
        self._feeders.clear()

    def _feed(self, values: Sequence[Any], stream: int | None) -> tuple[list[Any], dict[str, Sequence[Transform]], int]:
        """The last result is the number of images if the batch was padded, and else 0."""
        values, transforms, kept = list(values), {}, 0
        for place, name, feeder in self._feeders:
            values[place], transforms[name], batch = feeder.feed(values[place], stream)
            if batch != len(transforms[name]):
                kept = len(transforms[name])
        if kept and any(len(each) != kept for each in transforms.values()):
            counts = {name: len(each) for name, each in transforms.items()}
            raise InputError(f"The inputs must have the same number of images, but have {counts}.")
        return values, transforms, kept


def _finished(outputs: Outputs, transforms: dict[str, Sequence[Transform]], kept: int) -> ImageOutputs:
    if kept:
        outputs = {name: first_rows(array, kept) for name, array in outputs.items()}
    return with_transforms(outputs, transforms)
