import ctypes
import dataclasses
import gc
import importlib.util
import shutil

import pytest

from tensorkiln.runtime.devices import gpu_target
from tensorkiln.runtime.engine import Engine
from tests.runtime import driver_double, plans

DOUBLE_KERNELS = tuple(
    dataclasses.replace(
        kernel, cubin=kernel.name.encode() + b"\0", shared_bytes=64, hidden_parameters=2, overlaps=kernel.name == "add"
    )
    for kernel in plans.KERNELS
)


@pytest.fixture(scope="session")
def _double_library(tmp_path_factory):
    if driver_double._callbacks:  # installed already, for the tests of another folder
        return
    pytest.importorskip("cuda.bindings")
    if not shutil.which("cc"):
        pytest.skip("the driver's double needs a C compiler")
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        driver_double.install(tmp_path_factory.mktemp("driver"))
    else:
        pytest.skip("the real driver is installed")


@pytest.fixture
def double(_double_library, monkeypatch):
    """The driver's double, with two sm_90 GPUs."""
    monkeypatch.setattr("tensorkiln.runtime.cuda.discovery._started_at", None)
    driver = driver_double.Driver.current = driver_double.Driver(DOUBLE_KERNELS, plans.Twins)
    yield driver
    gc.collect()
    driver_double.Driver.current = None
    assert not driver.problems, "\n".join(driver.problems)


@pytest.fixture(autouse=True)
def graphs_at_once(monkeypatch):
    """Most tests run a shape only once, and would otherwise never reach a graph."""
    if importlib.util.find_spec("cuda"):
        monkeypatch.setattr("tensorkiln.runtime.cuda.executor.RUNS_BEFORE_GRAPHS", 0)


def engine_maker(request):
    def make(plan, device="cuda"):
        if request.param == "emulator":
            return Engine.from_plan(plan, "emulator")
        target = gpu_target(0)
        kernels = DOUBLE_KERNELS if request.param == "double" else plans.compiled_kernels(target.arch)
        return Engine.from_plan(dataclasses.replace(plan, target=target, kernels=kernels), device)

    if request.param == "double":
        request.getfixturevalue("double")
    return make


REAL = pytest.param("gpu", marks=pytest.mark.gpu)
# Each makes an engine of a hand-written plan.
on_any = pytest.fixture(engine_maker, params=["emulator", "double", REAL], name="on_any")
on_cuda = pytest.fixture(engine_maker, params=["double", REAL], name="on_cuda")
on_double = pytest.fixture(engine_maker, params=["double"], name="on_double")
on_gpu = pytest.fixture(engine_maker, params=[REAL], name="on_gpu")
