"""Every device's preprocessing against OpenCV's and Pillow's own resizing."""

import subprocess
import sys

import cv2
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime.emulator.memory import EmulationError
from tensorkiln.vision import tables
from tests.support import make_model, random_array, reference, relative_error
from tests.vision.pictures import BATCH, expected_levels, identity, levels_engine, noise, worst_difference

FITS = [
    {"resize": "stretch"},
    {"resize": "letterbox", "pad": (3, 114, 250)},
    {"resize": "letterbox", "align": "center", "pad": 114},
    {"resize": "crop", "crop_fraction": 0.875},
]


def awkward_images():
    sizes = [(1, 1), (1, 301), (203, 1), (2, 3), (24, 32), (48, 64), (72, 96), (25, 31), (377, 501)]
    whole = noise(150, 210, 3)
    views = [whole[7:100, 13:190], whole[::-1, ::-2], whole[..., ::-1], noise(3, 41, 59).transpose(1, 2, 0)]
    return [noise(*size, 3) for size in sizes] + views


@pytest.mark.parametrize("fit", FITS, ids=str)
def test_resizing_is_within_one_level_of_opencv(any_device, fit):
    images = [*awkward_images(), np.tile(noise(540, 960, 3), (8, 8, 1))]  # 8K
    outputs = levels_engine(any_device, **fit).run(images)
    assert worst_difference(outputs, images, pad=fit.get("pad", 0)) <= 1


@pytest.mark.parametrize(("antialias", "fit"), [("bilinear", FITS[3]), ("bicubic", FITS[2])], ids=str)
def test_antialiasing_is_within_one_level_of_pillow(any_device, antialias, fit):
    images = [image for image in awkward_images() if max(image.shape) < 200 or any_device != "emulator"]
    images = [image for image in images if image.shape[0] < 100 * image.shape[1]]  # Pillow turns its passes round there
    outputs = levels_engine(any_device, antialias=antialias, **fit).run(images)
    assert worst_difference(outputs, images, pad=fit.get("pad", 0), antialias=antialias) <= 1


def test_random_sizes_on_both_sides(device):
    generator = np.random.default_rng(4)
    for fit in (FITS[2], FITS[3]):
        height, width = generator.integers(1, 70, 2)
        images = [noise(*generator.integers(1, 400, 2), 3) for _ in range(16)]
        outputs = levels_engine(device, f"N,3,{height},{width}", layout="nchw", **fit).run(images)
        assert worst_difference(outputs, images, size=(height, width), pad=fit.get("pad", 0)) <= 1


@pytest.mark.parametrize("shape", ["N,3,24,32", "N,24,32,3"])
def test_each_channel_of_each_image_gets_its_own_mean_and_std(any_device, shape):
    mean, std = np.array([0.1, 0.5, 0.9])[:, None, None], np.array([0.2, 0.5, 2])[:, None, None]
    options = {"model_channels": "rgb", "scale": 1 / 255, "mean": mean.ravel(), "std": std.ravel(), "pad": (9, 99, 199)}
    images = [noise(30, 70, 3), noise(90, 20, 4), noise(11, 13)]
    outputs = levels_engine(any_device, shape, **options).run(images)
    tensor = outputs["y"] if shape == "N,3,24,32" else outputs["y"].transpose(0, 3, 1, 2)
    rgb = [images[0][..., ::-1], images[1][..., 2::-1], np.stack([images[2]] * 3, -1)]
    levels = {"y": (tensor * std + mean) * 255}
    for found, image, transform in zip(levels["y"], rgb, outputs.transforms, strict=True):
        assert np.abs(found - expected_levels(image, transform, pad=options["pad"])).max() <= 1.001


def test_grey_models_and_integer_inputs(any_device):
    options = tk.ImageInput("grey", resize="stretch", scale=1)
    engine = tk.build(identity("1,1,24,32", "uint8"), device=any_device, effort=0, preprocess=options)
    image = noise(50, 77, 3)
    for order, code in (("rgb", cv2.COLOR_RGB2GRAY), ("bgr", cv2.COLOR_BGR2GRAY)):
        outputs = engine.run(image, array_channels=order)
        assert outputs["y"].dtype == np.uint8
        assert worst_difference(outputs, [cv2.cvtColor(image, code)]) <= 1


def stem(channels=3, stride=2):
    body = f"y = Conv<strides=[{stride},{stride}], pads=[1,1,1,1]>(x, w)"
    return make_model(
        f"g (float[N,{channels},24,32] x) => (float[N,8,h,v] y) {{ {body} }}", w=random_array(8, channels, 3, 3)
    )


@pytest.mark.parametrize(("stride", "antialias"), [(1, False), (2, False), (2, True)])
def test_one_kernel_makes_the_first_layers_layout(device, stride, antialias):
    options, images = tk.ImageInput("rgb", "bgr", pad=114, antialias=antialias), [noise(50, 41, 3), noise(9, 90, 3)]
    engine = tk.build(stem(stride=stride), device=device, effort=0, precision="fp16", shapes=BATCH, preprocess=options)
    plain = tk.build(stem(stride=stride), device="emulator", precision="fp16", shapes=BATCH)
    assert len(engine.inspect()["kernels"]) == len(plain.inspect()["kernels"])
    tensor, _ = tk.preprocess(images, options, engine.inputs[0].shape)
    assert relative_error(engine.run(images)["y"], reference(stem(stride=stride), {"x": tensor})["y"]) < 5e-3


@pytest.mark.gpu
def test_tuning_reads_no_image():
    engine = tk.build(stem(), device="cuda", effort=1, shapes=BATCH, preprocess=tk.ImageInput("rgb", antialias=True))
    assert np.isfinite(engine.run(noise(50, 41))["y"]).all()


@pytest.mark.parametrize(("channels", "antialias"), [("bgr", False), ("gray", "bicubic")])
def test_it_compiles_for_a_gpu_and_loads_without_the_compiler(tmp_path, channels, antialias):
    options = tk.ImageInput(channels, antialias=antialias)
    tk.build(stem(options.channels), arch="sm_90", shapes=BATCH, preprocess=options).save(tmp_path / "e")
    script = (
        "import sys, tensorkiln.runtime.cuda.images, tensorkiln.runtime.mapping, tensorkiln.runtime.loading as loading;"
        "print(loading.load(sys.argv[1], lazy=True).images, {'triton', 'onnx', 'cv2'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", script, tmp_path / "e"], capture_output=True, text=True, check=True)
    assert printed.stdout.strip() == f"{ {'x': options} } set()"


def test_several_inputs_and_padded_batches(any_device):
    model = make_model(
        "g (float[4,3,8,8] a, float[4,1,1,1] k, float[4,1,8,8] b) => (float[4,3,8,8] y) { s = Add(a, b) y = Mul(s, k) }"
    )
    options = {"b": tk.ImageInput("gray", scale=1), "a": tk.ImageInput("rgb", "rgb", scale=1)}
    engine = tk.build(model, device=any_device, effort=0, preprocess=options)
    a, b = noise(2, 8, 8, 3), noise(2, 8, 8, 1)
    outputs = engine.run({"a": a, "b": list(b), "k": np.full((4, 1, 1, 1), 2, np.float32)})
    np.testing.assert_array_equal(outputs["y"], 2.0 * (a.astype(int) + b).transpose(0, 3, 1, 2))
    assert list(outputs.transforms_by_input) == ["a", "b"]


@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, 5:-5]])
def test_the_emulator_catches_a_read_outside_an_image(monkeypatch, view):
    engine, row = levels_engine("emulator", resize="stretch"), tables.table_row

    def shifted(address, *rest):
        return row(address + 3, *rest)

    monkeypatch.setattr(tables, "table_row", shifted)
    monkeypatch.setattr("tensorkiln.runtime.emulator.images.table_row", shifted)
    with pytest.raises(EmulationError, match="image 0"):
        engine.run(noise(10, 20, 3)[view])


@pytest.mark.parametrize("fit", FITS, ids=str)
def test_coordinates_go_back_to_the_source(fit):
    image = np.zeros((300, 500), np.uint8)
    image[100:180, 210:330] = 255
    tensor, (transform,) = tk.preprocess(image, tk.ImageInput("gray", **fit | {"pad": 0}), (1, 1, 200, 160))
    rows, columns = np.nonzero(tensor[0, 0] > 0.5)
    box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(transform.boxes_to_source([box]), [[210, 100, 330, 180]], atol=2)
    np.testing.assert_allclose(transform.points_to_source(box[:2]), [210, 100], atol=2)
    assert transform.boxes_to_source([-900, -900, 900, 900]).tolist() == [0, 0, 500, 300]
    assert transform.boxes_to_source([]).shape == (0, 4)


def test_a_crop_is_placed_as_torchvision_places_it():
    options = tk.ImageInput("gray", resize="crop", crop_fraction=0.875)
    assert tk.preprocess(noise(375, 500), options, (1, 1, 224, 224))[1] == [tk.Transform(500, 375, 341, 256, -58, -16)]
