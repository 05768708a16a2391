import numpy as np
import pytest

from tests.sequences.checks import assert_same, build, check
from tests.support import make_model, random_array


def as_pairs(values):
    return np.stack([values.real, values.imag][: 1 + np.iscomplexobj(values)], -1).astype(np.float32)


@pytest.mark.parametrize(
    ("length", "lengths"),
    [(7, [7]), (1200, [1200]), (1031, [1031]), ((2, 5, 40), [2, 31]), ((2, 5, 600), [9, 600])],
    ids=["direct", "factored", "prime", "open", "open and long"],
)
@pytest.mark.parametrize(
    ("attributes", "parts", "transform"),
    [
        ("onesided=1", 1, np.fft.rfft),
        ("inverse=1", 2, np.fft.ifft),
        pytest.param("inverse=1, onesided=1", 2, np.fft.irfft, marks=pytest.mark.slow),
    ],
)
def test_dft(device, length, lengths, attributes, parts, transform):
    model = make_model(f"g (float[2,N,{parts}] x) => (float[2,?,?] y) {{ y = DFT<{attributes}>(x) }}")
    engine = build(model, device, N=length)
    for size in lengths:
        x = random_array(2, size, parts)
        signal = x[..., 0].astype(np.float64) if parts == 1 else x.astype(np.float64) @ [1, 1j]
        assert_same(engine.run(x), {"y": as_pairs(transform(signal))})


@pytest.mark.parametrize("window", ["HannWindow", "HammingWindow<periodic=0>", "BlackmanWindow"])
def test_mel_spectrogram(device, window):
    model = make_model(
        f"""g (float[B,N,1] x) => (float[B,F,8] y) {{
            window = {window}(size)
            spectrum = STFT(x, hop, window)
            power = ReduceSumSquare<keepdims=0>(spectrum, last)
            filters = MelWeightMatrix(bands, size, rate, low, high)
            y = MatMul(power, filters)
        }}""",
        **{name: np.int64(value) for name, value in {"size": 50, "hop": 20, "bands": 8, "rate": 8000}.items()},
        last=np.int64([-1]),
        low=np.float32(20),
        high=np.float32(4000),
    )
    check(model, device, {"x": random_array(2, 175, 1)}, {"x": random_array(1, 50, 1)}, B=(1, 1, 2), N=(50, 99, 400))
