"""ONNX's operators in terms of ops. One that is not here, but has a defining function, is expanded instead.

    registry.py      how an operator is declared; table.py is the whole table, for the rest of the front end
    node.py          what an operator may ask of its node, and how it reads sizes and axes
    elementwise.py, reductions.py, shapes.py, indexing.py, layers.py, windows.py, resizing.py,
    random.py, recurrent.py, signals.py
    control.py       If, Loop and Scan, and sequences
    ml/              the domain ai.onnx.ml, which scikit-learn's exporter writes

The client runs these too, to learn shapes, so they may import only the op table and the library.
"""
