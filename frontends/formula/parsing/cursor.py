"""The parser's place among a formula's tokens."""

from collections.abc import Collection
from typing import NoReturn

from tapewire.executor.overhead import Footprint
from tapewire.frontends.formula.parsing import hints
from tapewire.frontends.formula.parsing.tokens import Token, tokens
from tapewire.frontends.formula.syntax import CONSTANTS, SYMBOLS, Span, normal, place, syntax_error
from tapewire.library.functions import FUNCTIONS
from tapewire.wire.errors import shown
from tapewire.wire.limits import LIMITS
from tapewire.wire.pauses import pause

LINE_ENDS = ("\n", "\r")
# A token itself, and its share of the tree.
_TOKEN_BYTES, _NODE_BYTES = 120, 220


class Cursor:
    """Hands out the tokens in order, and knows the names that have a value so far."""

    def __init__(self, text: str, given: Collection[str]) -> None:
        self.text = text
        self.footprint, self._tokens = Footprint(len(text)), list[Token]()
        for token in tokens(text, given):
            self.footprint.grow(_TOKEN_BYTES, "the formula")
            self._tokens.append(token)
        self.position = 0
        self.known = set(given)
        self._spellings = {normal(name): name for name in (*CONSTANTS, *SYMBOLS, *given)}
        self._depth = 0

    @property
    def next(self) -> Token:
        return self._tokens[self.position]

    def peek(self, ahead: int) -> Token:
        return self._tokens[min(self.position + ahead, len(self._tokens) - 1)]

    def take(self) -> Token:
        pause()
        self.footprint.grow(_NODE_BYTES, "the formula")
        self.position += 1
        return self._tokens[self.position - 1]

    def accept(self, text: str) -> bool:
        found = self.next.text == text
        self.position += found
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.unexpected(repr(text))

    def close(self, opener: Token, closer: str) -> None:
        if not self.accept(closer):
            unclosed = f"the {opener.text!r} at {place(self.text, opener.start)} is never closed"
            self.unexpected(repr(closer), unclosed if self.next.kind == "end" else None)

    def span(self, first: Token, at: Token | None = None) -> Span:
        """From that token to the last one taken."""
        return Span(first.start, self.peek(-1).end, (at or first).start)

    def nest(self, levels: int) -> None:
        """Goes deeper, or with a negative number comes back."""
        self._depth += levels
        if self._depth > LIMITS.nesting + 1:
            self.refuse(self.next.start, f"it nests deeper than --max-nesting, which is {LIMITS.nesting}")

    def spelled(self, token: Token) -> str:
        """A name as it is given, or else as it first stands."""
        return token.text if token.text in self.known else self._spellings.setdefault(normal(token.text), token.text)

    def define(self, name: str) -> None:
        self.known.add(name)
        self._spellings[normal(name)] = name

    def refuse(self, at: int, why: str, hint: str | None = None) -> NoReturn:
        raise syntax_error(self.text, at, why, hint)

    def unexpected(self, wanted: str, hint: str | None = None) -> NoReturn:
        token, last = self.next, self.peek(-1)
        ends_value = last.kind in ("number", "name", "power") or last.text in (")", "]")
        if ends_value and wanted != "a name" and (token.kind in ("number", "name") or token.text in ("(", "√")):
            hint = hints.for_neighbours(last.text, token.text, last.text in FUNCTIONS and last.text not in self.known)
        found = "the formula ends" if token.kind == "end" else f"found {shown(self.text[token.start : token.end])}"
        self.refuse(token.start, f"expected {wanted}, but {found}", hints.for_token(self.text, token.start) or hint)
