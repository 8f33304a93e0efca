"""The unknowns and the data of `tapewire fit` and `tapewire sample`, from their flags and the CSV file."""

import argparse
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from tapewire.app.cli.data_file import DataFile
from tapewire.app.cli.formula_flags import named_values, open_data, require_inputs
from tapewire.frontends.formula import syntax
from tapewire.frontends.formula.formula import Formula
from tapewire.wire.dtypes import Array
from tapewire.wire.errors import InvalidArgumentError, located, shown, suggestion
from tapewire.wire.json.literals import read_literal
from tapewire.wire.json.parsing import as_literal

_BY_GROUP = re.compile(r"\s*([^\s=\[]+)\s*\[\s*([^\s=\]]+)\s*\]\s*")


class ModelInputs(NamedTuple):
    start: dict[str, Array]
    data: dict[str, Array]
    random: list[str]
    # For an unknown that has an element for each group, the groups' labels.
    labels: dict[str, list[str]]


def read_inputs(arguments: argparse.Namespace, random: Sequence[str], say: Callable[[str], None]) -> ModelInputs:
    """In `--start` and among the `random`, `u[site]` is a `u` with an element for each label in the column `site`."""
    columns_of: dict[str, str] = {}

    def plain_name(text: str) -> str:
        if not (found := _BY_GROUP.match(text)):
            return text
        if columns_of.setdefault(found[1], found[2]) != found[2]:
            raise InvalidArgumentError(f"{shown(found[1])} is given for the groups of two columns; choose one.")
        return found[1] + text[found.end() :]

    start = arrays_of("--start", list(map(plain_name, arguments.start)))
    random = list(map(plain_name, random))
    for name in random:
        if name not in start and name not in columns_of:
            raise InvalidArgumentError(
                f"--random {shown(name)} has no size. Name the column of its groups, as in --random 'u[site]', or "
                "give it a --start."
            )
        start.setdefault(name, np.zeros(()))
    if not start.keys() - set(random):
        raise InvalidArgumentError("give each unknown with its start, as in --start a=1 --start b=0.")
    data = arrays_of("--at", arguments.at)
    if both := [name for name in start if name in data]:
        raise InvalidArgumentError(f"{shown(both[0])} is an unknown, and so cannot be held by --at; give one of them.")
    formula, groups = Formula(arguments.formula, [*start, *data]), list(columns_of.values())
    formula.called()
    file = open_data(arguments, groups)
    for name, column in columns_of.items():
        if file is None or not file.has(column) or column in formula.given:
            hint = suggestion(column, file.names if file else ())
            raise InvalidArgumentError(f"{name}[{column}] needs the column {shown(column)} of --data{hint}")
    if file is not None:
        for name in filter(file.has, formula.given):
            say(f"note: {shown(name)} is taken from its flag, and not from the column of {file.title}.")
        data |= _columns(formula, file, groups, say)
    require_inputs(formula, [*start, *data], file, "--start")
    labels = {name: file.levels[column] for name, column in columns_of.items()} if file else {}
    return ModelInputs(start | _one_for_each_group(start, labels), data, random, labels)


def arrays_of(flag: str, pairs: Sequence[str]) -> dict[str, Array]:
    arrays = {}
    for name, literal in named_values(flag, pairs).items():
        with located(f"{flag} {name}"):
            arrays[name] = read_literal(as_literal(json.loads(msgspec.json.encode(literal))), None)
    return arrays


def _columns(formula: Formula, file: DataFile, groups: Sequence[str], say: Callable[[str], None]) -> dict[str, Array]:
    used = [node.name for node in formula.free_names() if file.has(node.name)]
    columns = file.read(list(dict.fromkeys([*used, *groups])), say, nan_is_hole=True)
    nodes = list(formula.program.nodes())
    indices = {index for node in nodes if isinstance(node, syntax.Index) for index in node.operands[1:]}
    other_uses = {node.name for node in nodes if isinstance(node, syntax.Name) and node not in indices}
    for name in file.renumbered:
        if name in other_uses:
            raise InvalidArgumentError(
                f"the column {shown(name)} labels groups, so its numbers are replaced by codes from 0, but the formula "
                "also computes with it. Use a copy of the column for one of the two."
            )
    return columns


def _one_for_each_group(start: Mapping[str, Array], labels: Mapping[str, Sequence[str]]) -> dict[str, Array]:
    """A start that is a list is each group's row."""
    return {name: np.broadcast_to(start[name], (len(x), *start[name].shape)) for name, x in labels.items()}
