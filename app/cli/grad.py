"""`tapewire grad`: one request to /v1/grad, made from flags and a CSV file."""

import argparse
import base64
import json
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from tapewire.app.cli.asking import ask
from tapewire.app.cli.data_file import split_names
from tapewire.app.cli.formula_flags import FormulaParser, named_values, open_data, print_bytes, require_inputs
from tapewire.frontends.formula.formula import Formula
from tapewire.wire.dtypes import NAMES, Array
from tapewire.wire.errors import shown
from tapewire.wire.json.literals import is_boolean

_EPILOG = """example:
  tapewire grad 'sum((a*x + b - y)^2)' --data points.csv --at a=1 --at b=0

It exits with 2 if the input is at fault, and with 1 if the service is."""


def run(argv: Sequence[str]) -> None:
    parser = FormulaParser(
        "grad", "[--at NAME=VALUE ...]", "Prints a formula's value and exact gradients, as JSON.", _EPILOG
    )
    parser.add_repeatable("--at", "NAME=VALUE", "a number, or a list like [1,2] (repeatable)")
    parser.add_argument(
        "--wrt", action="append", metavar="NAMES", help="what to differentiate for, like a,b (default: each float --at)"
    )
    parser.add_switch("--hessian", "add the second derivatives")
    parser.add_switch("--sparse", "print each Jacobian and Hessian block as its rows, columns and values")
    arguments = parser.read(argv)
    with parser.exiting_on_failure():
        reply = ask("/v1/grad", _request(arguments, parser.say), arguments.url, arguments.api_key)
    print_bytes(msgspec.json.format(reply, indent=0))


def _request(arguments: argparse.Namespace, say: Callable[[str], None]) -> bytes:
    inputs = named_values("--at", arguments.at)
    formula = Formula(arguments.formula, list(inputs))
    formula.called()
    floats = [name for name, value in inputs.items() if _is_float(value)]
    wrt = floats if arguments.wrt is None else split_names(",".join(arguments.wrt))
    if file := open_data(arguments):
        for name in filter(file.has, inputs):
            say(f"note: {shown(name)} is taken from --at, and not from the column of {file.title}.")
        vectors = file.read([node.name for node in formula.free_names() if file.has(node.name)], say)
        inputs |= {name: _literal(vector) for name, vector in vectors.items()}
    require_inputs(formula, inputs, file, "--at")
    flags = {name: True for name in ("hessian", "sparse") if getattr(arguments, name)}
    return msgspec.json.encode({"expr": arguments.formula, "inputs": inputs, "wrt": wrt, **flags})


def _is_float(value: Any) -> bool:
    if isinstance(value, msgspec.Raw):
        value = json.loads(bytes(value))
    if isinstance(value, dict) and value.get("dtype") is not None:
        return str(value["dtype"]).startswith(("float", "complex"))
    return not is_boolean(value.get("value") if isinstance(value, dict) else value)


def _literal(vector: Array) -> dict[str, Any]:
    data = base64.b64encode(vector.astype(vector.dtype.newbyteorder("<")).tobytes())
    return {"base64": data.decode(), "dtype": NAMES[vector.dtype], "shape": vector.shape}
