"""Take an ONNX model apart into the compiler's primitives."""

from tensorkiln.compiler.importer.walk import import_model

__all__ = ["import_model"]
