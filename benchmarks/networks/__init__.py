"""Training steps of real networks, in float32 with Adam.

`data` makes the weights and the batches. `tapewire` and `torch` each hold the five networks, and `plain` has the layers
written out in plain ops, which Tapewire's networks can take in place of its own.
"""
