"""Read Caffe models as networks of standard ONNX operators."""
