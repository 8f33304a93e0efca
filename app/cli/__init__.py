"""The `tapewire` command. Each subcommand is a module, which is imported only when it runs."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from tapewire.app.blas import limit_blas_threads

_COMMANDS = {
    "serve": "start the service",
    "grad": "print a formula's value and gradients",
    "fit": "fit a formula to a CSV file, and print estimates with errors",
    "sample": "draw from a formula's posterior, and print a summary",
}


def main(argv: Sequence[str] | None = None) -> None:
    limit_blas_threads()
    words = sys.argv[1:] if argv is None else argv
    if not words or words[0] not in _COMMANDS:
        _parser().parse_args(words[:1])  # which prints the help, the version or the mistake, and exits
    importlib.import_module(f"{__name__}.{words[0]}").run(words[1:])


def _parser() -> argparse.ArgumentParser:
    from importlib.metadata import version

    parser = argparse.ArgumentParser(prog="tapewire", description="Tensors and exact gradients over HTTP.")
    parser.add_argument("--version", action="version", version=f"tapewire {version('tapewire')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in _COMMANDS.items():
        commands.add_parser(name, help=text)
    return parser
