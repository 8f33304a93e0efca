"""NumPy-style functions, each written once in terms of ops, for formulas and for `tw.*` alike.

    functions.py    the whole table, for other rooms; registry.py is how a function gets into it
    operands.py     arguments as tensors and axes; static.py reads those that decide shapes
    basic.py, elementary.py, bits.py, making.py, reductions.py, shapes.py, sequences.py
    arrays/, linalg/, densities/, networks/
    complex_parts.py, fourier.py

It may import only the op table, and issue only public ops, as a client does.
"""
