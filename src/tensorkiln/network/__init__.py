"""Load, define and edit networks."""
