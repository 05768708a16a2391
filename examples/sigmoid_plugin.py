"""A custom sigmoid: exported from PyTorch as one node, and given to TensorKiln as a composed plugin.

Running this file needs PyTorch. Using it, as in `tensorkiln build model.onnx --plugin sigmoid_plugin.py`, does not.
"""

import io

import numpy as np

import tensorkiln as tk


@tk.plugin("CustomSigmoid", domain="example")
def custom_sigmoid(net, x, shift: np.ndarray, *, mode: str = "plain", bounds: list[float] = (0, 1), slope: float = 1):
    """`shift` is a constant, with one number for each channel."""
    if mode not in ("plain", "swish"):
        raise ValueError(f"mode must be 'plain' or 'swish', not {mode!r}")
    low, high = bounds
    y = net.sigmoid(x * slope + shift.reshape(-1, 1, 1)) * (high - low) + low
    return x * y if mode == "swish" else y


def export():
    """A convolution and the sigmoid as ONNX, an input, and PyTorch's answer."""
    import torch

    class CustomSigmoid(torch.autograd.Function):
        @staticmethod
        def forward(context, x, shift):
            return x * (torch.sigmoid(1.5 * x + shift[:, None, None]) * 3 - 1)

        @staticmethod
        def symbolic(graph, x, shift):
            # The suffixes give the attributes' types: string and float.
            y = graph.op("example::CustomSigmoid", x, shift, mode_s="swish", bounds_f=[-1.0, 2.0], slope_f=1.5)
            return y.setType(x.type())

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, 8, 3, padding=1)
            self.shift = torch.nn.Parameter(torch.randn(8))

        def forward(self, x):
            return CustomSigmoid.apply(self.conv(x), self.shift)

    model, x, file = Model().eval(), torch.randn(2, 3, 16, 16), io.BytesIO()
    torch.onnx.export(model, (x,), file, input_names=["x"], output_names=["y"], opset_version=17, dynamo=False)
    return file.getvalue(), x.numpy(), model(x).detach().numpy()


if __name__ == "__main__":
    model, x, expected = export()
    engine = tk.build(model, plugins=[custom_sigmoid])
    difference = np.abs(engine.run(x)["y"] - expected).max()
    print(f"On {engine.device}, the largest difference from PyTorch is {difference:.1e}.")
