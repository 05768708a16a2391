"""The compiler's graph of primitives, and the NumPy-like functions that build it."""
