"""`tapewire grad`: one request to /v1/grad, made from flags and a CSV file."""

import argparse
import base64
import json
import math
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from tapewire.app.cli import data_file
from tapewire.app.cli.asking import ask
from tapewire.frontends.formula.formula import Formula
from tapewire.wire.dtypes import NAMES, Array
from tapewire.wire.errors import InvalidArgumentError, TapewireError, shown, suggestion
from tapewire.wire.json.literals import is_boolean

_EPILOG = """example:
  tapewire grad 'sum((a*x + b - y)^2)' --data points.csv --at a=1 --at b=0

It exits with 2 if the input is at fault, and with 1 if the service is."""
_INPUT_FAULTS = (400, 404, 413)


def run(argv: Sequence[str]) -> None:
    arguments = _parser().parse_args(_with_minus_shielded(argv))
    try:
        reply = ask("/v1/grad", _request(arguments), arguments.url, arguments.api_key)
    except TapewireError as error:
        _say(f"error: {error.detail}")
        sys.exit(2 if error.status in _INPUT_FAULTS else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    if hasattr(signal, "SIGPIPE"):  # so that `| head` ends it quietly
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # As bytes: JSON is UTF-8, and the locale may have no letter for a name in it.
    sys.stdout.buffer.write(msgspec.json.format(reply, indent=0) + b"\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tapewire grad",
        usage="tapewire grad FORMULA [--at NAME=VALUE ...] [--data FILE] [flags]",
        description="Prints a formula's value and exact gradients, as JSON.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("formula", metavar="FORMULA", help="in quotes, with Python's syntax and NumPy's meaning")
    add("--at", action="append", default=[], metavar="NAME=VALUE", help="a number, or a list like [1,2] (repeatable)")
    add("--data", action="append", default=[], metavar="FILE", help="a CSV whose columns the formula names; - is stdin")
    add(
        "--wrt", action="append", metavar="NAMES", help="what to differentiate for, like a,b (default: each float --at)"
    )
    add("--hessian", action="store_true", help="add the second derivatives")
    add("--sparse", action="store_true", help="print each Jacobian and Hessian block as its rows, columns and values")
    add("--url", default=os.environ.get("TAPEWIRE_URL"), help="a service to ask (TAPEWIRE_URL; default: this process)")
    # The service reads the same variable, as a list of its keys.
    key = os.environ.get("TAPEWIRE_API_KEY", "").partition(",")[0].strip()
    add("--api-key", default=key, metavar="KEY", help="that service's key (TAPEWIRE_API_KEY)")
    data_file.add_flags(parser)
    return parser


def _with_minus_shielded(argv: Sequence[str]) -> list[str]:
    """argparse would take the formula `-x^2` for a flag, but not once it starts with a space."""
    words = list(argv)
    for i, (before, word) in enumerate(zip(["", *argv], argv, strict=False)):
        is_value = before.startswith("--") and "=" not in before and before not in ("--hessian", "--sparse")
        if re.match("-[^-]", word) and word != "-h" and not is_value:
            words[i] = " " + word
    return words


def _request(arguments: argparse.Namespace) -> bytes:
    expr = arguments.formula.removeprefix(" ")
    inputs = _point(arguments.at)
    formula = Formula(expr, list(inputs))
    formula.called()
    floats = [name for name, value in inputs.items() if _is_float(value)]
    wrt = floats if arguments.wrt is None else data_file.split_names(",".join(arguments.wrt))
    columns = []
    if len(arguments.data) > 1:
        raise InvalidArgumentError("--data takes one file; put all the columns in it.")
    for path in arguments.data:
        file = data_file.DataFile(path, arguments)
        for name in filter(file.has, inputs):
            _say(f"note: {shown(name)} is taken from --at, and not from the column of {file.title}.")
        vectors = file.read([node.name for node in formula.free_names() if file.has(node.name)], _say)
        inputs |= {name: _literal(vector) for name, vector in vectors.items()}
        columns = file.names
    for name in formula.needed_names():
        if name not in inputs:
            remedy = f", as it is no column{suggestion(name, columns)}" if columns else " or in --data FILE."
            raise InvalidArgumentError(f"the formula uses {shown(name)}. Give it as --at {name}=VALUE{remedy}")
    try:
        flags = {name: True for name in ("hessian", "sparse") if getattr(arguments, name)}
        return msgspec.json.encode({"expr": expr, "inputs": inputs, "wrt": wrt, **flags})
    except UnicodeEncodeError:
        raise InvalidArgumentError("the formula or a name has bytes that are not text in this locale.") from None


def _point(pairs: Sequence[str]) -> dict[str, Any]:
    point = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not (equals and name.isidentifier()):
            raise InvalidArgumentError(f"--at takes NAME=VALUE, like a=1 or v=[1,2], and not {shown(pair)}.")
        if name in point:
            raise InvalidArgumentError(f"--at gives {shown(name)} twice.")
        if (value := _value(text)) is None:
            raise InvalidArgumentError(
                f"--at {name}: {shown(text)} is neither a float64 like 1.5 nor a list like [1.5,2]."
                + " Each name needs an --at of its own." * ("=" in text)
            )
        point[name] = value
    return point


def _value(text: str) -> Any:
    """JSON goes as it was typed, so that the service's rules about rounding hold."""
    try:
        json.loads(text, parse_float=_finite)
        return msgspec.Raw(text.encode())
    except (ValueError, RecursionError):
        pass
    try:  # JSON has no .5, +1 or inf
        return _finite(text) if re.search("[0-9]", text) else {"value": str(float(text))}
    except ValueError:
        return None


def _is_float(value: Any) -> bool:
    if isinstance(value, msgspec.Raw):
        value = json.loads(bytes(value))
    if isinstance(value, dict) and value.get("dtype") is not None:
        return "float" in str(value["dtype"])
    return not is_boolean(value.get("value") if isinstance(value, dict) else value)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _literal(vector: Array) -> dict[str, Any]:
    data = base64.b64encode(vector.astype(vector.dtype.newbyteorder("<")).tobytes())
    return {"base64": data.decode(), "dtype": NAMES[vector.dtype], "shape": vector.shape}


def _say(text: str) -> None:
    print(f"tapewire grad: {text}", file=sys.stderr)
