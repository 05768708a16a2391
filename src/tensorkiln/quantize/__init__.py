"""Turns a network into one with Q/DQ nodes, and checks what that costs in accuracy."""
