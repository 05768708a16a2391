"""Installs as users make them, outside the checkout. The slow tests need a package index."""

import os
import shutil
import subprocess
import sys
import venv

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tests.conftest import ROOT
from tests.quantize.models import linear
from tests.support import random_array, reference

RUNTIME = ["numpy", "xxhash", "cuda-bindings"]
X = random_array(3, 16)
WITH_ONLY_THE_RUNTIME = """
import sys

class OnlyTheRuntime:
    def find_spec(name, path, target=None):
        if not path and name[0] != "_" and name not in {*sys.stdlib_module_names, *sys.argv[1:]}:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, OnlyTheRuntime)
import numpy, tensorkiln
numpy.save("y.npy", tensorkiln.load("m.engine").run(numpy.load("x.npy"))["y"])
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A folder with a model and its input, and a check of the output."""
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(), "m.onnx")
    np.save("x.npy", X)
    return lambda: np.testing.assert_allclose(np.load("y.npy"), reference(linear(), {"x": X})["y"], atol=1e-5)


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, env=environment | {"PIP_DISABLE_PIP_VERSION_CHECK": "1"}, check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "src", folder / "source/src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, folder / "source")
    return next(folder.glob("*.whl"))


def install(*arguments):
    venv.create("env", with_pip=True)
    run("env/bin/pip", "install", "--quiet", "--no-compile", *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_builds_and_runs(source, job, request):
    install(request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}")
    run("env/bin/tensorkiln", "build", "m.onnx")
    run("env/bin/tensorkiln", "run", "m.engine", "x.npy", "-o", "y.npy")
    job()
    run("env/bin/tensorkiln", "build", "m.onnx", "--arch", "sm_87", "-o", "jetson.engine")


@pytest.mark.slow
def test_the_runtimes_packages_are_enough_to_open_an_engine(wheel, job):
    install(*RUNTIME)
    run("env/bin/pip", "install", "--quiet", "--no-deps", wheel)
    tk.build("m.onnx", arch="sm_90").save("m.engine")
    run(
        "env/bin/python",
        "-c",
        "import tensorkiln.runtime.cuda.backend, tensorkiln as tk; tk.load('m.engine', lazy=True)",
    )


@pytest.mark.slow
def test_the_runtimes_packages_exist_for_jetpack_6(tmp_path):
    platforms = [f"--platform=manylinux_2_{glibc}_aarch64" for glibc in range(17, 36)]
    options = ["--quiet", "--dry-run", "--only-binary=:all:", "--python-version=3.10", "--target", tmp_path]
    run(sys.executable, "-m", "pip", "install", *options, *platforms, *RUNTIME, "cuda-bindings<13")


@pytest.mark.gpu
def test_a_gpu_engine_runs_with_only_the_runtimes_packages(job):
    tk.build("m.onnx", device="cuda", effort=0).save("m.engine")
    subprocess.run([sys.executable, "-c", WITH_ONLY_THE_RUNTIME, "tensorkiln", "numpy", "xxhash", "cuda"], check=True)
    job()
