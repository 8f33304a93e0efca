"""The optimisers (`algorithms`), their `hyperparameters` and `schedules`, the `state` that they keep, and `clipping`.

It may import tensors, `dispatch/` and `tracing/`. Only the package's own `__init__` imports it.
"""
