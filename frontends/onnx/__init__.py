"""ONNX models as functions: file -> graph and weights -> ops. Nothing that a file names is ever opened or run.

    outline.py       walks a file's bytes within the limits, and sets its large tensors aside before it is parsed
    protos.py        reads ONNX's tensors, types and attributes
    schemas.py       what ONNX says of each operator; checking.py holds a model to that
    reading.py       from a file to its graph and its weights
    weights.py       which tensors are for training, with what exporters.py knows of each exporter's habits
    operators/       each operator in terms of ops
    interpreter.py   walks a graph for one signature, and issues its ops to a host, as a formula does
    source.py        what a context and a checkpoint keep of a model, beside its weights
    definition.py    a model as a function of the service, whose host is in tracing.py

The package `onnx` is slow to load, so other rooms import all but source.py on first use. The client imports the
interpreter, so only definition.py and tracing.py may import `gradients`.
"""
