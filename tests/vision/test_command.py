"""`tensorkiln run` on images, the examples, and the manual's page."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.cli.image_results import Ranking
from tests.cli.conftest import cli  # noqa: F401
from tests.conftest import ROOT
from tests.support import make_model
from tests.vision.pictures import identity

COLOURS = {"a/BLUE.PNG": (200, 0, 10), "green.Jpeg": (0, 200, 30), "ré d.bmp": (0, 40, 200)}
BUILD = ("model.onnx", "--device", "cpu", "--preprocess", "RGB resize=stretch scale = 1/2 mean=0, 0, 0")


@pytest.fixture
def run(cli):  # noqa: F811
    """In a folder with a classifier of colours, and photos for it."""
    body = "=> (float[batch,3] scores) { scores = ReduceMean<keepdims=0>(input, axes) }"
    onnx.save(make_model(f"g (float[batch,3,224,224] input) {body}", axes=[2, 3]), "model.onnx")
    Path("photos/a").mkdir(parents=True)
    for name, colour in COLOURS.items():
        Path("photos", name).write_bytes(cv2.imencode(Path(name).suffix, np.full((30, 40, 3), colour, np.uint8))[1])
    Path("photos/notes.txt").write_text("no image")
    Path("labels.txt").write_bytes("\ufeffrød\r\ngreen\r\nblue\r\n\r\n".encode())
    video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 25, (64, 48))
    for colour in list(COLOURS.values()) * 7:
        video.write(np.full((48, 64, 3), colour, np.uint8))
    video.release()
    return cli


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_broken_image_is_named_and_the_others_go_on(run):
    Path("photos/half.jpg").write_bytes(Path("photos/green.Jpeg").read_bytes()[:300])
    result = run("run", *BUILD, "photos", "gone.png", "--top-k", 2, "--labels", "labels.txt", status=1)
    found = {line["file"]: [entry["label"] for entry in line["top"]] for line in lines(result.out)}
    assert found == {
        "photos/green.Jpeg": ["green", "rød"],
        "photos/ré d.bmp": ["rød", "green"],
        "photos/a/BLUE.PNG": ["blue", "rød"],
    }
    assert re.search(r"photos/half.jpg.*\n.*gone.png.*\n.*2 of 5 files failed", result.err)


def test_results_go_to_files(run):
    run("build", *BUILD)
    for output in ("all.jsonl", "all.npz"):
        run("run", "model.engine", "photos/ré d.bmp", "photos/a", "-o", output)
    first, _ = lines(Path("all.jsonl").read_text())
    assert first["outputs"] == {"scores": [[100, 20, 0]]}
    assert (first["transform"]["width"], first["transform"]["resized_width"]) == (40, 224)
    with np.load("all.npz") as archive:
        assert archive["scores"].tolist() == [[100, 20, 0], [5, 0, 100]]
        assert archive["source/file"].tolist() == ["photos/ré d.bmp", "photos/a/BLUE.PNG"]
    run("run", "model.engine", "photos", "--labels", "labels.txt", "--softmax", "-o", "top.npz")
    with np.load("top.npz") as archive:
        assert archive["label"][:, 0].tolist() == ["green", "rød", "blue"]
        np.testing.assert_allclose(archive["score"].sum(1), 1, 1e-5)


def test_videos_go_frame_by_frame(run):
    Path("clip.mp4").rename("Клип.MP4")
    Path("bad.avi").write_bytes(b"RIFF")
    result = run("run", *BUILD, "bad.avi", "Клип.MP4", "photos/a", "--top-k", 1, status=1)
    found = [(line.get("frame"), line["top"][0]["class"]) for line in lines(result.out)]
    assert found == [*enumerate([2, 1, 0] * 7), (None, 2)]
    assert "bad.avi" in result.err


def test_other_inputs_and_outputs_of_varying_shapes(run):
    body = "{ bright = Greater(image, level) places = NonZero(bright) }"
    onnx.save(make_model(f"g (float[1,3,2,2] image, float level) => (int64[4,n] places) {body}"), "model.onnx")
    np.save("level.npy", np.float32(10))
    run("run", *BUILD, "photos", "level=level.npy", "-o", "all.npz")
    with np.load("all.npz") as archive:
        assert [archive[f"places/{n}"].shape for n in range(3)] == [(4, 8), (4, 8), (4, 4)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("model.onnx", "photos"), "built with --preprocess"),
        (("model.onnx", "photos/green.Jpeg"), "built with --preprocess"),
        (("model.onnx", "photos", "--preprocess", "rgb size=3"), "no option 'size'"),
        (("model.onnx", "photos", "--preprocess", "rgb mean=x"), "mean as numbers"),
        ((*BUILD, "empty"), "has no images"),
        ((*BUILD, "photos", "--labels", "photos/notes.txt"), "3 classes, but .* 1 lines"),
        ((*BUILD, "photos", "--labels", "wide.txt"), "UTF-8"),
        ((*BUILD, "photos", "-o", "all.csv"), "ends in .jsonl"),
        ((*BUILD, "photos", "-o", "nowhere/all.npz"), "Can't write"),
    ],
)
def test_mistakes_are_named(run, arguments, message):
    Path("empty").mkdir()
    Path("wide.txt").write_text("a\nb\nc", encoding="utf-16")
    assert re.search(message, run("run", *arguments, status=1).err)


def test_the_code_of_the_page_runs(run):
    Path("photo.jpg").write_bytes(Path("photos/green.Jpeg").read_bytes())
    text = (ROOT / "docs/images.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)), {})
    for command in re.findall(r"^tensorkiln (.*)", text, re.MULTILINE):
        run(*shlex.split(command))


def example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout


def test_the_classifier_example(run):
    printed = example("classify.py", "model.onnx", "labels.txt", "photos", "--device", "cpu")
    assert [line.split()[1] for line in printed.splitlines()] == ["green", "rød", "blue"]


DEVICES = ["cpu", pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_the_detector_example_finds_the_astronaut(device, data, tmp_path):
    files = data / "onnx/yolox_nano.onnx", data / "images/photos/astronaut.png"
    options = "--labels", data / "onnx/aux/coco.names", "--device", device, "--effort", "0"
    label, score, *box = example("detect.py", *files, *options, "-o", tmp_path / "boxes.png").split()
    assert (label, float(score)) == ("person", pytest.approx(0.93, abs=0.015))
    np.testing.assert_allclose(list(map(int, box)), [12, 20, 369, 507], atol=3)
    assert cv2.imread(str(tmp_path / "boxes.png"))[300, int(box[2])].tolist() == [0x76, 0xE6, 0]


def test_a_video_can_be_read_again(run):
    video = tk.Video("clip.mp4")
    assert [len(list(video)) for _ in range(2)] == [21, 21]


@pytest.mark.parametrize("name", ["out.jsonl", "out.npz"])
def test_an_output_keeps_its_link_and_its_permissions(run, monkeypatch, name):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("photos", name).touch(0o600)
    Path(name).symlink_to(Path("photos", name))
    run("run", *BUILD[:-1], "rgb mean=[0.5, 0.5, 0.5] std=(1, 2, 3)", "photos", f"--output=~/{name}")
    assert Path(name).is_symlink() and Path(name).stat().st_size and Path(name).stat().st_mode & 0o777 == 0o600


def test_the_best_classes_are_those_of_a_full_sort():
    generator = np.random.default_rng(0)
    engine = tk.build(identity("1,20"), device="cpu")
    for k in (1, 5, 19, 20, 99):
        for _ in range(20):
            scores = generator.choice([np.nan, -np.inf, np.inf, 0, 1, 2, 3], 20)
            found = Ranking(engine, k, None, False).best({"y": scores})["class"]
            assert found.tolist() == np.argsort(-scores, kind="stable")[:k].tolist()
