"""Triton functions that generated kernels call. Only worker processes import these."""
