"""What a script would write for itself."""

import json

import numpy as np

import tensorkiln as tk
import tensorkiln.trt as trt
from tests.support import make_model, random_array

EXPLICIT_BATCH = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
STRONGLY_TYPED = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)


class Log(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.text = ""

    def log(self, severity, msg):
        self.text += f"{severity.name}: {msg}\n"


class Script:
    def __init__(self, model=None, flags=EXPLICIT_BATCH, device="cpu"):
        self.log = Log()
        self.builder = trt.Builder(self.log, device=device)
        self.network, self.config = self.builder.create_network(flags), self.builder.create_builder_config()
        self.config.builder_optimization_level = 0
        self.config.clear_flag(trt.BuilderFlag.TF32)
        if model is not None:
            assert trt.OnnxParser(self.network, self.log).parse(model.SerializeToString()), self.log.text

    def profile(self, name, *shapes):
        profile = self.builder.create_optimization_profile()
        profile.set_shape(name, *shapes)
        self.config.add_optimization_profile(profile)

    def constant(self, array):
        return self.network.add_constant(np.shape(array), np.asarray(array)).get_output(0)

    def output(self, name, layer, index=0, /, **settings):
        for key, value in settings.items():
            setattr(layer, key, value)
        tensor = layer.get_output(index)
        tensor.name = name
        self.network.mark_output(tensor)
        return tensor

    def build(self):
        engine = self.builder.build_engine(self.network, self.config)
        assert engine, self.log.text
        return engine

    def failure(self):
        assert self.builder.build_serialized_network(self.network, self.config) is None
        return self.log.text

    def run(self, **inputs):
        return run(self.build(), **inputs)


def run(engine, **inputs):
    return trt.Buffers(engine.create_execution_context()).run(inputs)


def small_cnn(batch="N", dtype=np.float32):
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    model = make_model(
        f"""g ({kind}[{batch},16,6,6] x) => ({kind}[{batch},16,6,6] y) {{
            a = Conv<pads=[1,1,1,1]>(x, u)  b = Relu(a)  y = Conv(b, v) }}""",
        u=random_array(16, 16, 3, 3, dtype=dtype) / 12,
        v=random_array(16, 16, 1, 1, dtype=dtype) / 4,
    )
    for node, name in zip(model.graph.node, ("first", "relu", "second"), strict=True):
        node.name = name
    return model


def precisions_of(layers):
    """Of the kernel that computes each node."""
    return {node: layer["precision"] for layer in layers for node in layer["nodes"]}


def precisions(engine):
    text = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    return precisions_of(json.loads(text)["Layers"])


def on_device(array, device):
    buffer = tk.PairedBuffer(array.nbytes, device)
    buffer.host[:] = array.reshape(-1).view(np.uint8)
    buffer.upload()
    tk.Stream(device, 0).synchronize()
    return buffer


def from_device(buffer, shape, device, dtype=np.float32):
    return tk.read_memory(buffer.address, shape, dtype, device)
