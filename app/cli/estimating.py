"""What `tapewire fit` and `tapewire sample` share: their flags, the request with its progress bar, and the output."""

import argparse
import contextlib
import functools
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from tqdm import tqdm

import tapewire.client as tw
from tapewire.app.cli.asking import checked_url, key_refused
from tapewire.app.cli.data_file import split_names
from tapewire.app.cli.formula_flags import FormulaParser, print_bytes
from tapewire.app.cli.model_inputs import ModelInputs, arrays_of
from tapewire.wire.json.encoding import JsonWriter

# The exit code of an answer that must not be relied on.
NOT_CONVERGED = 3
_RETRY_S = 3.0
# The service's sentences name the fields of a request, which are flags here.
_FLAGS = {
    r"'(lower|upper|report|random)'(?= names)": r"--\1",
    r"\b(lower|upper)\[": r"--\1 [",
    r"in lower and upper": "in --lower and --upper",
    r"'(wrt|inputs)'": "--start",
    r"\bmax_iterations\b": "--max-iterations",
    r"\btarget_accept\b": "--target-accept",
    r"^(chains|warmup|draws|seed)(?= cannot be)": r"--\1",
    r"or use minimize": "or give --minimize",
    r"or use fit\b": "or use `tapewire fit` without --minimize",
}


def parser_for(command: str, description: str, epilog: str) -> FormulaParser:
    parser = FormulaParser(command, "--start NAME=VALUE ...", description, epilog)
    add = parser.add_repeatable
    add("--start", "NAME=VALUE", "an unknown and its start: a=1, v=[1,2], or 'm[site]=0' for one per label of a column")
    add("--at", "NAME=VALUE", "an input that is known")
    add("--lower", "NAME=VALUE", "a bound on an unknown")
    add("--upper", "NAME=VALUE", "likewise; all four are repeatable")
    add("--report", "NAMES", "statements of the formula to answer too, like half_life,area")
    parser.add_switch("--json", "print the whole answer as JSON, in place of the table")
    return parser


def estimate(method: Callable[..., Any], arguments: argparse.Namespace, inputs: ModelInputs, **own: Any) -> Any:
    """Calls a method of `tw.Context`."""
    lower, upper = arrays_of("--lower", arguments.lower), arrays_of("--upper", arguments.upper)
    options = {"lower": lower, "upper": upper, "report": split_names(",".join(arguments.report)), **own}
    url = str(checked_url(arguments.url, arguments.api_key)) if arguments.url else None
    try:
        with tw.connect_blocking(url, api_key=arguments.api_key, retry_s=_RETRY_S) as ctx, _progress_bar() as progress:
            return method(ctx, arguments.formula, inputs.start, inputs.data, progress=progress, **options)
    except tw.UnauthenticatedError:
        raise key_refused(arguments.api_key) from None
    except tw.TapewireError as error:
        error.detail = _with_flags(error.detail)
        raise


def print_result(
    result: tw.Estimates | tw.Posterior, as_json: bool, inputs: ModelInputs, extras: Mapping[str, Any]
) -> None:
    """`extras` are for the JSON."""
    if as_json:
        fields = {**vars(result), **extras, "labels": inputs.labels or None}
        text = JsonWriter().encode({name: value for name, value in fields.items() if value is not None})
        print_bytes(msgspec.json.format(text if isinstance(text, bytes) else b"".join(text), indent=0))
    else:
        table = result._table(inputs.labels)
        table = table._replace(notes=[*map(_with_flags, table.notes)], warnings=[*map(_with_flags, table.warnings)])
        print_bytes(table.text().encode(sys.stdout.encoding, "backslashreplace"))


def _with_flags(sentence: str) -> str:
    return functools.reduce(lambda text, pattern: re.sub(pattern, _FLAGS[pattern], text), _FLAGS, sentence)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[tw.Progress], None] | None]:
    """Only on a terminal. It is wiped at the end."""
    if not sys.stderr.isatty():
        yield None
        return
    with tqdm(desc="preparing", unit=" steps", leave=False, dynamic_ncols=True, miniters=0) as bar:

        def show(report: tw.Progress) -> None:
            if report.stage != bar.desc:
                bar.set_description_str(report.stage, refresh=False)
                bar.total = report.total
                bar.reset()
            if report.value is not None and math.isfinite(report.value):
                bar.set_postfix_str(f"value {report.value:.8g}", refresh=False)
            bar.update(report.done - bar.n)

        yield show
