"""Stops a build and a save at each line that handles files, and looks at what is left: `... interruptions SIGNAL`."""

import itertools
import os
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import onnx

import tensorkiln as tk
import tensorkiln.build.cpu  # now, and not again in each child
import tensorkiln.build.steps
import tensorkiln.runtime.cpu
from tests.support import make_model

WATCHED = ("build/api.py", "build/cache.py", "plan/files.py", "plan/container.py")
ONES = np.ones(4, np.float32)


def in_child(function, *arguments):
    """The exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        function(*arguments)
        os._exit(0)
    except KeyboardInterrupt:
        os._exit(-signal.SIGINT % 256)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def build_and_save(folder, factor):
    tk.build(folder / f"{factor}.onnx", device="cpu", cache_dir=folder / "cache").save(folder / "saved.engine")


def stopped_at(line, how, folder):
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.raise_signal(how)
        return trace if frame.f_code.co_filename.endswith(WATCHED) else None

    sys.settrace(trace)
    build_and_save(folder, 3)


def check(folder, how):
    factors = [tk.load(entry.path).run(ONES)["y"][0] for entry in tk.Cache(folder / "cache").entries()]
    assert sorted(factors) in ([2], [2, 3])
    assert tk.load(folder / "saved.engine").run(ONES)["y"][0] in factors
    assert how == signal.SIGKILL or not list(folder.rglob("*.tmp"))
    build_and_save(folder, 3)
    assert tk.load(folder / "saved.engine").run(ONES)["y"][0] == 3


def main(how, step):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as name:
        before, folder = Path(name, "before"), Path(name, "work")
        before.mkdir()
        for factor in (2, 3):
            model = make_model("g (float[4] x) => (float[4] y) { y = Mul(x, w) }", w=ONES * factor)
            onnx.save(model, before / f"{factor}.onnx")
        build_and_save(before, 2)
        for line in itertools.count(0, step):
            shutil.copytree(before, folder)
            code = in_child(stopped_at, line, how, folder)
            assert code in (0, -how, -how % 256) and in_child(check, folder, how) == 0, f"at line {line}"
            shutil.rmtree(folder)
            if code == 0:
                return line


if __name__ == "__main__":
    print(main(signal.Signals[sys.argv[1]], int(sys.argv[2])))
