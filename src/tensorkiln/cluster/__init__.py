"""Engines on Ray."""
