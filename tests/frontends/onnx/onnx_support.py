"""Small models, written in ONNX's own text format, and ways to send them."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

DATA = Path(__file__).parent / "data"
HEADERS = {"content-type": "application/x-onnx"}


def model(text, opset=18, **weights):
    """`text` is a graph, and any functions of the domain `own`."""
    found = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3, "own": 1]>\n{text}')
    found.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return found


def line():
    """y = x @ w + b, for any batch, with names that are no ids."""
    found = model(
        "line (float[N, 2] x) => (float[N, 1] y) { z = MatMul(x, w)  y = Add(z, b) }",
        w=np.float32([[2], [-1]]),
        b=np.float32([0.5]),
    )
    found.graph.input[0].name = found.graph.node[0].input[0] = "input:0"
    found.graph.initializer[0].name = found.graph.node[0].input[1] = "fc/w"
    return found


def as_bytes(file):
    return file.SerializeToString() if isinstance(file, onnx.ModelProto) else file


def define(caller, file, name="f", **query):
    return caller.http.put(f"{caller.path}/functions/{name}", content=as_bytes(file), params=query, headers=HEADERS)


def load(context, file, **options):
    return context.load_onnx(as_bytes(file), **options)
