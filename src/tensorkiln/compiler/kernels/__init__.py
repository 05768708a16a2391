"""Generates the Triton source of each fused group, for each of its tactics."""
