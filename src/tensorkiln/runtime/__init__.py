"""Runs plans: engines, contexts, and the devices cuda, cpu and emulator."""
