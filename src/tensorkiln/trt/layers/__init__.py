"""The kinds of layer: their settings, and the ONNX operators that each stands for."""
