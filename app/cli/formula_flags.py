"""What the commands that take a formula share: their flags, the inputs that those give, and how they end."""

import argparse
import cmath
import contextlib
import json
import math
import os
import re
import signal
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec

from tapewire.app.cli import data_file
from tapewire.frontends.formula.formula import Formula
from tapewire.wire.errors import InvalidArgumentError, TapewireError, shown, suggestion

_INPUT_FAULTS = (400, 404, 413)


class FormulaParser(argparse.ArgumentParser):
    """Has the formula and `--data`. A command adds its own flags, and then calls `read`."""

    def __init__(self, command: str, usage: str, description: str, epilog: str) -> None:
        super().__init__(
            prog=f"tapewire {command}",
            usage=f"tapewire {command} FORMULA {usage} [--data FILE] [flags]",
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self._switches: list[str] = []
        self.add_argument("formula", metavar="FORMULA", help="in quotes, with Python's syntax and NumPy's meaning")
        self.add_repeatable("--data", "FILE", "a CSV whose columns the formula names; - is stdin")

    def add_repeatable(self, flag: str, metavar: str, text: str) -> None:
        self.add_argument(flag, action="append", default=[], metavar=metavar, help=text)

    def add_switch(self, flag: str, text: str) -> None:
        self._switches.append(flag)
        self.add_argument(flag, action="store_true", help=text)

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        add, url = self.add_argument, os.environ.get("TAPEWIRE_URL")
        add("--url", default=url, help="a service to ask (TAPEWIRE_URL; default: this process)")
        # The service reads the same variable, as a list of its keys.
        key = os.environ.get("TAPEWIRE_API_KEY", "").partition(",")[0].strip()
        add("--api-key", default=key, metavar="KEY", help="that service's key (TAPEWIRE_API_KEY)")
        data_file.add_flags(self)
        arguments = self.parse_args(self._with_minus_shielded(argv))
        arguments.formula = arguments.formula.removeprefix(" ")
        return arguments

    def _with_minus_shielded(self, argv: Sequence[str]) -> list[str]:
        """argparse would take the formula `-x^2` for a flag, but not once it starts with a space."""
        words = list(argv)
        for i, (before, word) in enumerate(zip(["", *argv], argv, strict=False)):
            is_value = before.startswith("--") and "=" not in before and before not in self._switches
            if re.match("-[^-]", word) and word != "-h" and not is_value:
                words[i] = " " + word
        return words

    def say(self, text: str) -> None:
        print(f"{self.prog}: {text}", file=sys.stderr)

    @contextlib.contextmanager
    def exiting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except TapewireError as error:
            self.say(f"error: {error.detail}")
            sys.exit(2 if error.status in _INPUT_FAULTS else 1)
        except UnicodeEncodeError:
            self.say("error: the formula or a name has bytes that are not text in this locale.")
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)


def print_bytes(text: bytes) -> None:
    """As bytes: JSON is UTF-8, and the locale may have no letter for a name in it."""
    if hasattr(signal, "SIGPIPE"):  # so that `| head` ends it quietly
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.stdout.buffer.write(text + b"\n")


def open_data(arguments: argparse.Namespace, groups: Collection[str] = ()) -> data_file.DataFile | None:
    if len(arguments.data) > 1:
        raise InvalidArgumentError("--data takes one file; put all the columns in it.")
    return data_file.DataFile(arguments.data[0], arguments, groups) if arguments.data else None


def require_inputs(formula: Formula, given: Collection[str], file: data_file.DataFile | None, flag: str) -> None:
    for name in formula.needed_names():
        if name not in given:
            remedy = f", as it is no column{suggestion(name, file.names)}" if file else " or in --data FILE."
            raise InvalidArgumentError(f"the formula uses {shown(name)}. Give it as {flag} {name}=VALUE{remedy}")


def named_values(flag: str, pairs: Sequence[str]) -> dict[str, Any]:
    """A literal for each NAME=VALUE."""
    found = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not (equals and name.isidentifier()):
            raise InvalidArgumentError(f"{flag} takes NAME=VALUE, like a=1 or v=[1,2], and not {shown(pair)}.")
        if name in found:
            raise InvalidArgumentError(f"{flag} gives {shown(name)} twice.")
        if (value := _value(text)) is None:
            raise InvalidArgumentError(
                f"{flag} {name}: {shown(text)} is neither a float64 like 1.5 nor a list like [1.5,2]."
                + f" Each name needs {'an' if flag[2] in 'au' else 'a'} {flag} of its own." * ("=" in text)
            )
        found[name] = value
    return found


def _value(text: str) -> Any:
    """JSON goes as it was typed, so that the service's rules about rounding hold."""
    try:
        json.loads(text, parse_float=_finite)
        return msgspec.Raw(text.encode())
    except (ValueError, RecursionError):
        pass
    try:  # JSON has no .5, +1, inf or 1+2j
        if re.search("[0-9.][jJ]$", text) and cmath.isfinite(number := complex(text.replace(" ", ""))):
            return {"value": number.real, "imag": number.imag}
        return _finite(text) if re.search("[0-9]", text) else {"value": str(float(text))}
    except ValueError:
        return None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
