"""Batching: from a graph for one slice, a graph for many, whose batched tensors have one more axis in front.

    batcher.py   the transform, and what a rule is given
    arrays.py    the rules of elementwise ops, of those with axes, and of lookups
    products.py  those of products, linear algebra and the ops of networks
    control.py   those of the ops that run graphs
    chunks.py    maps a graph over slices, as many at once as memory allows

It may import the graph transforms beside it.
"""

from tapewire.gradients.transforms.batching import arrays, control, products  # noqa: F401
