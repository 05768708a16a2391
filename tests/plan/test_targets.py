import pytest

from tensorkiln.errors import InputError
from tensorkiln.plan.targets import ARCHITECTURES, arch_target


def test_names():
    assert [f"sm_{arch_target(name).arch}" for name in ARCHITECTURES] == list(ARCHITECTURES)
    assert arch_target(" SM_87").driver_version == 12060


@pytest.mark.parametrize("name", ["sm_75", "orin", ""])
def test_others_are_refused_by_name(name):
    with pytest.raises(InputError, match=f"'{name}' is not supported.*sm_80"):
        arch_target(name)
