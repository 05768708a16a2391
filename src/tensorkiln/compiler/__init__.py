"""From an ONNX model to a plan. `pipeline` lists the steps."""
