"""Ops, buffers, the queue, the thread runner, graphs and their plans."""
