"""The syntax tree of a formula. Every node knows which piece of the text it came from."""

import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tapewire.executor.overhead import Footprint
from tapewire.wire.errors import InvalidArgumentError, TapewireError
from tapewire.wire.pauses import pause

CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
# Constants too, but not if the context or a file has a tensor of that name.
SYMBOLS = {"π": math.pi, "∞": math.inf}
# What documents hold in place of the Greek letter.
INCREMENT = "\N{INCREMENT}"

_LONGEST_QUOTE = 120


def normal(name: str) -> str:
    """Names that Python takes for the same, such as the micro sign and mu, have one normal form."""
    return name if name.isascii() else unicodedata.normalize("NFKC", name).replace(INCREMENT, "Δ")


class Span(NamedTuple):
    start: int
    end: int
    # Where an error points: at the operator, or the name of the function.
    at: int


@dataclass(frozen=True, eq=False, slots=True)
class SyntaxNode:
    span: Span
    # These are evaluated first, once each and in order.
    operands: Sequence["SyntaxNode"]

    @property
    def inner(self) -> Sequence["SyntaxNode"]:
        """Its other parts, which it evaluates as it sees fit, or assigns to."""
        return ()


Block: TypeAlias = Sequence[SyntaxNode]


@dataclass(frozen=True, eq=False, slots=True)
class Constant(SyntaxNode):
    """A number, a string, True, False, None or `...`."""

    value: Any


@dataclass(frozen=True, eq=False, slots=True)
class Name(SyntaxNode):
    name: str


@dataclass(frozen=True, eq=False, slots=True)
class Operation(SyntaxNode):
    """Of one operand, or two."""

    symbol: str


@dataclass(frozen=True, eq=False, slots=True)
class Compare(SyntaxNode):
    """A chain, as in `0 < x <= 1`."""

    symbols: Sequence[str]


@dataclass(frozen=True, eq=False, slots=True)
class Call(SyntaxNode):
    """Of a function by its name."""

    name: str
    # The names of its last operands.
    keywords: Sequence[str]


@dataclass(frozen=True, eq=False, slots=True)
class Apply(SyntaxNode):
    """A call of its first operand, as in `grad(f)(x)`."""

    keywords: Sequence[str]


@dataclass(frozen=True, eq=False, slots=True)
class Attribute(SyntaxNode):
    name: str


@dataclass(frozen=True, eq=False, slots=True)
class Elements(SyntaxNode):
    """A list, or a tuple."""

    kind: type[list[Any]] | type[tuple[Any, ...]]


@dataclass(frozen=True, eq=False, slots=True)
class Slice(SyntaxNode):
    """Its operands are the start and the end, and perhaps the step."""


@dataclass(frozen=True, eq=False, slots=True)
class Index(SyntaxNode):
    """The first operand, at the others."""

    has_comma: bool


@dataclass(frozen=True, eq=False, slots=True)
class Choice(SyntaxNode):
    """`a if c else b`, whose operand is c. In `c and a` and `c or b`, the side that is None is c itself."""

    then: SyntaxNode | None
    otherwise: SyntaxNode | None

    @property
    def inner(self) -> Block:
        return [side for side in (self.then, self.otherwise) if side is not None]


@dataclass(frozen=True, eq=False, slots=True)
class Function(SyntaxNode):
    """A `def` or a `lambda`. Its operands are the defaults of its last parameters."""

    name: str
    parameters: Sequence[str]
    body: Block

    @property
    def inner(self) -> Block:
        return self.body


class Clause(NamedTuple):
    """`for target in items if condition`, in a comprehension."""

    target: SyntaxNode
    items: SyntaxNode
    conditions: Sequence[SyntaxNode]


@dataclass(frozen=True, eq=False, slots=True)
class Comprehension(SyntaxNode):
    element: SyntaxNode
    clauses: Sequence[Clause]
    # Without square brackets. As in Python, `sum` then adds its elements to each other, and not all their entries.
    is_generator: bool

    @property
    def inner(self) -> Block:
        return [*(part for x in self.clauses for part in (x.items, x.target, *x.conditions)), self.element]


@dataclass(frozen=True, eq=False, slots=True)
class Assignment(SyntaxNode):
    """Of its operand to each target: a name, an index of one, or a tuple of targets."""

    targets: Sequence[SyntaxNode]
    # The operator of `+=` or its kin.
    symbol: str = ""

    @property
    def inner(self) -> Block:
        return self.targets

    @property
    def name(self) -> str:
        """That of its first target, if that is a plain name."""
        return self.targets[0].name if isinstance(self.targets[0], Name) else ""


@dataclass(frozen=True, eq=False, slots=True)
class If(SyntaxNode):
    """Its operand is the condition. An `elif` is an If that stands alone in `otherwise`."""

    then: Block
    otherwise: Block

    @property
    def inner(self) -> Block:
        return [*self.then, *self.otherwise]


@dataclass(frozen=True, eq=False, slots=True)
class Loop(SyntaxNode):
    """A `for`, whose operand gives the items for its target; or a `while`, which has no target, and a condition."""

    target: SyntaxNode | None
    body: Block

    @property
    def inner(self) -> Block:
        return self.body if self.target is None else [self.target, *self.body]


@dataclass(frozen=True, eq=False, slots=True)
class Jump(SyntaxNode):
    """`break`, `continue`, or `return` with its value."""

    word: str


def walk(roots: Iterable[SyntaxNode], inner: bool = True) -> Iterator[SyntaxNode]:
    """Each node after its parts, or after its operands only. It does not recurse, as a long sum is a deep tree."""
    pending = [(root, False) for root in roots][::-1]
    while pending:
        pause()
        node, opened = pending.pop()
        if opened or not (parts := [*node.operands, *node.inner] if inner else node.operands):
            yield node
        else:
            pending += [(node, True), *((part, False) for part in reversed(parts))]


@dataclass(frozen=True, eq=False)
class Program:
    """A whole formula: statements, then the expression that is its value."""

    text: str
    statements: Block
    footprint: Footprint

    def nodes(self) -> Iterator[SyntaxNode]:
        return walk(self.statements)

    def place(self, node: SyntaxNode) -> str:
        return place(self.text, node.span.at)

    def quote(self, node: SyntaxNode) -> str:
        piece = " ".join(self.text[node.span.start : node.span.end].split())
        half = _LONGEST_QUOTE // 2
        return f"`{piece}`" if len(piece) <= _LONGEST_QUOTE else f"`{piece[:half]} ... {piece[-half:]}`"

    def locate(self, node: SyntaxNode, error: TapewireError, quoted: bool = True) -> TapewireError:
        """The error, saying where it arose. One that does so already is left as it is."""
        if "column" in error.fields:
            return error
        return _located(self.text, node.span.at, error.within(self.quote(node)) if quoted else error)


def _line_and_column(text: str, at: int) -> tuple[int, int]:
    return text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)


def place(text: str, at: int) -> str:
    line, column = _line_and_column(text, at)
    return f"line {line}, column {column}" if "\n" in text else f"column {column}"


def _located(text: str, at: int, error: TapewireError) -> TapewireError:
    line, column = _line_and_column(text, at)
    return error.within(f"the formula, at {place(text, at)}").with_fields(line=line, column=column)


def syntax_error(text: str, at: int, why: str, hint: str | None = None) -> TapewireError:
    return _located(text, at, InvalidArgumentError(f"{why}{f'; {hint}' if hint else ''}."))


def with_remedy(error: TapewireError, remedy: str | None) -> TapewireError:
    if remedy is None:
        return error
    return type(error)(f"{error.detail.removesuffix('.')}; {remedy}.", status=error.status, **error.fields)
