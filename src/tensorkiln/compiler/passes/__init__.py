"""Rewrites of the graph. `order.PASSES` lists them."""
