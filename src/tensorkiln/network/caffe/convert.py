"""`tk.from_caffe`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from tensorkiln.errors import InputError, ModelError
from tensorkiln.network import graphs
from tensorkiln.network.caffe import pointwise, reading, ssd, statistics, views, windows  # noqa: F401
from tensorkiln.network.caffe.blobs import Blobs
from tensorkiln.network.caffe.layer import TRANSLATIONS, Layer, along, require, shape_of, type_key
from tensorkiln.network.caffe.reading import File, layer_type
from tensorkiln.network.default_sizes import set_default_sizes
from tensorkiln.network.files import Bytes
from tensorkiln.network.network import Network
from tensorkiln.network.tensor import Tensor

# The first whose pooling, like Caffe's, drops a last window that would start in the padding.
_OPSET = 22
_OPEN_AXES = {0: "batch", 2: "height", 3: "width"}


def from_caffe(
    prototxt: File, caffemodel: File | None, mean: File | ArrayLike | None = None, outputs: Sequence[str] | None = None
) -> Network:
    """Read a Caffe model from paths or bytes.

    Args:
        caffemodel: None for a network without weights.
        mean: subtracted from the first input: a .binaryproto, a mean image, or one number for each channel.
        outputs: the blobs to return. By default, those that no layer reads.
    """
    spec = reading.read_prototxt(prototxt, _check_types)
    weights = {} if caffemodel is None else reading.read_weights(caffemodel)
    layers = reading.active_layers(spec)
    net = Network(opset=_OPSET)
    net.model.graph.name = spec.name or "caffe"
    blobs = Blobs(net)

    mean_array = None if mean is None else _read_mean(mean)
    for name, shape in _declared_inputs(spec, layers):
        x = net.input(name, shape)
        is_centred = mean_array is not None and len(net.inputs) == 1
        blobs.write(f"{name}/mean", [name], [_subtract_mean(x, mean_array) if is_centred else x], read=[])
    for layer in layers:
        if type_key(layer_type(layer)) != "input":
            _translate(Layer(net, layer, list(weights.get(layer.name, ())), caffemodel is not None), blobs)

    wanted = [outputs] if isinstance(outputs, str) else outputs or blobs.unread()
    net.set_outputs(*map(blobs.read, wanted))
    blobs.name_tensors()
    _open_sizes(net.model, has_mean_image=mean_array is not None and mean_array.ndim > 1)
    return Network(net.finished())


def _check_types(layers: list[Any]) -> None:
    unknown = {layer_type(layer): layer.name for layer in reversed(layers)}
    unknown = {kind: name for kind, name in unknown.items() if type_key(kind) not in ("input", *TRANSLATIONS)}
    if unknown:
        listed = ", ".join(f"{kind} (layer '{name}')" for kind, name in sorted(unknown.items()))
        is_for_training = any(word in kind.lower() for kind in unknown for word in ("data", "loss", "accuracy"))
        hint = " This looks like a prototxt for training: give the deploy one." if is_for_training else ""
        raise ModelError(f"These Caffe layer types are not supported: {listed}.{hint}")


def _declared_inputs(spec: Any, layers: Sequence[Any]) -> list[tuple[str, list[int]]]:
    shapes = [list(shape.dim) for shape in spec.input_shape]
    shapes += [list(spec.input_dim[start : start + 4]) for start in range(0, len(spec.input_dim), 4)]
    names = list(spec.input)
    for layer in layers:
        if type_key(layer_type(layer)) == "input":
            given = [list(shape.dim) for shape in layer.input_param.shape]
            shapes += given * len(layer.top) if len(given) == 1 else given
            names += layer.top
    if not names or len(names) != len(shapes) or not all(shape and min(shape) > 0 for shape in shapes):
        raise ModelError(f"A prototxt needs inputs with one shape each, but this one has {names} with shapes {shapes}.")
    return list(zip(names, shapes, strict=True))


def _translate(layer: Layer, blobs: Blobs) -> None:
    spec = layer.spec
    translation = TRANSLATIONS[type_key(layer_type(spec))]
    try:
        bottoms = [blobs.read(name) for name in spec.bottom]
        try:
            inspect.signature(translation).bind(layer, *bottoms)
        except TypeError:
            raise ModelError(f"it can't take {len(bottoms)} bottoms.") from None
        tops = translation(layer, *bottoms)
        require(
            not layer.blobs, f"the caffemodel has weights for it that it doesn't use: {[*map(np.shape, layer.blobs)]}."
        )
        blobs.write(spec.name, spec.top, [tops] if isinstance(tops, Tensor) else tops, read=bottoms)
    except ModelError as error:
        raise ModelError(f"Caffe layer '{spec.name}' ({layer_type(spec)}): {error}") from error


def _read_mean(mean: Any) -> np.ndarray:
    """One value for each channel, or an image as [channels, height, width]."""
    try:
        array = (
            reading.read_caffe_mean(mean) if isinstance(mean, str | os.PathLike | Bytes) else np.array(mean, np.float32)
        )
    except (TypeError, ValueError):
        raise InputError(f"Expected the mean as a .binaryproto file or numbers, but got {mean!r}.") from None
    if array.size == max(array.shape, default=1):
        return array.reshape(-1)
    return array[0] if array.ndim == 4 and len(array) == 1 else array[None] if array.ndim == 2 else array


def _subtract_mean(x: Tensor, mean: Any) -> Tensor:
    shape = shape_of(x)[1:]
    if mean.ndim == 1 and mean.size in (1, *shape[:1]):
        return x - along(mean, x, 1)
    margins = [whole - size for whole, size in zip(mean.shape, shape, strict=False)]
    if not (mean.ndim == len(shape) == 3 and margins[0] == 0 and min(margins) >= 0):
        raise ModelError(f"A mean of shape {mean.shape} doesn't fit the input '{x.name}' of shape {x.shape}.")
    # Caffe tests on the centre of its training images, and so of their mean.
    return x - mean[tuple(slice(margin // 2, margin // 2 + size) for margin, size in zip(margins, shape, strict=True))]


def _open_sizes(model: ir.Model, has_mean_image: bool) -> None:
    """Let `shapes=` change the batch and the image size. Inputs that declare the same size share its name."""
    defaults: dict[str, int] = {}
    for value in model.graph.inputs:
        sizes: list[Any] = list(value.shape or ())
        for axis, name in _OPEN_AXES.items():
            if axis == 0 or (len(sizes) == 4 and not has_mean_image):
                name = name if defaults.get(name, sizes[axis]) == sizes[axis] else f"{value.name}_{name}"
                defaults[name], sizes[axis] = sizes[axis], name
        value.shape = ir.Shape(sizes)
    set_default_sizes(model, defaults)
    ranks = {value: len(value.shape or ()) for value in model.graph.outputs if not value.is_graph_input()}
    graphs.forget_shapes(model.graph)
    for value, rank in ranks.items():
        value.shape = ir.Shape([None] * rank)
    graphs.infer_shapes(model)
