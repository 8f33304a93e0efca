"""Cuts a formula into tokens, reading the signs that documents have in place of a keyboard's."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from tapewire.frontends.formula.parsing.hints import for_character
from tapewire.frontends.formula.syntax import INCREMENT, normal, syntax_error
from tapewire.wire.errors import shown
from tapewire.wire.pauses import pause

_SIGNS = {
    "-": "\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{FIGURE DASH}",
    "*": "\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}\N{BULLET OPERATOR}"
    "\N{ASTERISK OPERATOR}\N{INVISIBLE TIMES}",
    "/": "\N{DIVISION SIGN}\N{DIVISION SLASH}\N{FRACTION SLASH}",
    "<=": "≤⩽",
    ">=": "≥⩾",
    "!=": "≠",
    "√": "√",
}
_TYPED = {sign: typed for typed, signs in _SIGNS.items() for sign in signs}
_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_DIGITS = r"[0-9](?:_?[0-9])*"
_TOKEN = re.compile(
    rf"""(?P<space>(?:[^\S\r\n]|[\u200b\u2061\ufeff]|\\\r?\n|\#[^\r\n]*)+)
    |(?P<number>(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+\N{{MINUS SIGN}}]?{_DIGITS})?(?:[jJ](?!\w))?)
    |(?P<fraction>[¼-¾⅐-⅞])
    |(?P<power>[⁺⁻]?[{_RAISED}]+)
    |(?P<name>∞|[^\W\d]|{INCREMENT})
    |(?P<symbol>\*\*|//|[<>=!]=|\.\.\.|[-+*/%@^<>=&|~()\[\],:;.\r\n{"".join(_TYPED)}])""",
    re.VERBOSE,
)
# A prime after a value is no quote.
_STRING = re.compile(r"""(?<![\w)\].])(?:(\"{3}|'{3})[\s\S]*?\1|"[^"\\\r\n]*"|'[^'\\\r\n]*')""")
_WORD = re.compile(r"\w+")
_POWER = re.compile(f"[{_RAISED}]")
_ASSIGNED = re.compile(r"[^\S\r\n]*=(?!=)")


class Token(NamedTuple):
    kind: Literal["number", "power", "name", "string", "symbol", "end"]
    # As a keyboard would have it, but for a name or a string.
    text: str
    start: int
    end: int


def tokens(text: str, given: Collection[str]) -> Iterator[Token]:
    """`x²` is a power, unless that very name is `given`, or is assigned to."""
    at, brackets, names = 0, 0, set(given)
    while at < len(text):
        pause()
        match = _TOKEN.match(text, at) or _STRING.match(text, at)
        if match is None:
            why = f"the character {shown(text[at])} has no meaning in a formula"
            raise syntax_error(text, at, why, for_character(text, at))
        start, at, found = at, match.end(), match[0]
        match match.lastgroup:
            case "name":
                at = _end_of_name(text, start, names)
                yield Token("name", text[start:at], start, at)
            case None:
                yield Token("string", found, start, at)
            case "number":
                yield Token("number", found.replace("\N{MINUS SIGN}", "-"), start, at)
            case "fraction":
                yield Token("number", repr(unicodedata.numeric(found)), start, at)
            case "power":
                yield Token("power", normal(found).replace("\N{MINUS SIGN}", "-"), start, at)
            case "symbol" if not (brackets > 0 and found in "\r\n"):
                brackets += (found in "([") - (found in ")]")
                yield Token("symbol", _TYPED.get(found, found), start, at)
    yield Token("end", "", at, at)


def _end_of_name(text: str, start: int, names: set[str]) -> int:
    if text[start] == "∞":
        return start + 1
    end = start
    while end == start or (end < len(text) and _joins_a_name(text[end])):
        word = _WORD.match(text, end + 1)
        end = word.end() if word else end + 1
    power = _POWER.search(text, start, end)
    if power and _ASSIGNED.match(text, end):
        names.add(text[start:end])
    return power.start() if power and text[start:end] not in names else end


def _joins_a_name(character: str) -> bool:
    """Beside letters and digits, there are the marks that many scripts put on them."""
    return character == INCREMENT or (character not in _TYPED and f"_{character}".isidentifier())
