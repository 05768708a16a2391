"""For each real model: its ranges, real inputs, and the right answer, as data/SOURCES.md gives them."""

import wave

import numpy as np
from PIL import Image

import tensorkiln as tk

# Each case is called with `run(inputs) -> outputs` and the data folder, and asserts the right answer.
CASES = {}


def case(name, shapes=None):
    def register(check):
        CASES[name] = check, shapes
        return check

    return register


def photo(data, name, size=None, mode="RGB"):
    image = Image.open(data / "images" / "photos" / name).convert(mode)
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR) if size else image, np.float32)


def planes(pixels):
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def count_objects(corners, scores, threshold, overlap=0.3):
    """How many boxes (x1, y1, x2, y2) above the threshold are left after non-maximum suppression."""
    boxes, count = corners[np.argsort(-scores)][: (scores > threshold).sum()], 0
    while len(boxes):
        sides = np.minimum(boxes[:, 2:], boxes[0, 2:]) - np.maximum(boxes[:, :2], boxes[0, :2])
        shared, areas = sides.clip(0).prod(1), (boxes[:, 2:] - boxes[:, :2]).prod(1)
        boxes, count = boxes[shared / (areas + areas[0] - shared) <= overlap], count + 1
    return count


def decode_boxes(raw, height, width, strides=(8, 16, 32)):
    """Corners, from offsets to a cell and logarithms of sides, for all cells at each stride in turn."""
    cells = [(x, y, s) for s in strides for y in range(height // s) for x in range(width // s)]
    corner, stride = np.array(cells)[:, :2], np.array(cells)[:, 2:]
    centre, sides = (raw[:, :2] + corner) * stride, np.exp(raw[:, 2:4]) * stride
    return np.hstack([centre - sides / 2, centre + sides / 2])


@case("mnist_cntk")
def digits(run, data):
    for digit in range(10):
        pixels = np.asarray(Image.open(data / "caffe" / "mnist" / f"{digit}.pgm"), np.float32)
        assert run({"Input3": 1 - pixels[None, None] / 255})["Plus214_Output_0"].argmax() == digit


@case("squeezenet_fp16")
def kitten(run, data):
    scores = run({"data_0": planes(photo(data, "kitten_224.png")[..., ::-1]).astype(np.float16)})["softmaxout_1"]
    assert "tabby" in (data / "images" / "synset.txt").read_text().splitlines()[scores.argmax()]
    assert abs(scores.max() - 0.93) < 0.02


@case("ultraface_rfb320")
def faces_at_one_size(run, data):
    for name, faces in (("astronaut.png", 1), ("faces.jpg", 19)):
        outputs = run({"input": planes((photo(data, name, (320, 240)) - 127) / 128)})
        assert abs(count_objects(outputs["boxes"][0], outputs["scores"][0, :, 1], 0.7) - faces) <= faces // 10


@case("yolox_nano")
def cat_in_a_photo(run, data):
    canvas = np.full((416, 416, 3), 114, np.float32)
    canvas[:277] = photo(data, "chelsea.png", (416, 277))[..., ::-1]
    rows = run({"images": planes(canvas)})["output"][0]
    scores = rows[:, 4:5] * rows[:, 5:]
    assert (data / "onnx" / "aux" / "coco.names").read_text().splitlines()[scores.max(0).argmax()] == "cat"
    assert count_objects(decode_boxes(rows, 416, 416), scores.max(1), 0.4) == 1


@case("yunet_n_dynamic", {"input": tk.Range((1, 3, 32, 32), (1, 3, 320, 320), (4, 3, 1024, 1024))})
def faces_at_any_size(run, data):
    for name, (width, height), batch, faces in (
        ("astronaut.png", (160, 128), 3, 1),
        ("coffee.png", (32, 32), 4, 0),
        ("faces.jpg", (1024, 704), 1, 19),
    ):
        pixels = planes(photo(data, name, (width, height))[..., ::-1])
        outputs = run({"input": np.concatenate([np.zeros_like(pixels)] * (batch - 1) + [pixels])})
        kind, presence, boxes = (
            np.concatenate([outputs[f"{head}_{stride}"][-1] for stride in (8, 16, 32)])
            for head in ("cls", "obj", "bbox")
        )
        assert count_objects(decode_boxes(boxes, height, width), np.sqrt(kind * presence)[:, 0], 0.7) == faces


@case("blazeface_nms")
def one_face_after_suppression(run, data):
    limits = {"conf_threshold": np.float32([0.5]), "max_detections": np.int64([25]), "iou_threshold": np.float32([0.3])}
    outputs = run({"image": planes(photo(data, "astronaut.png", (128, 128)) / 255), **limits})
    (box,) = outputs["selectedBoxes"].reshape(-1, 16)
    np.testing.assert_allclose(box[:4] * 512, (80, 177, 176, 273), atol=3)


@case("super_resolution", {"batch_size": tk.Range(1, 1, 2)})
def sharper_than_bicubic(run, data):
    large = Image.open(data / "images" / "photos" / "faces.jpg").convert("L").crop((0, 0, 672, 672))
    small = large.resize((224, 224), Image.Resampling.BICUBIC)
    ours = run({"input": np.asarray(small, np.float32)[None, None] / 255})["output"][0, 0] * 255
    bicubic = np.asarray(small.resize(large.size, Image.Resampling.BICUBIC), np.float32)
    assert np.square(ours - large).mean() < np.square(bicubic - large).mean()


@case("gesture_lstm", {"batch": tk.Range(1, 8, 512)})
def gestures(run, data):
    rows = np.loadtxt(data / "onnx" / "aux" / "gesture_rows.csv", np.float32, delimiter=",")
    classes = run({"input": rows[:, 1:], "score_threshold": np.array(0, np.float32)})["class_ids"]
    assert (classes == rows[:, 0]).mean() > 0.97


@case("ppocr_en_rec", {"x": tk.Range((1, 3, 32, 32), (1, 3, 32, 320), (2, 3, 32, 1024))})
def text_of_any_width(run, data):
    letters = ["", *(data / "onnx" / "aux" / "ppocr_en_dict.txt").read_text().splitlines(), " "]
    page = Image.open(data / "images" / "photos" / "page.png").convert("RGB")
    line = np.asarray(page.crop((2, 10, 296, 36)).resize((361, 32), Image.Resampling.BILINEAR), np.float32) / 127.5 - 1

    def read(pixels):
        (scores,) = run({"x": planes(pixels)}).values()
        best = scores[0].argmax(1)
        return "".join(letters[code] for code in best[np.diff(best, prepend=-1) != 0]).strip()

    assert read(line) == "Region-based segmentation"
    assert read(line[:, :182]) == "Region-based"
    assert read(line[:, :32]).startswith("R")
    assert read(np.tile(line, (1, 3, 1))[:, :1024]).count("Region-based") == 3
    # The hardest for FP16: blank pixels all round alike, so global pools don't average their errors out.
    assert read(np.pad(line, ((0, 0), (0, 1024 - 361), (0, 0)))).startswith("Region-based")


@case("silero_vad", {"input": (1, 576), "state": (2, 1, 128)})
def speech_and_silence(run, data):
    with wave.open(str(data / "onnx" / "aux" / "speech_16k.wav")) as file:
        speech = np.frombuffer(file.readframes(160_000), np.int16).astype(np.float32) / 32768

    def probabilities(sound):
        sound, state, found = np.pad(sound, (64, 0)), np.zeros((2, 1, 128), np.float32), []
        for start in range(0, len(sound) - 575, 512):
            outputs = run({"input": sound[None, start : start + 576], "state": state, "sr": np.array(16000)})
            state = outputs["stateN"]
            found.append(outputs["output"].item())
        return np.array(found)

    assert abs((probabilities(speech) > 0.5).mean() - 0.64) < 0.02
    assert probabilities(np.zeros(2048, np.float32)).max() < 0.01


@case("cifar_tinynet_qdq", {"batch_size": tk.Range(1, 1, 4)})
def small_cat(run, data):
    pixels = (photo(data, "kitten_224.png", (32, 32)) / 255 - (0.4914, 0.4822, 0.4465)) / (0.247, 0.2435, 0.2616)
    assert run({"input": planes(pixels)})["output"].argmax() == 3
