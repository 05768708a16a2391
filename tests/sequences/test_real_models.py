import wave

import numpy as np
import pytest

import tensorkiln as tk
from tests.sequences.checks import assert_same, build, check
from tests.support import reference


def photo(data, name):
    return pytest.importorskip("PIL.Image").open(data / "images" / "photos" / name).convert("RGB")


def planes(image, width, height):
    return np.asarray(image.resize((width, height)), np.float32).transpose(2, 0, 1)[None]


def test_gesture_lstm(device, data):
    rows = np.loadtxt(data / "onnx" / "aux" / "gesture_rows.csv", np.float32, delimiter=",")
    rows = rows[::40] if device == "emulator" else rows
    feed = {"input": rows[:, 1:], "score_threshold": np.zeros((), np.float32)}
    engine = check(data / "onnx" / "gesture_lstm.onnx", device, feed, batch=(1, 1, 512))
    assert np.mean(engine.run(feed)["class_ids"] == rows[:, 0]) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "window"), [(16000, 576), (8000, 288)])
def test_silero_vad_with_an_open_batch(device, data, rate, window):
    path = data / "onnx" / "silero_vad.onnx"
    with wave.open(str(data / "onnx" / "aux" / "speech_16k.wav")) as file:
        speech = np.frombuffer(file.readframes(32000), np.int16)[16000 :: 16000 // rate] / np.float32(32768)
    batch = tk.Range(1, 1, 8)
    engine = tk.build(path, device=device, shapes={"input": (batch, window), "state": (2, batch, 128)}, effort=0)
    state = np.zeros((2, 2, 128), np.float32)
    for chunk in speech[: 3 * window].reshape(3, window):
        feed = {"input": np.stack([chunk, 0 * chunk]), "state": state, "sr": np.array(rate)}
        outputs = engine.run(feed)
        assert_same(outputs, reference(path, feed), 1e-4)
        state = outputs["stateN"]
    assert outputs["output"][0, 0] > 0.5 > 0.05 > outputs["output"][1, 0]


def test_blazeface_finds_the_astronaut(device, data):
    path = data / "onnx" / "blazeface_nms.onnx"
    feed = {
        "image": planes(photo(data, "astronaut.png"), 128, 128) / 255,
        "conf_threshold": np.float32([0.5]),
        "max_detections": np.int64([25]),
        "iou_threshold": np.float32([0.3]),
    }
    engine = build(path, device)
    (boxes,) = engine.run(feed).values()
    np.testing.assert_allclose(boxes.reshape(16)[:4] * 512, [80, 177, 176, 273], atol=6)
    feed["conf_threshold"] = np.float32([0.05])
    assert_same(engine.run(feed), reference(path, feed), 1e-4)


@pytest.mark.slow
def test_ppocr_reads_at_two_widths(device, data):
    path = data / "onnx" / "ppocr_en_rec.onnx"
    letters = ["", *(data / "onnx" / "aux" / "ppocr_en_dict.txt").read_text().splitlines(), " "]
    engine = tk.build(path, device=device, shapes={"x": (1, 3, 32, tk.Range(32, 320, 1024))}, effort=0)
    for right, width, text in [(296, 361, "Region-based segmentation"), (150, 182, "Region-based")]:
        feed = {"x": planes(photo(data, "page.png").crop((2, 10, right, 36)), width, 32) / 127.5 - 1}
        outputs = engine.run(feed)
        assert_same(outputs, reference(path, feed), 1e-3)
        best = next(iter(outputs.values()))[0].argmax(1)
        assert "".join(letters[at] for at in best[np.diff(best, prepend=0) != 0]).strip() == text
