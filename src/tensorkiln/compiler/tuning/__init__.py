"""Compiles kernels, and chooses among their tactics."""
