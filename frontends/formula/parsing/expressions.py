"""The grammar of expressions, by precedence climbing."""

import math
from collections.abc import Callable, Collection

from tapewire.frontends.formula import syntax
from tapewire.frontends.formula.parsing.cursor import Cursor
from tapewire.frontends.formula.parsing.tokens import Token
from tapewire.frontends.formula.syntax import SyntaxNode
from tapewire.wire.errors import shown

WORDS = {"None": None, "True": True, "False": False, "...": ...}
ATTRIBUTES = ("T", "shape", "size", "ndim", "real", "imag")

_ANY, _OR, _AND, _NOT, _COMPARISON, _UNARY = 1, 2, 3, 4, 5, 10
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=", "is")
_PRECEDENCE = {
    "if": _ANY,
    "or": _OR,
    "and": _AND,
    **dict.fromkeys(_COMPARISONS, _COMPARISON),
    "|": 6,
    "&": 7,
    "+": 8,
    "-": 8,
    **dict.fromkeys(("*", "/", "//", "%", "@"), 9),
    "**": 11,
    "^": 11,
}
_INFIX_WORDS = ("if", "else", "for", "in", "is", "and", "or")
# After any other node, a bracket is a product without its `*`.
_MAY_BE_FUNCTIONS = (syntax.Call, syntax.Apply, syntax.Function, syntax.Index, syntax.Choice)


class ExpressionParser(Cursor):
    """A method for each rule of the grammar. Each takes the tokens of its piece, and gives that piece's node."""

    def __init__(self, text: str, given: Collection[str], functions: Collection[str]) -> None:
        super().__init__(text, given)
        self._functions = functions
        # In a subscript or a block's first line, `lambda:` is a name and a colon.
        self.colon_follows = False

    def sequence(self, item: Callable[[], SyntaxNode], closers: tuple[str, ...]) -> tuple[list[SyntaxNode], bool]:
        """Items split by commas, and whether there was a comma."""
        items, comma = [], False
        while self.next.text not in closers:
            items.append(item())
            if not self.accept(","):
                break
            comma = True
        return items, comma

    def tuple_of(self, item: Callable[[], SyntaxNode], closers: tuple[str, ...]) -> SyntaxNode:
        """One item, or a tuple without brackets."""
        start = self.next
        items, comma = self.sequence(item, closers)
        if not items:
            self.unexpected("an expression")
        return syntax.Elements(self.span(start), items, tuple) if comma else items[0]

    def expression(self, least: int = _ANY, nested: bool = False) -> SyntaxNode:
        # An operand on the right of a left-associative operator is no deeper than that operator.
        deeper, start = least == _ANY or nested, self.next
        self.nest(deeper)
        node: SyntaxNode
        if start.text in ("-", "+", "~", "√") or (least <= _NOT and self._at_not()):
            self.take()
            operands = [self.expression(_NOT if start.text == "not" else _UNARY, nested=True)]
            node = syntax.Operation(self.span(start), operands, start.text)
        elif self._at_lambda():
            node = self._lambda()
        else:
            node = self._trailers(start, self._atom())
        while _PRECEDENCE.get(self.next.text, 0) >= least and not self.at_update():
            node = self._infix(start, node)
        self.nest(-deeper)
        return node

    def at_update(self) -> bool:
        """At `+=` or one of its kin."""
        operator, equals = self.next, self.peek(1)
        return equals.text == "=" and equals.start == operator.end and _PRECEDENCE.get(operator.text, 0) > _COMPARISON

    def at_binding(self) -> bool:
        return self.next.kind == "name" and self.peek(1).text == "="

    def _at_not(self) -> bool:
        if self.next.text != "not":
            return False
        after = self.peek(1)
        if after.text == "(":
            return "not" not in self._functions
        return after.kind in ("number", "name") and after.text not in _INFIX_WORDS

    def _at_lambda(self) -> bool:
        if self.next.text != "lambda":
            return False
        if self.peek(1).text == ":":
            return not self.colon_follows
        return self.peek(1).kind == "name" and self.peek(2).text in (",", ":", "=")

    def _infix(self, start: Token, left: SyntaxNode) -> SyntaxNode:
        operator, operands = self.next, [left]
        if operator.text in _COMPARISONS:
            symbols = []
            while self.next.text in _COMPARISONS:
                symbol = self.take().text
                symbols.append("is not" if symbol == "is" and self.accept("not") else symbol)
                operands.append(self.expression(_COMPARISON + 1))
            return syntax.Compare(self.span(start, operator), operands, symbols)
        precedence = _PRECEDENCE[self.take().text]
        is_power = precedence > _UNARY
        right = self.expression(_UNARY if is_power else precedence + 1, nested=is_power)
        if operator.text == "if":
            self.expect("else")
            otherwise = self.expression()
            return syntax.Choice(self.span(start, operator), [right], left, otherwise)
        if operator.text in ("and", "or"):
            sides = (right, None) if operator.text == "and" else (None, right)
            return syntax.Choice(self.span(start, operator), operands, *sides)
        return syntax.Operation(self.span(start, operator), [left, right], operator.text)

    def _lambda(self) -> SyntaxNode:
        start = self.take()
        parameters, defaults = self.parameters(":")
        self.expect(":")
        value = self.expression()
        body = [syntax.Jump(value.span, [value], "return")]
        return syntax.Function(self.span(start), defaults, "the lambda", parameters, body)

    def parameters(self, closer: str) -> tuple[list[str], list[SyntaxNode]]:
        """Their names, and the defaults of the last ones."""
        names, defaults = dict[str, None](), list[SyntaxNode]()
        while self.next.text != closer:
            if self.next.kind != "name" or self.next.text in WORDS:
                self.unexpected("a name", "each parameter has a name of its own")
            token = self.take()
            if (name := self.spelled(token)) in names:
                self.refuse(token.start, f"the parameter {shown(name)} stands twice")
            names[name] = None
            if closer == ")" and self.accept(":"):
                self.expression()  # a type, which says nothing here
            if self.accept("="):
                defaults.append(self.expression())
            elif defaults:
                self.refuse(token.start, f"{shown(name)} has no default", "put it before the parameters that have one")
            if not self.accept(","):
                break
        return list(names), defaults

    def loop_target(self) -> SyntaxNode:
        """From after `for` to after `in`."""
        target = self.tuple_of(lambda: self.expression(_COMPARISON + 1), ())
        self.check_target(target, may_index=False)
        self.expect("in")
        return target

    def check_target(self, target: SyntaxNode, may_index: bool = True) -> None:
        while may_index and isinstance(target, syntax.Index) and not isinstance(target.operands[0], syntax.Elements):
            target = target.operands[0]
        if isinstance(target, syntax.Elements):
            for part in target.operands:
                self.check_target(part, may_index)
        elif isinstance(target, syntax.Name):
            self.define(target.name)
        else:
            piece = shown(self.text[target.span.start : target.span.end])
            self.refuse(target.span.start, f"{piece} cannot be assigned to", "write a name there")

    def _atom(self) -> SyntaxNode:
        token = self.next
        if token.kind not in ("number", "name", "string") and token.text not in ("(", "[", "..."):
            self.unexpected("a number, a name or '('")
        self.take()
        if token.kind == "number":
            return self._number(token)
        if token.kind == "string":
            return syntax.Constant(self.span(token), (), token.text.strip(token.text[0]))
        if token.text in WORDS:
            return syntax.Constant(self.span(token), (), WORDS[token.text])
        if token.kind == "name":
            if self.next.text != "(":
                return syntax.Name(self.span(token), (), self.spelled(token))
            arguments, keywords = self._arguments()
            name = token.text if token.text in self.known else syntax.normal(token.text)
            return syntax.Call(self.span(token), arguments, name, keywords)
        closer = ")" if token.text == "(" else "]"
        items, comma = self.sequence(self.expression, (closer,))
        if self.next.text == "for" and items and not comma:
            clauses = self._clauses()
            self.close(token, closer)
            return syntax.Comprehension(self.span(token), (), items[0], clauses, closer == ")")
        self.close(token, closer)
        if closer == ")" and len(items) == 1 and not comma:
            return items[0]
        return syntax.Elements(self.span(token), items, list if closer == "]" else tuple)

    def _clauses(self) -> list[syntax.Clause]:
        clauses = []
        while self.accept("for"):
            target, items, conditions = self.loop_target(), self.expression(_OR, nested=True), []
            while self.accept("if"):
                conditions.append(self.expression(_OR, nested=True))
            clauses.append(syntax.Clause(target, items, conditions))
        return clauses

    def _number(self, token: Token) -> SyntaxNode:
        number = float(token.text.rstrip("jJ"))
        if math.isinf(number):
            self.refuse(token.start, f"{shown(token.text)} is beyond float64")
        if token.text[-1] in "jJ":
            return syntax.Constant(self.span(token), (), complex(0, number))
        whole = token.text.lstrip("+-").replace("_", "").isdigit() and abs(number) < 2**53
        return syntax.Constant(self.span(token), (), int(number) if whole else number)

    def _arguments(self) -> tuple[list[SyntaxNode], list[str]]:
        opener, keywords = self.take(), list[str]()
        arguments, _ = self.sequence(lambda: self._argument(keywords), (")",))
        self.close(opener, ")")
        return arguments, keywords

    def _argument(self, keywords: list[str]) -> SyntaxNode:
        if self.at_binding():
            if self.next.text in keywords:
                self.refuse(self.next.start, f"the argument {shown(self.next.text)} is given twice")
            keywords.append(self.take().text)
            self.take()
        elif keywords:
            self.unexpected(
                "name=value, as an argument before it has a name", f"to compare, write {keywords[-1][:64]} == ..."
            )
        start, value = self.next, self.expression()
        if self.next.text != "for":
            return value
        clauses = self._clauses()
        return syntax.Comprehension(self.span(start), (), value, clauses, True)

    def _trailers(self, start: Token, node: SyntaxNode) -> SyntaxNode:
        while True:
            token = self.next
            if token.kind == "power":
                exponent = self._number(self.take())
                node = syntax.Operation(self.span(start, token), [node, exponent], "^")
            elif token.text == "(" and isinstance(node, _MAY_BE_FUNCTIONS):
                arguments, keywords = self._arguments()
                node = syntax.Apply(self.span(start, token), [node, *arguments], keywords)
            elif self.accept("."):
                if self.next.text not in ATTRIBUTES:
                    self.unexpected("'T', 'shape', 'size' or 'ndim'")
                name = self.take().text
                node = syntax.Attribute(self.span(start, token), [node], name)
            elif self.accept("["):
                outer, self.colon_follows = self.colon_follows, True
                items, comma = self.sequence(self._subscript, ("]",))
                if not items:
                    self.unexpected("an index")
                self.colon_follows = outer
                self.close(token, "]")
                node = syntax.Index(self.span(start, token), [node, *items], comma)
            else:
                return node

    def _subscript(self) -> SyntaxNode:
        start, parts = self.next, list[SyntaxNode]()
        while True:
            if self.next.text in (":", ",", "]") and (parts or self.next.text == ":"):
                parts.append(syntax.Constant(self.span(start), (), None))
            else:
                parts.append(self.expression())
            if len(parts) == 3 or not self.accept(":"):
                return syntax.Slice(self.span(start), parts) if len(parts) > 1 else parts[0]
