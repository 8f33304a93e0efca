"""Parses a formula into instructions for a stack machine. Nothing in it is ever executed as Python."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from tapewire.wire.errors import InvalidArgumentError, shown
from tapewire.wire.limits import LIMITS

_DIGITS = r"[0-9](?:_?[0-9])*"
_TOKEN = re.compile(
    rf"""(?P<space>(?:[^\S\r\n]|\\\r?\n|\#[^\r\n]*)+)
    |(?P<number>(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?{_DIGITS})?)
    |(?P<name>[^\W\d]\w*)
    |(?P<symbol>\*\*|//|[<>=!]=|\.\.\.|[-+*/%@^<>=&|~()\[\],:;.\r\n])""",
    re.VERBOSE,
)
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_PRECEDENCE = {
    **dict.fromkeys(_COMPARISONS, 1),
    "|": 2,
    "&": 3,
    "+": 4,
    "-": 4,
    "**": 7,
    "^": 7,
    **dict.fromkeys(("*", "/", "//", "%", "@"), 5),
}
_UNARY = 6
_WORDS = {"None": None, "True": True, "False": False, "...": ...}
_SEPARATORS = (";", "\n", "\r")


class Token(NamedTuple):
    kind: str
    text: str
    at: int


class Instruction(NamedTuple):
    """Takes `count` values off the stack and, unless it is a `store`, puts one back."""

    kind: str
    payload: Any
    count: int  # type: ignore[assignment]
    at: int


def place(text: str, at: int) -> str:
    line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
    return f"line {line}, column {column}" if "\n" in text else f"column {column}"


def parse_formula(text: str) -> list[Instruction]:
    try:
        return _Parser(text).formula()
    except RecursionError:
        raise InvalidArgumentError("the formula nests too deeply to parse; name its inner parts.") from None


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = self._tokenise()
        self._position = 0
        self._depth = 0
        self._code: list[Instruction] = []

    def formula(self) -> list[Instruction]:
        self._skip_separators()
        while self._next.kind == "name" and self._tokens[self._position + 1].text == "=":
            name = self._take()
            self._take()
            if name.text in _WORDS:
                self._refuse(name.at, f"{name.text} cannot be assigned to")
            self._expression()
            self._emit("store", name.text, 1, name)
            if self._next.kind == "end":
                self._refuse(self._next.at, "the formula must end with an expression, which is its value")
            if not self._skip_separators():
                self._unexpected("an operator, ';' or a new line")
        start = self._next
        count, comma = self._sequence(self._expression, ("", *_SEPARATORS))
        if not count:
            self._unexpected("an expression")
        if comma:
            self._emit("tuple", None, count, start)
        self._skip_separators()
        if self._next.kind != "end":
            self._unexpected("an operator or the end of the formula")
        return self._code

    def _tokenise(self) -> list[Token]:
        tokens, at, brackets = [], 0, 0
        while at < len(self._text):
            match = _TOKEN.match(self._text, at)
            if match is None:
                self._refuse(at, f"the character {shown(self._text[at])} has no meaning in a formula")
            brackets += (match[0] in "([") - (match[0] in ")]")
            if match.lastgroup != "space" and not (brackets > 0 and match[0] in "\r\n"):
                tokens.append(Token(match.lastgroup or "", match[0], at))
            at = match.end()
        return tokens + [Token("end", "", at)] * 2

    @property
    def _next(self) -> Token:
        return self._tokens[self._position]

    def _take(self) -> Token:
        self._position += 1
        return self._tokens[self._position - 1]

    def _accept(self, text: str) -> bool:
        found = self._next.text == text
        self._position += found
        return found

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            self._unexpected(repr(text))

    def _skip_separators(self) -> bool:
        start = self._position
        while self._next.text in _SEPARATORS:
            self._take()
        return self._position > start

    def _emit(self, kind: str, payload: Any, count: int, token: Token) -> None:
        self._code.append(Instruction(kind, payload, count, token.at))

    def _refuse(self, at: int, why: str) -> NoReturn:
        raise InvalidArgumentError(f"the formula, at {place(self._text, at)}: {why}.")

    def _unexpected(self, wanted: str) -> NoReturn:
        found = "the formula ends" if self._next.kind == "end" else f"found {shown(self._next.text)}"
        self._refuse(self._next.at, f"expected {wanted}, but {found}")

    def _sequence(self, item: Callable[[], None], closers: tuple[str, ...]) -> tuple[int, bool]:
        """Items split by commas: how many there were, and whether there was a comma."""
        count, comma = 0, False
        while self._next.text not in closers:
            item()
            count += 1
            if not self._accept(","):
                break
            comma = True
        return count, comma

    def _expression(self, least: int = 1, nested: bool = False) -> None:
        # An operand on the right of a left-associative operator is no deeper than that operator.
        deeper = least == 1 or nested
        self._depth += deeper
        if self._depth > LIMITS.nesting + 1:
            self._refuse(self._next.at, f"it nests deeper than --max-nesting, which is {LIMITS.nesting}")
        if self._next.text in ("-", "+", "~"):
            sign = self._take()
            self._expression(_UNARY, nested=True)
            self._emit("unary", sign.text, 1, sign)
        else:
            self._atom()
            self._trailers()
        while _PRECEDENCE.get(self._next.text, 0) >= least:
            first = self._next
            if first.text in _COMPARISONS:
                chain = []
                while self._next.text in _COMPARISONS:
                    chain.append(self._take().text)
                    self._expression(2)
                self._emit("compare", chain, len(chain) + 1, first)
            else:
                precedence = _PRECEDENCE[self._take().text]
                self._expression(_UNARY if precedence > _UNARY else precedence + 1, nested=precedence > _UNARY)
                self._emit("binary", first.text, 2, first)
        self._depth -= deeper

    def _atom(self) -> None:
        token = self._next
        if token.kind not in ("number", "name") and token.text not in ("(", "[", "..."):
            self._unexpected("a number, a name or '('")
        self._take()
        if token.kind == "number":
            number = float(token.text)
            if math.isinf(number):
                self._refuse(token.at, f"{shown(token.text)} is beyond float64")
            whole = token.text.replace("_", "").isdigit() and number < 2**53
            self._emit("value", int(number) if whole else number, 0, token)
        elif token.text in _WORDS:
            self._emit("value", _WORDS[token.text], 0, token)
        elif token.kind == "name" and self._accept("("):
            keywords: list[str] = []
            count, _ = self._sequence(lambda: self._argument(keywords), (")",))
            self._expect(")")
            self._emit("call", (token.text, keywords), count, token)
        elif token.kind == "name":
            self._emit("load", token.text, 0, token)
        else:
            closer = ")" if token.text == "(" else "]"
            count, comma = self._sequence(self._expression, (closer,))
            self._expect(closer)
            if closer == "]" or comma or not count:
                self._emit("list" if closer == "]" else "tuple", None, count, token)

    def _argument(self, keywords: list[str]) -> None:
        if self._next.kind == "name" and self._tokens[self._position + 1].text == "=":
            if self._next.text in keywords:
                self._refuse(self._next.at, f"the argument {shown(self._next.text)} is given twice")
            keywords.append(self._take().text)
            self._take()
        elif keywords:
            self._unexpected("name=value, as an argument before it has a name")
        self._expression()

    def _trailers(self) -> None:
        while self._next.text in ("[", "."):
            token = self._take()
            if token.text == ".":
                self._expect("T")
                self._emit("call", ("transpose", []), 1, token)
            else:
                count, comma = self._sequence(self._subscript, ("]",))
                if not count:
                    self._unexpected("an index")
                self._expect("]")
                self._emit("index", comma, count + 1, token)

    def _subscript(self) -> None:
        start, parts = self._next, 0
        while True:
            if self._next.text in (":", ",", "]") and (parts or self._next.text == ":"):
                self._emit("value", None, 0, start)
            else:
                self._expression()
            parts += 1
            if parts == 3 or not self._accept(":"):
                break
        if parts > 1:
            self._emit("slice", None, parts, start)
