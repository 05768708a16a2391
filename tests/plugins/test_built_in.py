"""The built-in plugins against loops in NumPy, which follow TensorRT's rules."""

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tests.plugins.support import custom_model
from tests.support import random_array, relative_error


def overlap(a, b, pixel=0):
    (a0, a1), (b0, b1) = (np.sort(np.reshape(box, (2, 2)), axis=0) for box in (a, b))
    sides = np.minimum(a1, b1) - np.maximum(a0, b0)
    shared = np.prod(sides + pixel) if (sides >= 0).all() else pixel
    return shared and shared / (np.prod(a1 - a0 + pixel) + np.prod(b1 - b0 + pixel) - shared)


def padded(images, most, no_class):
    """From each image's list of (score, class, box)."""
    boxes, scores = np.zeros((len(images), most, 4)), np.zeros((len(images), most))
    classes = np.full((len(images), most), no_class)
    for image, found in enumerate(images):
        for place, detection in enumerate(found[:most]):
            scores[image, place], classes[image, place], boxes[image, place] = detection
    return np.array([[min(len(found), most)] for found in images]), boxes, scores, classes


def efficient_nms(boxes, scores, anchors=None, **options):
    scores = 1 / (1 + np.exp(-scores.astype(np.float64))) if options["score_activation"] else scores
    images = []
    for image, own in enumerate(scores):
        images.append(kept := [])
        for row, label in sorted(np.ndindex(own.shape), key=lambda at: -own[at]):
            if own[row, label] < options["score_threshold"] or label == options["background_class"]:
                continue
            box = (boxes[image, row] if boxes.ndim == 3 else boxes[image, row, label]).astype(np.float64)
            if anchors is not None:
                anchor = anchors[image % len(anchors), row]
                if options["box_coding"]:
                    box = np.r_[box[:2] * anchor[2:] + anchor[:2], np.exp(box[2:]) * anchor[2:]]
                else:
                    box = (np.sort(box.reshape(2, 2), axis=0) + np.sort(anchor.reshape(2, 2), axis=0)).ravel()
            if options["box_coding"]:
                box = np.r_[box[:2] - box[2:] / 2, box[:2] + box[2:] / 2]
            rivals = [other for _, kind, other in kept if options["class_agnostic"] or kind == label]
            if all(overlap(box, other) < options["iou_threshold"] for other in rivals):
                kept.append((own[row, label], label, box))
    return padded(images, options["max_output_boxes"], 0)


def batched_nms(boxes, scores, **options):
    images = []
    for image, own in enumerate(scores):
        found = []
        for label in set(range(options["numClasses"])) - {options["backgroundLabelId"]}:
            kept = []
            for row in np.argsort(-own[:, label], kind="stable")[: options["topK"]]:
                box = boxes[image, row, 0 if options["shareLocation"] else label].astype(np.float64)
                overlaps = [overlap(box, other, 1 - options["isNormalized"]) for _, _, other in kept]
                if own[row, label] > options["scoreThreshold"] and max(overlaps, default=0) <= options["iouThreshold"]:
                    kept.append((own[row, label], label, box))
            found += [(score, label, box.clip(0, 1) if options["clipBoxes"] else box) for score, _, box in kept]
        images.append(sorted(found, key=lambda detection: -detection[0]))
    return padded(images, options["keepTopK"], -1)


def detector(name, inputs, options, opset=11, domain="TRT"):
    """With an open batch and an open number of boxes, and outputs as bare as exporters leave them."""
    info = onnx.helper.make_tensor_value_info
    real = onnx.helper.np_dtype_to_tensor_dtype(inputs["boxes"].dtype)
    kinds = [onnx.TensorProto.INT32, real, real, onnx.TensorProto.INT32 if name.startswith("Efficient") else real]
    outputs = [info(*pair, None) for pair in zip(("count", "found", "chances", "classes"), kinds, strict=True)]
    node = onnx.helper.make_node(name, inputs, [y.name for y in outputs], "nms", None, domain, plugin_version="1")
    node.attribute.extend(onnx.helper.make_attribute(*item) for item in options.items())
    given = [info(key, real, ["batch" if len(x) > 1 else 1, "rows", *x.shape[2:]]) for key, x in inputs.items()]
    imports = [onnx.helper.make_opsetid(*item) for item in {domain: 1, "": opset}.items()]
    return onnx.helper.make_model(onnx.helper.make_graph([node], "g", given, outputs), opset_imports=imports)


def check(name, reference, inputs, options, device, **model_options):
    shapes = {"batch": tk.Range(1, 2, 3)} if len(inputs["boxes"]) > 1 else {}
    shapes["rows"] = tk.Range(1, 40, 64)
    engine = tk.build(detector(name, inputs, options, **model_options), device=device, shapes=shapes, effort=0)
    fewer = {key: x[:1, :3] for key, x in inputs.items()}
    for feed in (fewer, {**inputs, "scores": inputs["scores"] * 0 - 20}, inputs):
        expected = reference(*feed.values(), **options)
        for actual, wanted in zip(engine.run(feed).values(), expected, strict=True):
            assert actual.shape == wanted.shape
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5)
    assert expected[0].min() > 0
    return expected


def random_boxes(generator, *shape):
    corner = generator.uniform(-0.1, 0.5, (*shape, 2))
    return np.concatenate([corner, corner + generator.uniform(0.3, 0.7, (*shape, 2))], -1).astype(np.float32)


EFFICIENT = {
    "score_threshold": 0.25,
    "iou_threshold": 0.45,
    "max_output_boxes": 30,
    "background_class": -1,
    "score_activation": 0,
    "class_agnostic": 0,
    "box_coding": 0,
}
BATCHED = {
    "shareLocation": 1,
    "backgroundLabelId": -1,
    "numClasses": 3,
    "topK": 20,
    "keepTopK": 18,
    "scoreThreshold": 0.25,
    "iouThreshold": 0.45,
    "isNormalized": 1,
    "clipBoxes": 1,
}


@pytest.mark.parametrize(
    ("changes", "box_axes", "anchor_batch", "opset", "domain"),
    [
        ({}, (), 0, 11, "TRT"),
        ({"box_coding": 1, "score_activation": 1, "background_class": 1, "max_output_boxes": 5}, (3,), 1, 13, ""),
        ({"class_agnostic": 1, "score_threshold": 0.0}, (), 2, 20, "TRT"),
    ],
)
def test_efficient_nms(any_device, changes, box_axes, anchor_batch, opset, domain):
    generator = np.random.default_rng(opset)
    inputs = {"boxes": random_boxes(generator, 2, 40, *box_axes), "scores": generator.random((2, 40, 3), np.float32)}
    if anchor_batch:
        inputs["anchors"] = random_boxes(generator, anchor_batch, 40)
    check("EfficientNMS_TRT", efficient_nms, inputs, EFFICIENT | changes, any_device, opset=opset, domain=domain)


@pytest.mark.parametrize(
    "changes", [{}, {"shareLocation": 0, "backgroundLabelId": 0, "isNormalized": 0, "clipBoxes": 0, "keepTopK": 7}]
)
def test_batched_nms(any_device, changes):
    options, generator = BATCHED | changes, np.random.default_rng(len(changes))
    boxes = random_boxes(generator, 2, 40, 1 if options["shareLocation"] else 3) * (1 if not changes else 12)
    inputs = {"boxes": boxes, "scores": generator.random((2, 40, 3), np.float32)}
    check("BatchedNMSDynamic_TRT", batched_nms, inputs, options, any_device)


def test_only_efficient_nms_counts_a_tie_with_a_threshold_as_reaching_it(any_device):
    boxes = np.float32([[[0, 0, 1, 1], [0, 0, 1, 0.5], [2, 2, 3, 3]]])  # the first two overlap by exactly a half
    scores = np.float32([[[0.9], [0.8], [0.25]]])
    options = EFFICIENT | {"iou_threshold": 0.5}
    found = check("EfficientNMS_TRT", efficient_nms, {"boxes": boxes, "scores": scores}, options, any_device)
    assert found[2][0, :3] == pytest.approx([0.9, 0.25, 0])
    inputs, options = {"boxes": boxes[:, :, None], "scores": scores}, BATCHED | {"numClasses": 1, "iouThreshold": 0.5}
    found = check("BatchedNMSDynamic_TRT", batched_nms, inputs, options, any_device)
    assert found[2][0, :3] == pytest.approx([0.9, 0.8, 0])


def test_a_half_model_gets_half_detections():
    generator = np.random.default_rng(0)
    inputs = {"boxes": random_boxes(generator, 1, 20), "scores": generator.random((1, 20, 2))}
    inputs = {key: x.astype(np.float16) for key, x in inputs.items()}
    outputs = tk.build(detector("EfficientNMS_TRT", inputs, EFFICIENT), device="cpu", shapes={"rows": 20}).run(inputs)
    assert [y.dtype.name for y in outputs.values()] == ["int32", "float16", "float16", "int32"]
    np.testing.assert_array_equal(outputs["found"], efficient_nms(*inputs.values(), **EFFICIENT)[1])


def test_an_overlap_that_onnx_cannot_express_is_refused():
    inputs = {"boxes": np.zeros((1, 4, 1, 4), np.float32), "scores": np.zeros((1, 4, 3), np.float32)}
    model = detector("BatchedNMSDynamic_TRT", inputs, BATCHED | {"isNormalized": 0, "caffeSemantics": 0})
    with pytest.raises(tk.ModelError, match=r"BatchedNMSDynamic_TRT.*caffeSemantics=0"):
        tk.build(model, device="cpu", shapes={"rows": 4})


def test_group_normalization(any_device):
    x, scale, bias = random_array(2, 6, 5, 7) + 3, random_array(6, seed=1), random_array(6, seed=2)
    model = custom_model(
        "g (float[n,6,h,7] x) => (float[n,6,h,7] y) { y = GroupNormalizationPlugin<num_groups=3, eps=0.1>(x, s, b) }",
        opset=11,
        s=scale,
        b=bias,
    )
    engine = tk.build(model, device=any_device, shapes={"n": tk.Range(1, 2, 4), "h": tk.Range(1, 4, 9)}, effort=0)
    groups = x.astype(np.float64).reshape(2, 3, -1)
    normal = ((groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 0.1)).reshape(x.shape)
    assert relative_error(engine.run(x)["y"], normal * scale[:, None, None] + bias[:, None, None]) < 1e-5


@pytest.mark.parametrize(("batch", "opset"), [(2, 11), (2, 20), ("N", 20)])
def test_the_shapes_of_detections_are_known_before_a_run(any_device, batch, opset):
    (nms,) = (each for each in tk.Plugin.registered() if each.name == "EfficientNMS_TRT")
    net = tk.Network(opset=opset)
    net.set_outputs(
        *nms(net, net.input("boxes", (batch, 9, 4)), net.input("scores", (batch, 9, 3)), max_output_boxes=5)
    )
    shapes = {"boxes": (2, 9, 4), "scores": (2, 9, 3)}
    with tk.build(net, device=any_device, shapes=shapes, effort=0) as engine:
        assert [info.shape for info in engine.outputs] == [(2, 1), (2, 5, 4), (2, 5), (2, 5)]
