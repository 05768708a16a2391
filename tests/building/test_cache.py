import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.build import keys, steps
from tests.support import make_model

ONES = np.ones((1, 512), np.float32)


def times(factor):
    return make_model("g (float[N,512] x) => (float[N,512] y) { [mul] y = Mul(x, w) }", w=ONES * factor)


def factor_of(engine):
    return engine.run(ONES)["y"][0, 0]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    return tk.Cache()


@pytest.fixture
def model(tmp_path):
    onnx.save(times(2), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.fixture
def builds(monkeypatch):
    """Grows by one for each build that is not served from the cache."""
    calls, make_engine = [], steps.make_engine
    monkeypatch.setattr(steps, "make_engine", lambda *arguments: calls.append(1) or make_engine(*arguments))
    return calls


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def cached_device(request):
    return request.param


def test_the_second_build_only_loads(model, builds, cached_device):
    assert [factor_of(tk.build(model, device=cached_device)) for _ in range(2)] == [2, 2]
    assert len(builds) == 1


def test_a_model_overwritten_under_the_same_name_size_and_time(model, cached_device):
    assert factor_of(tk.build(model, device=cached_device)) == 2
    before = model.stat()
    onnx.save(times(3), model)
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert factor_of(tk.build(model, device=cached_device)) == 3


def test_overwritten_external_weights(model, builds):
    onnx.save(times(2), model, save_as_external_data=True, location="w.bin", size_threshold=0)
    assert [factor_of(tk.build(model, device="cpu")) for _ in range(2)] == [2, 2]
    model.with_name("w.bin").write_bytes((ONES * 3).tobytes())
    assert factor_of(tk.build(model, device="cpu")) == 3
    assert len(builds) == 2


def test_an_engine_keeps_its_weights_when_their_file_changes(model, any_device):
    onnx.save(times(2), model, save_as_external_data=True, location="w.bin", size_threshold=0)
    engine = tk.build(model, device=any_device)
    model.with_name("w.bin").write_bytes((ONES * 3).tobytes())
    assert factor_of(engine) == 2


def test_an_edited_network(cache):
    net = tk.Network(times(2))
    assert factor_of(tk.build(net, device="cpu", cache_dir=cache.folder)) == 2
    net.replace("x", net.tensor("x") * 5)
    assert factor_of(tk.build(net, device="cpu", cache_dir=cache.folder)) == 10


def test_every_option_and_our_own_source_are_in_the_key(model, cache, monkeypatch):
    variants = [{}, {"precision": "fp16"}, {"shapes": {"N": 1}}, {"shapes": {"N": 2}}, {"effort": 1}]
    variants += [{"workspace_bytes": 0}, {"layer_precisions": {"mul": "fp32"}}]
    for options in variants:
        tk.build(model, device="cpu", **options)
    monkeypatch.setattr(keys, "_own_source", lambda: "another version")
    tk.build(model, device="cpu")
    assert len(cache.entries()) == len(variants) + 1


def test_models_in_memory_reach_the_disk_only_on_request(model, cache):
    for source in (model.read_bytes(), times(2), tk.Network(model)):
        tk.build(source, device="cpu")
    tk.build(model, device="cpu", cache_dir=None)
    assert not cache.folder.exists()
    tk.build(model.read_bytes(), device="cpu", cache_dir=cache.folder)
    (entry,) = cache.entries()
    assert entry.path.parent.stat().st_mode & 0o077 == 0


def test_emulator_engines_are_not_cached(model, cache):
    assert factor_of(tk.build(model, device="emulator")) == 2
    assert not cache.entries()


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-100], lambda data: data.replace(b"@", b"A")])
def test_a_damaged_entry_is_built_again(model, cache, builds, damage):
    tk.build(model, device="cpu")
    path = cache.entries()[0].path
    path.write_bytes(damage(path.read_bytes()))
    assert [factor_of(tk.build(model, device="cpu")) for _ in range(2)] == [2, 2]
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_only_warns(model, caplog, cached_device):
    assert factor_of(tk.build(model, device=cached_device, cache_dir=model / "below a file")) == 2
    assert "not cached" in caplog.text


def test_the_least_recently_used_engines_go_first(model, cache, builds, monkeypatch):
    tk.build(model, device="cpu", effort=0)
    monkeypatch.setenv("TENSORKILN_CACHE_GB", f"{2.5 * cache.entries()[0].nbytes / 1e9:.9f}")
    for effort in (1, 0, 2, 0):
        for entry in cache.entries():
            os.utime(entry.path, (0, entry.last_used - 10))
        tk.build(model, device="cpu", effort=effort)
    assert (len(cache.entries()), len(builds)) == (2, 3)


def test_clearing_leaves_other_files(model, cache):
    tk.build(model, device="cpu")
    other = cache.entries()[0].path.with_name("mine.engine")
    other.write_text("keep")
    cache.clear()
    assert not cache.entries()
    assert other.exists()


def test_processes_that_start_together_build_once_and_a_hit_imports_little(model, cached_device):
    script = (
        "import sys, numpy, tensorkiln as tk\n"
        "y = tk.build(sys.argv[1], device=sys.argv[2]).run(numpy.ones((1, 512), 'float32'))['y']\n"
        "print(y[0, 0], any(name in sys.modules for name in ('onnx', 'onnx_ir', 'triton', 'tensorkiln.compiler')))"
    )
    command = [sys.executable, "-c", script, model, cached_device]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    reports = sorted(process.communicate(timeout=120)[0].strip() for process in processes)
    assert reports == ["2.0 False"] * 7 + ["2.0 True"]


def test_a_secret_models_kernels_stay_out_of_tritons_cache(tmp_path, monkeypatch):
    """In another process, whose workers get these folders."""
    pytest.importorskip("triton")
    onnx.save(make_model("g (float[64] x) => (float[64] y) { y = Mul(x, w) }", w=np.float32(1.2345)), tmp_path / "m")
    for name in ("TRITON_CACHE_DIR", "TMPDIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    script = (
        "import pathlib, tensorkiln as tk\n"
        "for model in (pathlib.Path('m').read_bytes(), 'm'):\n"
        "    tk.build(model, arch='sm_90')\n"
        "    print(any(b'1.234' in file.read_bytes() for file in pathlib.Path().glob('*/**/*') if file.is_file()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split() == ["False", "True"]
