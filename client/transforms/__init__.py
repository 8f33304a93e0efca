"""Functions that turn a Python function of tensors into another, called as JAX's are.

`derivatives` runs the function under a tape of its own. The others trace it, and issue one op that calls the trace.
Either way the result only issues commands, so they nest, and work in any trace. It may import `tracing/`.
"""
