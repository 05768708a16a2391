import ctypes
import functools
import importlib
import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

ROOT = Path(__file__).resolve().parent.parent
# Processes that tests start run this checkout too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))


@functools.cache
def has_gpu():
    """Asks the driver itself, so that a fault in the product's own detection fails tests instead of skipping them."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def _temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_CACHE", str(tmp_path_factory.mktemp("cache")))
        # The tests' models are no secret, and compiling their kernels again and again would be slow.
        patch.setattr(importlib.import_module("tensorkiln.build.api"), "_is_secret", lambda *_: False)
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of real models and images."""
    folder = Path(os.environ.get("TENSORKILN_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs real models and images: set TENSORKILN_DATA to their folder")
    return folder


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each device that runs our own compiler's kernels."""
    return request.param


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    return request.param
