"""The grammar of statements and blocks. Indentation matters only after a line that opens a block."""

import itertools
import re
from collections.abc import Collection

from tapewire.frontends.formula import syntax
from tapewire.frontends.formula.parsing import hints
from tapewire.frontends.formula.parsing.cursor import LINE_ENDS
from tapewire.frontends.formula.parsing.expressions import WORDS, ExpressionParser
from tapewire.frontends.formula.parsing.tokens import Token
from tapewire.frontends.formula.syntax import Program, Span, SyntaxNode
from tapewire.wire.errors import InvalidArgumentError, shown
from tapewire.wire.pauses import pause

_ENDS = ("", ";", *LINE_ENDS)
_STATEMENTS = (syntax.Assignment, syntax.If, syntax.Loop, syntax.Jump)
_NOT_A_TAB = re.compile(r"[^\t]")


def parse(text: str, given: Collection[str], functions: Collection[str] = ()) -> Program:
    """In the tree, each name is spelled as it is `given`, or else as it first stands. `functions` are the context's."""
    try:
        return _Parser(text, given, functions).program()
    except RecursionError:
        raise InvalidArgumentError("the formula nests too deeply to parse; name its inner parts.") from None


class _Parser(ExpressionParser):
    # The words that make a jump here: `return` in a function, and the other two in a loop.
    _jumps: tuple[str, ...] = ()
    # Of the line that the parser is in, with every blank but a tab as a space.
    _indent = ""

    def program(self) -> Program:
        statements: list[SyntaxNode] = []
        self._skip_separators()
        while isinstance(statement := self._statement(), _STATEMENTS):
            statements.append(statement)
            separated = self._skip_separators() or self._at_line_start()
            if self.next.kind == "end":
                name = statement.name if isinstance(statement, syntax.Assignment) else ""
                hint = f"add `; {name[:64]}` for that of the last name"
                if not name or isinstance(statement.operands[0], syntax.Function):
                    hint = "put that on a last line, without indentation"
                self.refuse(self.next.start, "the formula must end with an expression, which is its value", hint)
            if not separated:
                self.unexpected("an operator, ';' or a new line")
        separated = self._skip_separators()
        if self.next.kind != "end":
            rule = "every statement but the last must be `name = ...`, or open a block"
            self.unexpected("an operator or the end of the formula", rule if separated else None)
        return Program(self.text, [*statements, statement], self.footprint)

    def _at_line_start(self) -> bool:
        return self.position == 0 or self.peek(-1).text in LINE_ENDS

    def _skip_separators(self) -> bool:
        start = self.position
        while self.next.text in (";", *LINE_ENDS):
            self.take()
        if self._at_line_start():
            blanks = self.text[self.peek(-1).end if self.position else 0 : self.next.start]
            self._indent = _NOT_A_TAB.sub(" ", blanks.lstrip("\ufeff"))
        return self.position > start

    def _statement(self) -> SyntaxNode:
        """Or an expression, if that is all there is."""
        word = self.next.text
        if word == "def" and self.peek(1).kind == "name" and self.peek(2).text == "(":
            return self._definition()
        if word in ("if", "for", "while") and self._opens_block():
            return self._if() if word == "if" else self._loop()
        if word in ("else", "elif") and self._opens_block():
            hint = "put it under its `if`, with the same indentation, and with only that block between them"
            self.refuse(self.next.start, f"this `{word}` has no `if`", hint)
        if self.at_binding():
            return self._assignment(self.next, [self._bound_name()])
        if word in self._jumps and self.peek(2).text != "=" and (word == "return" or self.peek(1).text in _ENDS):
            start = self.take()
            values = [self._values()] if word == "return" else []
            return syntax.Jump(self.span(start), values, word)
        start, first = self.next, self._values()
        if self.at_update():
            return self._update(start, first)
        if self.next.text != "=" or not isinstance(first, syntax.Elements | syntax.Index):
            return first
        self.check_target(first)
        return self._assignment(start, [first])

    def _values(self) -> SyntaxNode:
        return self.tuple_of(self.expression, (*_ENDS, "=", ":"))

    def _bound_name(self) -> SyntaxNode:
        token = self.take()
        if token.text in WORDS:
            self.refuse(token.start, f"{token.text} cannot be assigned to")
        return syntax.Name(self.span(token), (), token.text)

    def _assignment(self, start: Token, targets: list[SyntaxNode]) -> SyntaxNode:
        self.expect("=")
        while True:
            value = self._bound_name() if self.at_binding() else self._values()
            if self.next.text != "=" or not isinstance(value, syntax.Name | syntax.Elements | syntax.Index):
                break
            targets.append(value)
            self.take()
        for target in targets:
            self.check_target(target)
        return syntax.Assignment(self.span(start), [value], targets)

    def _update(self, start: Token, target: SyntaxNode) -> SyntaxNode:
        if isinstance(target, syntax.Elements):
            self.unexpected("'='", "update one name in each statement")
        self.check_target(target)
        operator, _, value = self.take(), self.take(), self._values()
        return syntax.Assignment(self.span(start, operator), [value], [target], operator.text)

    def _opens_block(self) -> bool:
        """Before a name or a number the word could be nothing else. Otherwise it takes a colon outside brackets."""
        if self.peek(1).text == "=":
            return False
        if self.peek(1).kind in ("name", "number"):
            return True
        depth = 0
        for token in map(self.peek, itertools.count(1)):
            pause()
            depth += (token.text in ("(", "[")) - (token.text in (")", "]"))
            if token.text in _ENDS or (token.text == ":" and not depth):
                break
        return token.text == ":"

    def _header(self, start: Token, is_list: bool = False) -> tuple[SyntaxNode, Span]:
        """The expression that ends a block's first line, and the span of that line."""
        self.colon_follows = True
        value = self._values() if is_list else self.expression()
        self.colon_follows = False
        return value, self.span(start)

    def _if(self) -> SyntaxNode:
        indent = self._indent
        condition, span = self._header(self.take())
        then, otherwise = self._block(self._jumps), []
        if self.next.text in ("elif", "else") and self._indent == indent and self._opens_block():
            if self.next.text == "elif":
                self.nest(1)
                otherwise = [self._if()]
                self.nest(-1)
            else:
                self.take()
                otherwise = self._block(self._jumps)
        return syntax.If(span, [condition], then, otherwise)

    def _loop(self) -> SyntaxNode:
        start = self.take()
        target = self.loop_target() if start.text == "for" else None
        value, span = self._header(start, is_list=target is not None)
        return syntax.Loop(span, [value], target, self._block((*self._jumps[:3], "break", "continue")))

    def _definition(self) -> SyntaxNode:
        start, name = self.take(), self._bound_name()
        assert isinstance(name, syntax.Name)
        self.define(name.name)
        opener = self.take()
        parameters, defaults = self.parameters(")")
        self.close(opener, ")")
        span = self.span(start)
        if self.accept("-"):  # the type of its result
            self.expect(">")
            self._header(start)
        function = syntax.Function(span, defaults, name.name, parameters, self._block(("return",)))
        return syntax.Assignment(span, [function], [name])

    def _block(self, jumps: tuple[str, ...]) -> list[SyntaxNode]:
        """From the colon to the first token of the line after the block."""
        self.expect(":")
        self.nest(1)
        outer, outer_jumps, self._jumps = self._indent, self._jumps, jumps
        if self.next.text not in ("", *LINE_ENDS):
            statements = self._line(may_open=False)
        else:
            self._skip_separators()
            own, statements = self._indent, []
            if not self._is_under(outer):
                self.refuse(self.next.start, "expected an indented line", "indent the lines that belong to the block")
            while self._is_under(outer):
                if self._indent != own:
                    self.refuse(self.next.start, "this line is not indented like the others of its block")
                statements += self._line(may_open=True)
        self._jumps = outer_jumps
        self.nest(-1)
        return statements

    def _is_under(self, outer: str) -> bool:
        if self.next.kind == "end" or outer.startswith(self._indent):
            return False
        if not self._indent.startswith(outer):
            self.refuse(self.next.start, "this line's indentation mixes tabs and spaces", "use only one of them")
        return True

    def _line(self, may_open: bool) -> list[SyntaxNode]:
        """The statements of one line of a block, with any block that it opens."""
        statements = []
        while True:
            start = self.next
            if (start.text == "pass" or start.kind == "string") and self.peek(1).text in _ENDS:
                self.take()
            elif not may_open and start.text in ("if", "for", "while", "def") and self._opens_block():
                self.refuse(start.start, "two blocks open on one line", "put this one on an indented line of its own")
            else:
                statements.append(self._in_block(start, self._statement()))
            if not self._at_line_start() and self.next.text not in _ENDS:
                self.unexpected("an operator, ';' or a new line")
            if not self.accept(";") or self.next.text in _ENDS:
                self._skip_separators()
                return statements

    def _in_block(self, start: Token, node: SyntaxNode) -> SyntaxNode:
        if not isinstance(node, _STATEMENTS) and self.next.text in _ENDS:
            hint = "assign it to a name; the formula's value goes on a last line, outside every block"
            if start.text in ("break", "continue"):
                hint = "it must stand in a loop"
            elif "return" in self._jumps:
                hint = "write `return` before a function's value"
            why = f"{shown(self.text[node.span.start : node.span.end])} does nothing in a block"
            self.refuse(start.start, why, hints.for_token(self.text, start.start) or hint)
        return node
