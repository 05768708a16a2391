"""Opens seeded mutations of files that we make, under caps on memory and time: `... mutations KIND COUNT`."""

import faulthandler
import logging
import re
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np

import tensorkiln as tk
from tensorkiln.network.caffe.schema import new_message
from tests.caffe.models import caffemodel, fill_blob, layer, prototxt
from tests.quantize.models import checked, linear, unguarded
from tests.support import random_array

MOST_BYTES = 4 << 30
MOST_SECONDS = 60
NUMBERS = [b"0", b"1", b"-1", b"3", b"255", b"65536", b"2147483647", b"4294967296", b"1e38", b"nan", b"9" * 30]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 30])
        match rng.choice(["flip", "flip", "overwrite", "drop", "repeat", "cut", "number", "number", "number"]):
            case "flip" if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case "overwrite":
                data[at : at + length] = rng.choice([rng.randbytes(length), bytes(length), b"\xff" * length])
            case "drop":
                del data[at : at + length]
            case "repeat":
                data[at:at] = data[at : at + length]
            case "cut":
                del data[at:]
            case "number" if found := list(re.finditer(rb"\d+", data)):
                data[slice(*rng.choice(found).span())] = rng.choice(NUMBERS)
    return bytes(data)


def engines(folder):
    """Like the next two: writes good files, and gives a function that uses them."""
    paths = [folder / "cpu.engine", folder / "gpu.engine"]
    tk.build(linear(), device="cpu").save(paths[0])
    tk.build(linear(), arch="sm_90").save(paths[1])
    whole = [path.read_bytes() for path in paths]

    def use():
        for path, data in zip(paths, whole, strict=True):
            tk.load(path, lazy=True)
            assert path.read_bytes() == data, "a changed engine was loaded"

    return use


def calibration(folder):
    model = linear()
    tk.quantize(model, unguarded(random_array(8, 16), cache=folder / "cache"))
    return lambda: checked(tk.quantize(model, unguarded(cache=folder / "cache")))


def caffe(folder):
    layers = [
        layer("Convolution", "convolution_param { num_output: 4 kernel_size: 3 pad: 1 stride: 1 group: 1 }", top="c"),
        layer("BatchNorm", "batch_norm_param { eps: 0.001 }", "c", "n"),
        layer("LRN", "lrn_param { local_size: 3 }", "n", "l"),
        layer("Pooling", "pooling_param { pool: MAX kernel_size: 3 stride: 2 pad: 1 }", "l", "p"),
        layer("Slice", "slice_param { axis: 1 slice_point: 2 }", "p", "a b"),
        layer("Eltwise", "eltwise_param { coeff: 1 coeff: 2 }", "a b", "e"),
        layer("Reshape", "reshape_param { shape { dim: 0 dim: -1 } }", "e", "r"),
        layer("InnerProduct", "inner_product_param { num_output: 3 }", "r", "f"),
        layer("Softmax", "softmax_param { axis: 1 }", "f"),
    ]
    weights = {
        "c": [random_array(4, 1, 3, 3), random_array(4)],
        "n": [random_array(4), np.ones(4), np.ones(1)],
        "f": [random_array(3, 18), random_array(3)],
    }
    files = {
        folder / "prototxt": prototxt((1, 1, 4, 4), *layers),
        folder / "caffemodel": caffemodel(**weights),
        folder / "mean": fill_blob(new_message("Blob"), random_array(1, 1, 4, 4)).SerializeToString(),
    }
    for path, data in files.items():
        path.write_bytes(data)

    def use():
        engine = tk.build(tk.from_caffe(*files), device="cpu")
        if all(np.prod(each.ranges[0].opt, dtype=float) < 1e6 for each in engine.inputs):
            engine.run(engine.sample_inputs())

    return use


def main(kind, count):
    logging.disable(logging.WARNING)
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as name:
        use = {"engines": engines, "calibration": calibration, "caffe": caffe}[kind](Path(name))
        use()
        files = {path: path.read_bytes() for path in sorted(Path(name).iterdir())}
        # Libraries reserve address space for each core, so the cap counts from here.
        reserved = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (reserved + MOST_BYTES,) * 2)
        for seed in range(count):
            rng = Random(seed)
            path = rng.choice(list(files))
            path.write_bytes(mutated(files[path], rng))
            faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
            try:
                use()
                outcomes["valid"] += 1
            except tk.Error:
                outcomes["refused"] += 1
            except Exception as error:
                outcomes["failed"] += 1
                print(f"seed {seed}, {path.name}: {error!r:.300}", file=sys.stderr)
            path.write_bytes(files[path])
    print(dict(outcomes))
    return outcomes["failed"] or not outcomes["refused"]


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1], int(sys.argv[2]))))
