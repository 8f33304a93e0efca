"""The Python array API standard, which `x.__array_namespace__()` gives.

Each file adds one part of the standard to the `table`, as a thin layer that gives `library/` the standard's signatures
and dtypes. `namespace` binds the table to a connection. It may import tensors and `dispatch/`.
"""
