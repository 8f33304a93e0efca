"""What is kept of an ONNX model, beside its weights."""

from tapewire.wire import commands

MEDIA_TYPE = "application/x-onnx"


class OnnxSource(commands.Function, kw_only=True):
    """Stands where another function has its defining command, in a context and in a checkpoint. No caller sends one.

    `params` and `returns` are the graph's inputs and outputs.
    """

    # The model, less its weights. Each of those is external data, whose location is a position in `weights`.
    onnx: bytes
    # The names under which the function captures them.
    weights: list[str]
