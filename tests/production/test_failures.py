"""Damaged files, kills, and disks that take no more."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tests.conftest import ROOT
from tests.quantize.models import linear, residual
from tests.support import make_model, random_array

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def run_module(name, *arguments):
    command = [sys.executable, "-m", f"tests.production.{name}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


@pytest.mark.parametrize("count", [150, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["engines", "calibration", "caffe"])
def test_mutated_files_give_our_error_or_a_valid_result(kind, count):
    assert "refused" in run_module("mutations", kind, count)


@pytest.mark.parametrize("step", [13, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT"])
def test_a_stop_at_any_line_leaves_no_broken_file(how, step):
    assert int(run_module("interruptions", how, step)) > 100


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_build_with_its_compilers_is_stopped_at_ever_later_times(how, tmp_path):
    onnx.save(residual(), tmp_path / "m.onnx")
    command = [sys.executable, "-m", "tensorkiln", "build", "m.onnx", "--arch", "sm_90", "--cache-dir", "cache"]
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "triton")}
    seconds, code = 0.5, None
    while code != 0:
        with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True) as process:
            time.sleep(seconds := seconds * 1.5)
            if process.poll() is None:
                os.killpg(process.pid, how)
        code = process.returncode
        assert code in (0, -how, 128 + how)
        assert all(tk.inspect(path)["kernels"] for path in tmp_path.rglob("*.engine"))
    assert (tmp_path / "m.engine").exists()


def test_a_full_disk_costs_the_cache_a_warning_and_spares_the_old_engine(tmp_path):
    onnx.save(linear(), tmp_path / "m.onnx")
    tk.build(linear(seed=1), device="cpu").save(tmp_path / "m.engine")
    old = (tmp_path / "m.engine").read_bytes()
    script = "import resource, tensorkiln.cli as c; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); c.main()"
    command = [sys.executable, "-B", "-c", script, "build", "m.onnx", "--device", "cpu", "--cache-dir", "cache"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "was not cached" in done.stderr and "error: The engine can't be" in done.stderr
    assert (tmp_path / "m.engine").read_bytes() == old
    assert not list(tmp_path.rglob("*.tmp")) and not tk.Cache(tmp_path / "cache").entries()


def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    onnx.save(make_model("g (float[4] x) => (y) { y = Relu(x) }"), tmp_path / "m.onnx")
    nowhere = dict.fromkeys(["TRITON_CACHE_DIR", "TENSORKILN_CACHE"], str(tmp_path / "m.onnx" / "below a file"))
    command = [sys.executable, "-m", "tensorkiln", "build", "m.onnx", "--arch", "sm_90"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | nowhere, check=True)
    assert tk.inspect(tmp_path / "m.engine")["kernels"]


def test_a_ruined_timing_file_in_the_cache_costs_only_a_warning(tmp_path, caplog):
    cache = tk.Cache(tmp_path)
    assert cache.usable_timings() == cache.timings
    cache.timings.write_bytes(bytes(300))
    assert cache.usable_timings() is None and "cache clear" in caplog.text


def test_a_token_past_the_vocabulary_fails_alone(any_device):
    table, weights = random_array(50, 16), random_array(16, 16)
    model = make_model("g (int64[1,3] ids) => (y) { e = Gather(t, ids) y = MatMul(e, w) }", t=table, w=weights)
    engine = tk.build(model, device=any_device, effort=0)
    for token in (50, -51, 2**32 + 1, -(2**62)):
        with pytest.raises(tk.InputError, match="out of"):
            engine.run(np.array([[1, token, 2]]))
        found = engine.run(np.array([[49, -50, 7]]))["y"]
        np.testing.assert_allclose(found[0], table[[49, 0, 7]] @ weights, atol=1e-4)
