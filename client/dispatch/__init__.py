"""From a Python call to a command: `session` checks an op, `builder` and `batch` hold it, and `sender` sends it.
Uploads, variables and reads are in `store`.

It may import `tensor`, `variable`, `values` and `transport/`. Tapes and traces build on it, through `builder`'s
interfaces.
"""
