"""Files as users have them, and what is refused."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import tensorkiln as tk
from tensorkiln.vision.jpeg import plain_size
from tests.vision.pictures import identity, jpeg, levels_engine, noise, photo


def as_pillow_shows(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGB"))


def test_every_variant_gives_the_picture_that_pillow_sees(any_device, data, tmp_path):
    folder = tmp_path / "Фото 写真"
    folder.mkdir()
    for path in (data / "images/variants").iterdir():
        shutil.copy(path, folder / path.name.upper())
    (folder / "._HOPPER.JPG").write_bytes(b"a resource fork")
    paths = tk.image_files(folder)
    assert len(paths) == len(list((data / "images/variants").iterdir()))
    engine = levels_engine(any_device)
    expected = engine.run(list(map(as_pillow_shows, paths)), array_channels="rgb")
    for images in (paths, [path.read_bytes() for path in paths]):
        outputs = engine.run(images)
        assert outputs.transforms == expected.transforms
        assert np.abs(outputs["y"] - expected["y"]).max() <= 2  # the two round CMYK differently
    mapped = np.concatenate([result["y"] for result in engine.map(folder)])
    assert np.abs(mapped - outputs["y"]).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("byte_order", "<>")
def test_exif_orientation(orientation, byte_order):
    exif, file = Image.Exif(), io.BytesIO()
    exif.endian, exif[0x112] = byte_order, orientation
    Image.fromarray(photo(64, 80)).save(file, "JPEG", exif=exif)
    options = tk.ImageInput("rgb", "rgb", scale=1)
    tensor, _ = tk.preprocess([file.getvalue(), as_pillow_shows(file)], options, (2, 3, 80, 80))
    assert np.abs(tensor[0] - tensor[1]).max() <= 1
    assert plain_size(file.getvalue()) == ((64, 80) if orientation == 1 else None)


def test_only_plain_jpegs_are_left_to_the_gpu():
    def saved(mode="RGB", **options):
        Image.fromarray(photo(64, 80)).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
        return file.getvalue()

    assert {plain_size(saved(subsampling=kind, optimize=True, comment="hello")) for kind in range(3)} == {(64, 80)}
    others = [saved("L"), saved("CMYK"), saved(progressive=True), saved(keep_rgb=True), jpeg(8, 80), b""]
    cut = [saved()[:end] + ending for end in range(0, 600, 7) for ending in (b"", b"\xff\xd9")]
    assert set(map(plain_size, [*others, *cut, saved()[:-100]])) == {None}


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.random.default_rng(0).random((8, 8, 3)), "must be uint8.*floats from 0 to 1"),
        (np.zeros((1, 3, 24, 32), np.float32), "must be uint8"),
        (np.zeros((8, 8), np.uint16), "must be uint8"),
        (noise(8, 8, 3), "never guessed"),
        (noise(3, 8, 8), "channels first"),
        (noise(0, 8), "sides from 1"),
        ([], "empty list"),
        (None, "Expected a path"),
        ("missing.jpg", "'missing.jpg' can't be read: No such file"),
        (".", "can't be read"),
        (b"Pf\n1 1\n-1\n" + np.float32(0.5).tobytes(), "neither 8 nor 16 bits"),
        (b"P5 # 255\n1 1 1023 \x02\0", "neither 8 nor 16 bits"),
        (b"", "can't be decoded"),
        (jpeg(200, 200)[:2000], "can't be decoded"),
        (Image.new("I;16", (4, 4)), "8 bits"),
        ([noise(2, 2)] * 17, "at most 16 images.*engine.map"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_are_refused(image, message):
    with pytest.raises(tk.InputError, match=message):
        levels_engine("cpu", array_channels=None).run(image)


def test_a_palette_is_looked_up():
    image = Image.fromarray(photo(24, 32)).quantize(16)
    found = levels_engine("cpu", model_channels="rgb").run(image)["y"][0]
    np.testing.assert_array_equal(found.transpose(1, 2, 0), image.convert("RGB"))


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"model_channels": "rbg"}, "1,3,8,8", "model_channels to be one of"),
        ({"mean": (1, 2)}, "1,3,8,8", "each of 3 channels"),
        ({"std": (1, 0, 1)}, "1,3,8,8", "can't be 0"),
        ({"pad": 256}, "1,3,8,8", "0 to 255"),
        ({"crop_fraction": 0.9}, "1,3,8,8", "resize='crop'"),
        ({}, "1,1,8,8", "C = 3"),
        ({}, "1,3,8,3", "layout"),
        ({}, "1,3,N,8", "Fix its height and width"),
    ],
)
def test_bad_options_are_refused(options, shape, message):
    with pytest.raises(tk.InputError, match=message):
        preprocess = tk.ImageInput(**{"model_channels": "rgb", **options})
        shapes = {"N": tk.Range(4, 8, 16)} if "N" in shape else None
        tk.build(identity(shape), device="cpu", shapes=shapes, preprocess=preprocess)


def test_the_options_are_saved_and_are_part_of_the_cache_key(tmp_path):
    for pad in (10, 20):
        options = tk.ImageInput("gray", pad=pad, scale=1)
        built = tk.build(identity("1,1,4,4"), device="cpu", preprocess=options, cache_dir=tmp_path)
        engine = tk.load(built.to_bytes())
        engine.warmup()
        assert engine.images == {"x": options}
        assert engine.run(noise(1, 4))["y"][0, 0, -1, -1] == pad


def test_a_jpeg_without_its_end_is_refused_whatever_opencv_makes_of_it():
    engine, whole = levels_engine("cpu"), jpeg(99, 99)
    thumbnail = b"\xff\xe5" + (len(jpeg(8, 8)) + 2).to_bytes(2, "big") + jpeg(8, 8)
    whole = whole[:2] + thumbnail + whole[2:]
    np.testing.assert_array_equal(engine.run(whole + b"a video \xff\xda")["y"], engine.run(whole)["y"])
    for cut in (whole[:-400], whole[:-400] + bytes(400)):  # as a broken download leaves it
        with pytest.raises(tk.InputError, match="cut short"):
            engine.run(cut)


@pytest.mark.parametrize("source", [list, iter])
def test_a_broken_pillow_image_fails_alone(source):
    images = [Image.open(io.BytesIO(jpeg(99, 99)[:end])) for end in (-400, None)]
    error, result = levels_engine("cpu").map(source(images), on_error="return")
    assert "truncated" in str(error) and result.transforms[0].width == 99


def test_linked_folders_are_searched_once(tmp_path):
    for name in ("photos/own/a.jpg", "store/cats/b.jpg", "store/c.jpg", "beside.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {
        "again": "photos/own",
        "cats": "store/cats",
        "more": "store",
        "same": "store",
        "up": ".",
        "own/loop": "photos",
    }
    for name, target in links.items():
        (tmp_path / "photos" / name).symlink_to(tmp_path / target)
    found = [str(path.relative_to(tmp_path / "photos")) for path in tk.image_files(tmp_path / "photos")]
    assert found == ["cats/b.jpg", "more/c.jpg", "own/a.jpg"]


def test_a_mean_in_grey_levels_without_its_scale_is_pointed_out(caplog):
    levels_engine("cpu", mean=(104, 117, 123))
    assert not caplog.text
    levels_engine("cpu", mean=(104, 117, 123), scale=1 / 255)
    assert "give scale=1" in caplog.text
