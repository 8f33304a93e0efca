"""Forward mode: tangents go along a tape's entries in order, and need only what the gradient rules keep.

    walk.py       the pass
    families.py   the tangent rule that an op gets from its family, with the masks that go beside tangents
    products.py   that of matrix products, where one infinity would spoil a whole row

An op whose family gives it none has its own in `rules/`. This folder may import the masks and the backward pass.
"""
