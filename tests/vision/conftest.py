import pytest

from tests.runtime.conftest import _double_library, double  # noqa: F401
from tests.vision.doubles import engine_on_double
from tests.vision.pictures import levels_engine


@pytest.fixture(params=["double", pytest.param("gpu", marks=pytest.mark.gpu)])
def engine(request):
    made = levels_engine("cuda") if request.param == "gpu" else engine_on_double(request.getfixturevalue("double"))
    with made:
        yield made
