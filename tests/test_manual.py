"""The code in the manual runs, and so does the demo."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.caffe.models import caffemodel, layer, prototxt
from tests.cli.conftest import cli  # noqa: F401
from tests.conftest import ROOT
from tests.support import make_model

NEEDS_RAY = pytest.mark.skipif(not find_spec("ray"), reason="needs the extra `ray`")
PAGES = [
    "README.md",
    "docs/quantization.md",
    pytest.param("docs/deployment.md", marks=[pytest.mark.slow, NEEDS_RAY]),
    *(f"docs/{name}.md" for name in ("api", "caffe", "command-line", "networks", "precision", "shapes")),
]


def write_the_files_that_pages_name():
    body = "=> (float[batch,3] scores) { scores = ReduceMax<keepdims=0>(input, axes) }"
    onnx.save(make_model(f"g (float[batch,3,224,224] input) {body}", axes=[2, 3]), "model.onnx")
    onnx.save(make_model(f"g (float[batch,3,height,224] input) {body}", axes=[2, 3]), "open.onnx")
    np.save("input.npy", np.zeros((1, 3, 224, 224), np.float32))
    Path("deploy.prototxt").write_bytes(prototxt((1, 3, 4, 4), layer("Scale", top="prob")))
    for name in ("deploy", "trained"):
        Path(f"{name}.caffemodel").write_bytes(caffemodel(prob=[np.ones(3)]))


@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_page_runs(page, cli):  # noqa: F811
    write_the_files_that_pages_name()
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    commands = re.findall(r"^tensorkiln (.*)", text, re.MULTILINE)
    assert blocks or commands
    exec(compile("\n".join(blocks), page, "exec"), {})
    for command in commands:
        cli(*shlex.split(command, comments=True))


@pytest.mark.slow
def test_the_demo_sees_a_cat():
    pytest.importorskip("skimage")
    result = subprocess.run([sys.executable, ROOT / "examples/demo.py"], capture_output=True, text=True, check=True)
    assert re.search(r"%  Egyptian cat\n.*%  tabby", result.stdout)
    assert "images/s" in result.stdout
