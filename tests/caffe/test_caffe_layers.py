import numpy as np
import pytest

import tensorkiln as tk
from tests.caffe.models import caffemodel, detections, layer, opencv_outputs, prototxt
from tests.support import random_array, reference, relative_error

DECLARED = (1, 4, 8, 8)
# Another batch and size than declared, so that no layer may depend on those.
X = random_array(2, 4, 7, 10)
X64 = X.astype(np.float64)
SCALES = random_array(4)
TWIN = layer("TanH", top="twin")


def case(name, *layers, **weights):
    blobs = {key: [np.abs(random_array(*shape, seed=i)) for i, shape in enumerate(weights[key])] for key in weights}
    return pytest.param(prototxt(DECLARED, *layers), caffemodel(**blobs), id=name)


def convolution(kind, parameters):
    return layer(kind, f"convolution_param {{ num_output: 6 {parameters} }}")


def pooling(parameters):
    return case(f"pool {parameters}", layer("Pooling", f"pooling_param {{ {parameters} }}"))


def ssd(priors, detection, boxes, sets=1):
    classes = f"num_classes: 3 background_label_id: 0 share_location: {str(sets == 1).lower()}"

    def head(name, channels):
        return [
            layer("Convolution", f"convolution_param {{ num_output: {channels} kernel_size: 3 }}", "small", name),
            layer("Permute", "permute_param { order: 0 order: 2 order: 3 order: 1 }", name, f"{name}_p"),
            layer("Flatten", "", f"{name}_p", f"{name}_f"),
        ]

    return case(
        f"ssd {detection.split()[1]}",
        layer("Power", "power_param { scale: 0.1 }", top="small"),
        *head("loc", boxes * 4 * sets),
        *head("conf", boxes * 3),
        layer("Sigmoid", "", "conf_f", "scores"),
        layer("PriorBox", f"prior_box_param {{ {priors} }}", "loc data", "priors"),
        layer("DetectionOutput", f"detection_output_param {{ {classes} {detection} }}", "loc_f scores priors"),
        loc=[(boxes * 4 * sets, 4, 3, 3), (boxes * 4 * sets,)],
        conf=[(boxes * 3, 4, 3, 3), (boxes * 3,)],
    )


KNOWN_TO_OPENCV = [
    case("conv", convolution("Convolution", "kernel_size: 3 pad: 2 dilation: 2 group: 2"), out=[(6, 2, 3, 3), (6,)]),
    case(
        "conv by axis",
        convolution(
            "Convolution", "kernel_h: 1 kernel_w: 3 pad_h: 0 pad_w: 1 stride_h: 2 stride_w: 1 bias_term: false"
        ),
        out=[(6, 4, 1, 3)],
    ),
    case("deconv", convolution("Deconvolution", "kernel_size: 4 stride: 2 pad: 1"), out=[(4, 6, 4, 4), (6,)]),
    pooling("kernel_size: 3 stride: 2"),
    pooling("kernel_size: 2 stride: 2 pad: 1"),
    pooling("kernel_size: 2 stride: 2 ceil_mode: false"),
    pooling("pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    pooling("pool: AVE kernel_size: 2 stride: 2 pad: 1"),
    pooling("pool: AVE kernel_h: 2 kernel_w: 3 stride: 2"),
    pooling("pool: AVE global_pooling: true"),
    case("batch norm", layer("BatchNorm", "batch_norm_param { eps: 0.1 }"), out=[(4,), (4,), (1,)]),
    case("scale", layer("Scale", "scale_param { bias_term: true }"), out=[(4,), (4,)]),
    case("prelu", layer("PReLU"), out=[(4,)]),
    case("leaky", layer("ReLU", "relu_param { negative_slope: 0.1 }")),
    *(case(kind, layer(kind)) for kind in ("AbsVal", "BNLL", "ELU", "Sigmoid", "Softmax", "Dropout", "Flatten")),
    case("power", layer("Power", "power_param { power: 2 scale: 0.5 shift: 9 }")),
    case("exp", layer("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }")),
    case("lrn", layer("LRN", "lrn_param { local_size: 3 alpha: 0.5 }")),
    case("lrn within", layer("LRN", "lrn_param { local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL }")),
    case("mvn", layer("MVN")),
    case("normalize", layer("Normalize", "norm_param { across_spatial: false channel_shared: false }"), out=[(4,)]),
    case("weighted sum", TWIN, layer("Eltwise", "eltwise_param { coeff: 2 coeff: -1 }", "data twin")),
    case("max", TWIN, layer("Eltwise", "eltwise_param { operation: MAX }", "data twin")),
    case("slice", layer("Slice", "slice_param { slice_point: 1 }", top="a b"), layer("Concat", "", "b a")),
    case("equal slices", layer("Slice", top="a b"), layer("Concat", "concat_param { axis: 3 }", "b a")),
    case("reshape", layer("Reshape", "reshape_param { shape { dim: 2 dim: -1 } axis: 1 num_axes: 1 }")),
    case("flatten some", layer("Flatten", "flatten_param { axis: 1 end_axis: 2 }")),
    case(
        "crop",
        layer("Pooling", "pooling_param { kernel_size: 4 }", top="less"),
        layer("Crop", "crop_param { offset: 1 offset: 2 }", "data less"),
    ),
    ssd(
        "min_size: 3 max_size: 6 aspect_ratio: 2 clip: false variance: 0.1 variance: 0.1 variance: 0.2 variance: 0.2",
        "code_type: CENTER_SIZE nms_param { nms_threshold: 0.4 top_k: 20 } keep_top_k: 9 confidence_threshold: 0.3",
        boxes=4,
    ),
    ssd(
        "min_size: 4 aspect_ratio: 3 flip: false clip: true variance: 0.05 step: 2 offset: 0.3",
        "code_type: CORNER nms_param { nms_threshold: 0.3 } keep_top_k: 500",
        boxes=2,
        sets=3,
    ),
]


@pytest.mark.parametrize(("text", "weights"), KNOWN_TO_OPENCV)
def test_layer_matches_opencv(text, weights):
    expected = opencv_outputs(text, weights, X, ["out"])["out"]
    actual = tk.build(tk.from_caffe(text, weights), device="cpu", shapes={"data": X.shape}).run(X)["out"]
    if b"DetectionOutput" in text:
        actual, expected = actual[0, 0], detections(expected)
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(("text", "weights"), KNOWN_TO_OPENCV)
def test_layer_compiles(text, weights, device):
    network = tk.from_caffe(text, weights)
    actual = tk.build(network, device=device, shapes={"data": X.shape}, effort=0).run(X)["out"]
    assert relative_error(actual, reference(network.to_onnx(), {"data": X})["out"]) < 1e-4


@pytest.mark.parametrize(
    ("layers", "blobs", "expected"),
    [
        ([layer("Bias")], [SCALES], X + SCALES[:, None, None]),
        ([layer("Tile", "tile_param { tiles: 2 }")], [], np.tile(X, (1, 2, 1, 1))),
        ([layer("Threshold", "threshold_param { threshold: 0.5 }")], [], X > 0.5),
        ([layer("Log", "log_param { base: 10 shift: 9 }")], [], np.log10(X64 + 9)),
        ([layer("Swish", "swish_param { beta: 2 }")], [], X / (1 + np.exp(-2 * X64))),
        ([layer("Reduction", "reduction_param { operation: ASUM axis: 2 coeff: 3 }")], [], 3 * abs(X64).sum((2, 3))),
        ([layer("ArgMax", "argmax_param { axis: 1 }")], [], X.argmax(1)[:, None]),
        ([layer("ArgMax")], [], X.reshape(2, -1).argmax(1).reshape(2, 1, 1, 1)),
        ([layer("BatchNorm")], [SCALES, SCALES, np.zeros(1)], X64 / np.sqrt(1e-5)),
        (
            [layer("BatchNorm", "batch_norm_param { use_global_stats: false }")],
            [SCALES, SCALES, np.ones(1)],
            (X64 - X64.mean((0, 2, 3), keepdims=True)) / np.sqrt(X64.var((0, 2, 3), keepdims=True) + 1e-5),
        ),
        (
            [
                layer("Reduction", "reduction_param { operation: MEAN axis: 2 }", top="gate"),
                layer("Scale", "scale_param { axis: 0 }", "data gate"),
            ],
            [],
            X * X64.mean((2, 3), keepdims=True),
        ),
    ],
)
def test_layer_matches_numpy(layers, blobs, expected):
    network = tk.from_caffe(prototxt(DECLARED, *layers), caffemodel(out=blobs))
    assert relative_error(tk.build(network, device="cpu", shapes={"data": X.shape}).run(X)["out"], expected) < 1e-5


def test_inner_product_over_the_last_axes_with_a_transposed_weight():
    weight, bias = random_array(70, 5), random_array(5)
    text = prototxt(X.shape, layer("InnerProduct", "inner_product_param { num_output: 5 axis: 2 transpose: true }"))
    actual = tk.build(tk.from_caffe(text, caffemodel(out=[weight, bias])), device="cpu").run(X)["out"]
    assert relative_error(actual, X64.reshape(2, 4, 70) @ weight + bias) < 1e-5
