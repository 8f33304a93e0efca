"""How an operator is declared: as a function, whose signature says all that is supported.

Its positional parameters are the inputs, and attributes come by name, with ONNX's defaults. So an attribute that a
later opset made an input is one parameter. A node that sets an attribute which is no parameter is refused, and so is
a value outside a `Literal`. A parameter `node` gets the `Node`. Several outputs are a tuple.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

from tapewire.frontends.onnx.operators.node import Node

F = TypeVar("F", bound=Callable[..., Any])

# An input that is not data, and so never a weight: a shape, an index or a statistic. Data is `Any`.
Fixed: TypeAlias = Annotated[Any, "fixed"]
# An exponent or a bound. It is data only in the files of an exporter that tells such a parameter from a plain number.
Setting: TypeAlias = Annotated[Any, "setting"]
# An attribute that is a list of a model's weights, or the tensor that has been made of it.
Learnt: TypeAlias = Annotated[Any, "learnt"]
# An attribute that is one of TensorProto's data types.
ElementType: TypeAlias = Annotated[int, "element type"]


def _literals(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for part in get_args(annotation) for value in _literals(part)]


class Operator:
    """A function that issues an operator's ops. It follows each revision from the opset `since` on."""

    def __init__(self, function: Callable[..., Any], since: int) -> None:
        self.since = since
        self._function = function
        parameters = inspect.signature(function).parameters
        self._takes_node = "node" in parameters
        self._inputs = [p.annotation for p in parameters.values() if p.kind is not p.KEYWORD_ONLY]
        self.attributes = {name: p.annotation for name, p in parameters.items()}
        self._choices = {name: _literals(annotation) for name, annotation in self.attributes.items()}

    def apply(self, node: Node, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
        results = self._function(*inputs, **attributes, **({"node": node} if self._takes_node else {}))
        return results if isinstance(results, tuple) else (results,)

    def is_data(self, position: int, with_settings: bool) -> bool:
        kind = self._inputs[min(position, len(self._inputs) - 1)] if self._inputs else Fixed
        return with_settings if kind is Setting else kind is not Fixed

    def choices(self, name: str) -> list[Any]:
        """Empty if the attribute may have any value."""
        return self._choices[name]

    def learns(self, name: str) -> bool:
        return self.attributes.get(name) is Learnt

    def takes_tensor(self, name: str) -> bool:
        """Whether a tensor attribute comes as a tensor of the host's, and not as an array."""
        return self.learns(name) or self.attributes[name] is Any

    def is_element_type(self, name: str) -> bool:
        return self.attributes[name] is ElementType


# By domain and name.
OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(*names: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names:
            if (domain, name) in OPERATORS:
                raise ValueError(f"the operator {name} is defined twice")
            OPERATORS[domain, name] = Operator(function, since)
        return function

    return register
