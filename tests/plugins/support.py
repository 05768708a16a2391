"""Models with custom nodes, and the example plugins."""

import onnx

import tensorkiln as tk
from tests.conftest import ROOT
from tests.support import make_model

SIGMOID_FILE, GROUP_NORM_FILE = (ROOT / "examples" / f"{name}_plugin.py" for name in ("sigmoid", "group_norm"))
(custom_sigmoid,), (group_norm,) = tk.Plugin.load(SIGMOID_FILE), tk.Plugin.load(GROUP_NORM_FILE)


def custom_model(graph, /, **keywords):
    model = make_model(graph, **keywords)
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in ("example", "TRT"))
    return model


def kernel_names(engine):
    return [kernel["name"] for kernel in engine.inspect()["kernels"]]
