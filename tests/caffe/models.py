"""Small Caffe models made on the spot, and OpenCV's answers for them."""

import numpy as np
import pytest

from tensorkiln.network.caffe.schema import new_message


def layer(kind, parameters="", bottom="data", top="out"):
    """A layer that is named after its first top."""
    blobs = [f'bottom: "{name}"' for name in bottom.split()] + [f'top: "{name}"' for name in top.split()]
    return f'layer {{ name: "{top.split()[0]}" type: "{kind}" {" ".join(blobs)} {parameters} }}'


def prototxt(shape, *layers):
    sizes = " ".join(f"dim: {size}" for size in shape)
    return "\n".join([f'input: "data"\ninput_shape {{ {sizes} }}', *layers]).encode()


def fill_blob(blob, array):
    blob.shape.dim.extend(array.shape)
    blob.data.append(array.astype("<f4").tobytes())
    return blob


def caffemodel(**weights):
    if not weights:
        return None
    message = new_message("Weights")
    for name, arrays in weights.items():
        entry = message.layer.add(name=name.encode())
        for array in arrays:
            fill_blob(entry.blobs.add(), array)
    return message.SerializeToString()


def opencv_outputs(text, weights, x, names):
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("needs OpenCV 4, which reads Caffe models")
    net = cv2.dnn.readNetFromCaffe(*(np.frombuffer(data, np.uint8) for data in (text, weights) if data))
    net.setInput(x)
    return dict(zip(names, net.forward(list(names)), strict=True))


def detections(rows):
    """Without the rows of zeros that OpenCV pads with, in one order."""
    rows = rows.reshape(-1, 7)
    rows = rows[rows[:, 2] > 0]
    return rows[np.lexsort((-rows[:, 2], rows[:, 1], rows[:, 0]))]
