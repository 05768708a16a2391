"""The models of the engines in `stored`, which earlier releases saved. They are never made again.

`python -m tests.plan.stored_engines FOLDER` adds a set for a release that changes the format.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tests.compiler.test_teams import use_teams
from tests.compiler.test_tensor_maps import block
from tests.support import make_model

OPTIONS = {
    "shapes": {"N": tk.Range(1, 2, 4), "L": tk.Range(1, 3, 7)},
    "preprocess": {"image": tk.ImageInput("rgb", "bgr", align="center", pad=9, mean=(0.1, 0.2, 0.3), std=0.5)},
}


def model():
    return make_model(
        """g (float[N,3,4,6] image, int64[L] picks, bool flag, int64 trips) => (float[N,?] y) {
            picked = Gather(table, picks)
            halved = Slice(picked, zero, many, zero, two)
            means = ReduceMean<keepdims=0>(image, plane)
            red = Slice(means, zero, one, one)
            mixed = Mul(red, halved)
            chosen = If(flag) <then_branch = a () => (float[N,?] p) { p = Neg(mixed) },
                               else_branch = b () => (float[N,?] q) { q = Abs(mixed) }>
            y = Loop(trips, always, chosen) <body = c (int64 i, bool go, float[N,?] v) => (bool on, float[N,?] w) {
                w = Add(v, v)
                on = Identity(go)
            }>
        }""",
        table=np.float32([0.5, -1.25, 2, 3.5, -4]),
        plane=np.int64([2, 3]),
        always=np.array(True),
        **{name: np.int64([value]) for name, value in {"zero": 0, "one": 1, "two": 2, "many": 99}.items()},
    )


def save(folder):
    engines = {"cpu": tk.build(model(), **OPTIONS, device="cpu"), "sm_90": tk.build(model(), **OPTIONS, arch="sm_90")}
    with pytest.MonkeyPatch.context() as patch:
        use_teams(patch, 0)
        engines["maps"] = tk.build(block("N", 128), arch="sm_90", precision="fp16", shapes={"N": tk.Range(1, 200, 700)})
    for name, engine in engines.items():
        engine.save(folder / f"{name}.safetensors")
        (folder / f"{name}.json").write_text(json.dumps(engine.inspect()) + "\n")


if __name__ == "__main__":
    save(Path(sys.argv[1]))
