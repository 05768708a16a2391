"""ONNX's node tests: none may be wrong, and what doesn't pass must be refused by name."""

import collections
import random

import pytest

from tests.importer.onnx_nodes import all_cases, run_case

SHARES = 8
# The emulator is quick enough for all. For all on a GPU, run `python -m tests.importer.onnx_nodes`.
CASES_ON_A_GPU = 120


def check(records, least_rate):
    faults = [f"{r['name']}: {r['message']}" for r in records if r["outcome"] in ("wrong", "crashed")]
    assert not faults, "\n".join(faults)
    for record in records:
        if record["outcome"] == "refused" and not record["excluded"]:
            assert any(operator in record["message"] for operator in record["operators"]), record
    counted = collections.Counter(r["outcome"] for r in records if not r["excluded"] and r["outcome"] != "skipped")
    assert counted["passed"] >= least_rate * counted.total() > 0


@pytest.mark.parametrize("share", range(SHARES))
def test_a_seeded_share(share, device):
    count, least_rate = (len(all_cases()), 0.9) if device == "emulator" else (CASES_ON_A_GPU, 0.7)
    names = random.Random(0).sample(sorted(all_cases()), count)[share::SHARES]
    check([run_case(name, device) for name in names], least_rate)


def test_all_with_constant_inputs_on_the_host():
    check([run_case(name, "fold") for name in all_cases()], least_rate=0.95)
