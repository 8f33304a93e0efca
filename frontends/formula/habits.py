"""Habits from other languages, and from paper, that parse here but mean something else."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tapewire.executor.ops.notation import Operand
from tapewire.frontends.formula import syntax
from tapewire.frontends.formula.syntax import Program, SyntaxNode

MOST_WARNINGS = 8
_ELEMENTWISE = {"max": "maximum", "min": "minimum"}
_ARROW = re.compile(r"\s*<-")


def warnings(program: Program) -> Iterator[str]:
    """For what the text alone shows."""
    whole = [*program.statements, *(s.operands[0] for s in program.statements if isinstance(s, syntax.Assignment))]
    statements, repeats, has_loop = set(whole), [], False
    for node in program.nodes():
        if is_extreme_of_two(node) and isinstance(node, syntax.Call):
            yield (
                f"{program.quote(node)}, at {program.place(node)}, reduces along an axis. Write "
                f"{_ELEMENTWISE[node.name]}(a, b) to compare two values, or axis= if an axis is meant."
            )
        elif isinstance(node, syntax.Compare) and isinstance(node.operands[0], syntax.Name):
            arrow = program.text[node.span.at : node.span.at + 3]
            if arrow.startswith("<-") and (node in statements or arrow[2:].isspace()):
                yield (
                    f"{program.quote(node)}, at {program.place(node)}, compares with a negative number. "
                    "Write = to assign, or `< -` to compare."
                )
        elif _looks_like_append(node):
            yield (
                f"{program.quote(node)}, at {program.place(node)}, adds to every element, and does not append. Write a "
                "comprehension, or start from zeros(n) and assign its parts."
            )
        elif isinstance(node, syntax.Loop):
            has_loop = True
        elif isinstance(node, syntax.Operation) and node.symbol == "*" and _is_list_of_one(node.operands[0]):
            repeats.append(node)
    for node in repeats if has_loop else ():
        yield (
            f"{program.quote(node)}, at {program.place(node)}, multiplies a list of one element. "
            "Write full(n, value) to repeat it."
        )
    yield from _broken_line(program)


def _is_list_of_one(node: SyntaxNode) -> bool:
    return isinstance(node, syntax.Elements) and len(node.operands) == 1


def _looks_like_append(node: SyntaxNode) -> bool:
    """`h += [v]`, `h = h + [v]` or `h = [v] + h`."""
    if not isinstance(node, syntax.Assignment):
        return False
    value = node.operands[0]
    if node.symbol or not isinstance(value, syntax.Operation):
        return node.symbol == "+" and _is_list_of_one(value)
    has_own_name = any(isinstance(x, syntax.Name) and x.name == node.name for x in value.operands)
    return value.symbol == "+" and has_own_name and any(map(_is_list_of_one, value.operands))


def is_extreme_of_two(node: SyntaxNode) -> bool:
    return isinstance(node, syntax.Call) and node.name in ("max", "min") and len(node.operands) - len(node.keywords) > 1


def _broken_line(program: Program) -> Iterator[str]:
    """`y = a` and then `+ b` on the next line are two statements."""
    *assignments, last = program.statements
    if not assignments or not isinstance(before := assignments[-1], syntax.Assignment):
        return
    used = {
        node.name for node in dataclasses.replace(program, statements=[last]).nodes() if isinstance(node, syntax.Name)
    }
    between = program.text[before.span.end : last.span.start]
    if program.text[last.span.start] in "+-\N{MINUS SIGN}" and before.name not in used and ";" not in between:
        yield (
            f"{program.quote(last)} is the whole value, and {before.name} is not used. To go on with the line before, "
            "put the expression in brackets."
        )


def column_beside_vector(program: Program, node: SyntaxNode, operands: Sequence[Any]) -> str | None:
    """A column from a file, less a vector, is a square of all their differences."""
    shapes = sorted(x.shape for x in operands if isinstance(x, Operand) and not x._spec.uneven)
    if not isinstance(node, syntax.Operation) or node.symbol not in "+-" or len(shapes) != 2:
        return None
    if len(shapes[0]) != 1 or shapes[1] != (*shapes[0], 1) or shapes[0][0] < 2:
        return None
    if re.search(r"None|reshape|keep_?dims|\.T\b|transpose", program.text):  # it makes axes on purpose
        return None
    return (
        f"{program.quote(node)}, at {program.place(node)}, pairs every row of a column {list(shapes[1])} with every "
        f"element of a vector {list(shapes[0])}. Write [:, 0] after the column to pair them one to one."
    )


def for_undefined(program: Program, node: syntax.Name, known: Collection[str]) -> str | None:
    if _ARROW.match(program.text, node.span.end):
        return "assign with =, as `<-` compares with a negative number"
    if node.name == "not":
        return "put what follows `not` in brackets"
    if node.name == "e":
        return "write exp(x) for e^x"
    if len(node.name) > 1 and set(node.name) <= {*known, "π"}:
        return f"write {'*'.join(node.name)} to multiply"
    return None


def for_failure(node: SyntaxNode) -> str | None:
    """A remedy to add when this node is refused."""
    if isinstance(node, syntax.Call) and is_extreme_of_two(node):
        return f"write {_ELEMENTWISE[node.name]}(a, b) to compare two values"
    if isinstance(node, syntax.Call) and node.name == "log" and len(node.operands) == 2:
        return "write log(x) / log(base)"
    if isinstance(node, syntax.Call) and node.name.endswith(("_lpdf", "_lpmf", "cdf")):
        has_bar = any(isinstance(x, syntax.Operation) and x.symbol == "|" for x in node.operands[:1])
        return "write a comma in the place of Stan's |" if has_bar else None
    if isinstance(node, syntax.Operation) and node.symbol in ("&", "|"):
        return "put each comparison in brackets, as in (x > 0) & (y > 0)"
    return None
