"""`tk.quantize`, and the same step inside a build: hands the quantizer its samples and a way to run a model."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.build import request as options
from tensorkiln.build.api import build
from tensorkiln.build.calibrating import Calibrating, read_calibration
from tensorkiln.build.images import Preprocess, image_ports, read_preprocess
from tensorkiln.build.profiles import resolve_profiles
from tensorkiln.build.shapes import Range, Shapes, read_shapes
from tensorkiln.build.source import Source
from tensorkiln.errors import InputError, ModelError
from tensorkiln.network.graphs import all_nodes
from tensorkiln.network.network import Network, is_quantized
from tensorkiln.plan import sizes
from tensorkiln.plan.choices import read_choice
from tensorkiln.plan.dtypes import numpy_dtype
from tensorkiln.plan.images import ImagePort
from tensorkiln.plan.program import TensorSpec
from tensorkiln.quantize.calibration import EIGHT_BIT, Calibration
from tensorkiln.quantize.guard import Progress
from tensorkiln.quantize.observe import Run
from tensorkiln.quantize.pipeline import Job, quantize_model
from tensorkiln.quantize.samples import Samples
from tensorkiln.runtime.devices import device_name

log = logging.getLogger(__name__)


def quantize(
    model: Any,
    calibration: Any = None,
    *,
    precision: str = "int8",
    device: str = "cuda",
    shapes: Shapes | None = None,
    preprocess: Preprocess | None = None,
    layer_precisions: Mapping[str, str] | None = None,
    plugins: Any = (),
    progress: Progress | None = None,
) -> Network:
    """A copy of `model` with standard Q/DQ nodes, as a build with these options would place them.

    `device` only says what the nodes are placed for, "cuda" or "cpu", and need not be at hand. What `inspect` would
    report of the quantization is the network's `quantization`.
    """
    precision = read_choice("precision", precision, EIGHT_BIT)
    for_cpu, named_images = device_name(device) == "cpu", read_preprocess(preprocess)
    source = Source(model, plugins, languages=()).model  # composed forms, which are standard ONNX
    pins = options.match_nodes(
        options.read_layer_precisions(layer_precisions, precision), [node.name or "" for node in all_nodes(source)]
    )
    with read_calibration(calibration, precision, bool(named_images)) as calibrating:
        # The samples have shapes of their own, so ranges are needed only to size images.
        profiles = resolve_profiles(source, read_shapes(shapes)) if shapes or named_images else []
        images = image_ports(named_images, profiles) if named_images else ()
        calibrating = calibrating or Calibrating(Calibration(), None)
        result, report = quantized(source, calibrating, precision, for_cpu, pins, profiles, images, None, progress)
    network = Network(result)
    network.quantization = report
    return network


def quantized(
    model: ir.Model,
    calibrating: Calibrating | None,
    precision: str,
    for_cpu: bool,
    pins: Mapping[str, str],
    profiles: Sequence[tuple[TensorSpec, ...]],
    images: Sequence[ImagePort],
    spare_device: str | None,
    progress: Progress | None,
) -> tuple[ir.Model, dict[str, Any]]:
    """`spare_device` runs the samples if ONNX Runtime refuses the model."""
    if calibrating is None and is_quantized(model):
        log.info("The model comes quantized, so it is built as it is, and its accuracy is unchecked.")
        return model, {"checked": False}
    settings, recording = (calibrating.settings, calibrating.recording) if calibrating else (Calibration(), None)
    if not (recording or settings.cache or settings.ranges or settings.weights_only):
        raise InputError(
            f"The precision {precision!r} needs the ranges of the model's tensors. Give typical inputs as "
            "calibration= or --calibration, or a calibration cache, or ask for weights only."
        )
    samples = Samples(recording.tensors(images), model.graph.inputs, settings.batch_size) if recording else None
    try:
        if samples:
            example = next(samples.batches(samples.all[:1]))
            bounds = samples.bounds()
        else:
            example = _zeros(profiles[0]) if profiles else {}
            bounds = {name: (list(array.shape),) * 2 for name, array in example.items()}
        shapes = {name: Range(low, high, high) for name, (low, high) in bounds.items()}
        devices = (
            [settings.device] if settings.device else ["cpu", spare_device] if samples and spare_device else ["cpu"]
        )
        open_model = functools.partial(_opened, shapes, devices)
        job = Job(settings, precision, for_cpu, pins, samples, example, open_model, progress or (lambda *_: None))
        return quantize_model(model, job)
    finally:
        if samples:
            samples.close()


def _zeros(inputs: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
    return {spec.name: np.zeros(tuple(map(sizes.lowest, spec.shape)), numpy_dtype(spec.dtype)) for spec in inputs}


@contextmanager
def _opened(shapes: Shapes, devices: Sequence[str], model: ir.Model) -> Iterator[Run]:
    for device in devices:
        try:
            engine = build(Network(model), device=device, shapes=shapes, effort=0, cache_dir=None)
            break
        except ModelError:
            if device == devices[-1]:
                raise
    with engine:
        yield engine.run
