"""Rewrites of the graph. `pipeline.optimize` gives their order."""
