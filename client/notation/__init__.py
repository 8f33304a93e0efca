"""What can be written on a tensor: NumPy's `methods`, `indexing` and `views`; and how its value is taken out
(`conversions`, `showing`).

They only issue ops, through the `Operand` that they are given. It may import the library and the op table.
"""
