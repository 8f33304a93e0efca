"""Tapes, backward passes, gradient rules, and the tracing of functions."""
