"""Turns graphs into plans that run without per-op checks."""
