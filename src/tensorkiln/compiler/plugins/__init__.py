"""Kernel plugins: from the launches that their functions ask for to kernels of a plan."""
