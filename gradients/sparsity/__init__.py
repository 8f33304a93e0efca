"""Sparse Jacobians and Hessians: where their entries are, and how to get them all from a few passes.

There are three stages, and each can be used on its own:

1. The *pattern* says which entries can be other than 0. It follows from a graph and its index data (`patterns.py`).
2. A *colouring* groups the columns, or rows, that one pass can compute together (`colouring.py`).
3. The *compressed passes* are ordinary ops, which give the entries' values in a vector (`passes.py`).

`blocks.py` cuts a matrix between several tensors into a block for each pair.

A pattern is found on a graph whose nodes are single elements of tensors:

    elements.py       that graph, and the budget that bounds it
    families.py       the links that each family of ops adds; windows.py has convolution and pooling
    table.py          the family of each op
    walk.py           applies the rules to a graph's steps; nested.py does so for calls, branches and loops
    index_data.py     which tensors' values the rules will need
    reachability.py   which sources reach which targets

The first two stages are plain NumPy and SciPy, so they can run on any thread. SciPy is loaded on first use.
It may import the rest of `gradients/` but for `functions/`, and the executor.
"""
