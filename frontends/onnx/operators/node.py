"""What an operator may ask of its node, and how it reads the values that decide shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire.executor.ops.notation import Operand, op
from tapewire.executor.ops.spec import Spec
from tapewire.executor.overhead import Footprint
from tapewire.frontends.formula.lowering.host import Body, Host
from tapewire.library.operands import as_dtype, axis_in
from tapewire.library.static import static
from tapewire.wire.dtypes import Array, DType
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, shown
from tapewire.wire.limits import FIXED


class Subgraph(NamedTuple):
    """A branch or a body. `run` issues its ops for some arguments, and gives its `outputs` values."""

    run: Callable[[Sequence[Any]], list[Any]]
    outputs: int


class Node(NamedTuple):
    """One use of an operator."""

    host: Host
    # The opset in which this revision of the operator came.
    version: int
    # How many outputs are wanted.
    outputs: int
    # What stands for one of TensorProto's data types.
    dtype: Callable[[int], DType]
    # A tensor's value, if the host has it at hand. None says nothing.
    folded: Callable[[Any], Array | None]
    # The next key of the random stream.
    draw: Callable[[], Any]

    def constant(self, value: Any, dtype: DType | None = None) -> Any:
        if isinstance(value, Operand):
            return value if dtype is None else as_dtype(value, dtype)
        return self.host.constant(np.array(value, dtype, order="C"))

    def filled(self, shape: Sequence[int], value: Any, dtype: DType) -> Any:
        return op("BroadcastTo", self.constant(value, dtype), shape=list(shape))

    def traced(self, specs: Sequence[Spec], function: Callable[..., Sequence[Any]]) -> Body:
        """A function of tensors with these specs, for the host to branch to or to repeat."""
        body = self.host.open(specs)
        with self.host.inside(body):
            body.results = list(function(*body.arguments))
        if not all(isinstance(x, Operand) for x in body.results):
            raise InvalidArgumentError("its body gives a sequence.")
        return body


def specs_of(tensors: Sequence[Any]) -> list[Spec]:
    if not all(isinstance(x, Operand) for x in tensors):
        raise InvalidArgumentError("it carries a sequence.")
    return [x._spec for x in tensors]


def numbers(value: Any, what: str) -> list[Any]:
    """An attribute or an input that decides a shape, as a flat list. One that is left out is empty."""
    if not isinstance(value, Operand):
        return [] if value is None else list(value) if isinstance(value, Sequence) else [value]
    if value.size > FIXED.max_op_outputs:
        raise InvalidArgumentError(f"{what} has {value.size} elements, which is past {FIXED.named('max_op_outputs')}.")
    return static(value, what).ravel().tolist() if value.size else []


def number(value: Any, what: str) -> Any:
    if len(found := numbers(value, what)) != 1:
        raise InvalidArgumentError(f"{what} must be one number, but it is {shown(found)}.")
    return found[0]


def axes_of(rank: int, value: Any) -> list[int]:
    """Counted from the front."""
    axes = [axis_in(rank, axis) for axis in numbers(value, "axes")]
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"an axis is named twice in {shown(axes)}.")
    return axes


def one_each(values: Sequence[Any], count: int, what: str) -> list[Any]:
    if len(values) != count:
        raise InvalidArgumentError(f"{what} must hold {count} number(s), but it is {shown(list(values))}.")
    return list(values)


def lengthwise(vector: Any, axis: int, rank: int) -> Any:
    """A vector that broadcasts along this axis of a tensor."""
    return vector.reshape(vector.size, *[1] * (rank - 1 - axis))


def require_table(entries: int, what: str) -> None:
    """For a constant that NumPy computes while the model is traced."""
    if entries > FIXED.max_onnx_table_entries:
        raise ResourceExhaustedError(f"{what} needs {entries} numbers, past {FIXED.named('max_onnx_table_entries')}.")
    Footprint().grow(48 * entries, what)
