"""Stored state: checkpoints, named saves and durable contexts."""
