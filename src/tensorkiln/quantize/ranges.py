"""Each tensor's range: from the user, else from a cache that can be trusted, else from the data."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from tensorkiln.errors import InputError, StaleCacheError
from tensorkiln.network import graphs
from tensorkiln.network.builder import not_found
from tensorkiln.quantize.cache_file import Origin, read_cache, write_cache
from tensorkiln.quantize.calibration import Calibration, Span
from tensorkiln.quantize.editing import constant, is_op, name_of, only_reader, operand
from tensorkiln.quantize.fingerprints import model_fingerprint, was_made_for
from tensorkiln.quantize.histogram import Histogram
from tensorkiln.quantize.methods import choose_span, relative_loss
from tensorkiln.quantize.placement import moved_inputs

log = logging.getLogger(__name__)

# Given tensors and whether their bins are needed: their histograms, and the means of the layers' inputs.
Observe = Callable[[Collection[str], bool], tuple[dict[str, Histogram], dict[str, np.ndarray]]]

# A cached range that loses this much of a tensor, and far more than a measured one, was made for other data.
_STALE_LOSS = 0.25
_STALE_FACTOR = 4
# By the operators that read a tensor: the value below which their result is constant, or within 0.003 of it.
_FLOORS: dict[tuple[str, ...], float] = {("Mul", "Sigmoid"): -8, ("Gelu",): -4, ("HardSwish",): -3, ("Relu",): 0}


class Ranges:
    def __init__(self, model: ir.Model, settings: Calibration, precision: str, samples: str | None) -> None:
        """`samples` is their fingerprint, if there are any."""
        self._settings, self._path = settings, settings.cache_path
        self._values = {name_of(value): value for value in graphs.values_of(model.graph)}
        # FP8's steps grow with the value, so cutting off the largest gains nothing.
        self._method = "minmax" if precision == "fp8" else settings.method
        for name in settings.spans.keys() - self._values.keys():
            raise not_found("tensor", name, self._values)
        recipe = (samples, self._method, settings.percentile, settings.symmetric, settings.tolerance is None)
        self.found = Origin(model_fingerprint(model) if self._path else "", " ".join(map(str, recipe)))
        self._foreign: dict[str, Span] | None = None
        self._has_samples = samples is not None
        self._read_cache(model)

    def gather(self, needed: Collection[str], observe: Observe | None) -> dict[str, Span]:
        if self._foreign is not None:
            self.found.spans = {name: self._narrowed(name, span) for name, span in self._foreign.items()}
            self._check_names(needed)
        given = self._settings.spans
        known = self.found.spans if self._foreign is None else {}
        missing = [name for name in needed if name not in given and name not in known]
        if observe is not None and (missing or not self.found.means):
            histograms, means = observe(missing, self._method != "minmax" or self._foreign is not None)
            self.found.means = {name: values.tolist() for name, values in means.items()}
            self._measure(histograms)
        return {name: _above_floor(self._values.get(name), span) for name, span in self.found.spans.items()} | given

    def save(self) -> None:
        if self._path and self._has_samples and self._foreign is None:
            write_cache(self._path, self.found, self._method, self._settings.single_file)

    def _read_cache(self, model: ir.Model) -> None:
        if self._path is None:
            return
        cache = read_cache(self._path)
        if cache is None:
            if not self._has_samples:
                raise InputError(f"The calibration cache '{self._path}' is missing or empty, and there is no data.")
            if not self._path.parent.is_dir():
                raise InputError(f"The calibration cache '{self._path}' can't be written: its folder is missing.")
        elif cache.origin is None:
            self._foreign = cache.spans
        elif (cache.origin.data == self.found.data or not self._has_samples) and was_made_for(
            model, self.found.model, cache.origin.model
        ):
            self.found = cache.origin
        elif self._has_samples:
            log.warning("Calibrating again: the cache '%s' was made for other data, weights or settings.", self._path)
        else:
            raise StaleCacheError(
                f"The calibration cache '{self._path}' was made for another model, or for other weights. "
                "Give calibration data to make it again."
            )

    def _check_names(self, needed: Collection[str]) -> None:
        """Two models often share the name of an input, and no other."""
        cached = self.found.spans
        in_model, in_cache = sum(name in self._values for name in cached), sum(name in cached for name in needed)
        if 2 * in_model <= len(cached) and 2 * in_cache <= len(needed):
            raise InputError(
                f"The calibration cache '{self._path}' was made for another model: only {in_model} of its "
                f"{len(cached)} tensors are in this one."
            )

    def _measure(self, histograms: dict[str, Histogram]) -> None:
        stale = []
        for name, histogram in histograms.items():
            span = choose_span(histogram, self._method, self._settings)
            if name in self.found.spans:
                limit = max(_STALE_LOSS, _STALE_FACTOR * relative_loss(histogram, span))
                if relative_loss(histogram, self.found.spans[name]) <= limit:
                    continue
                stale.append(name)
            self.found.spans[name] = span
        if stale:
            self.found.spans |= {
                name: choose_span(histogram, self._method, self._settings) for name, histogram in histograms.items()
            }
            log.warning(
                "The calibration cache '%s' was made for other data: %d of its ranges, such as that of '%s', don't fit "
                "the samples. It is left as it is, and not used.",
                *(self._path, len(stale), stale[0]),
            )

    def _narrowed(self, name: str, span: Span) -> Span:
        """TensorRT's ranges are symmetric, which wastes half of the levels after a ReLU."""
        return (0.0, span[1]) if _is_never_negative(self._values.get(name)) else span


def _above_floor(value: ir.Value | None, span: Span) -> Span:
    """No levels are spent on values that the activation which follows can't tell apart."""
    if value is None or value.is_graph_output():
        return span
    readers = sorted(value.consumers(), key=lambda node: node.op_type)
    floor = _FLOORS.get(tuple(node.op_type for node in readers), -math.inf)
    is_gate = len(readers) != 2 or only_reader(readers[1].outputs[0]) is readers[0]
    return (max(span[0], floor), span[1]) if is_gate and span[1] > floor else span


def _is_never_negative(value: ir.Value | None) -> bool:
    if value is None or (node := value.producer()) is None:
        return False
    if is_op(node, "Clip"):
        low = constant(operand(node, 1))
        return low is not None and bool(low >= 0)
    sources = moved_inputs(node)
    is_moved = len(sources) == (len(node.inputs) if node.op_type == "Concat" else 1)
    return is_op(node, "Relu", "Sigmoid") or (is_moved and all(_is_never_negative(source) for _, source in sources))
