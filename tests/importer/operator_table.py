"""Write the generated part of docs/operators.md: python -m tests.importer.operator_table NODE_TESTS.json"""

import collections
import json
import sys
from pathlib import Path

import onnx

from tensorkiln.compiler.importer.functions import schema_with_body
from tensorkiln.compiler.importer.registry import OPERATORS
from tensorkiln.compiler.importer.walk import NEWEST_OPSET

PAGE = Path(__file__).resolve().parents[2] / "docs" / "operators.md"
MARKER = "<!-- The rest is written by tests/importer/operator_table.py. -->"
PASSED = "passed"


def support(name):
    return (
        "yes"
        if ("", name) in OPERATORS
        else "by its ONNX function"
        if schema_with_body("", name, NEWEST_OPSET)
        else "no"
    )


def generated(report):
    counted = [case for case in report["cases"] if not case["excluded"]]
    outcomes = collections.Counter(case["outcome"] for case in counted)
    names = sorted({schema.name for schema in onnx.defs.get_all_schemas() if schema.domain == ""})
    others = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common() if outcome != "passed")
    supported = sum(support(name) != "no" for name in names)
    yield f"{supported} of ONNX {onnx.__version__}'s {len(names)} operators are supported."
    yield (
        f"Of ONNX {report['onnx']}'s {len(counted):,} counted node tests, {outcomes['passed']:,} "
        f"({outcomes['passed'] / len(counted):.1%}) pass on `{report['device']}`. The others: {others}."
    )
    yield "The last column counts the tests that consist of that operator alone."
    yield "\n| Operator | Supported | Node tests passed |\n|---|---|---|"
    for name in names:
        own = [case["outcome"] for case in counted if case["operators"] == [name]]
        yield f"| {name} | {support(name)} | {f'{own.count(PASSED)} of {len(own)}' if own else ''} |"


if __name__ == "__main__":
    head = PAGE.read_text().partition(MARKER)[0]
    PAGE.write_text("\n".join([head + MARKER, "", *generated(json.loads(Path(sys.argv[1]).read_text())), ""]))
