"""A scalar function's value together with its gradient for some arguments, as one traced call."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tapewire.client.dispatch.current import session_of
from tapewire.client.dispatch.session import Session
from tapewire.client.tape import Tape
from tapewire.client.tensor import Tensor
from tapewire.client.tracing.function import Function
from tapewire.client.trees import leaves_of, map_leaves, rebuild
from tapewire.client.values import as_array
from tapewire.client.variable import Assignable, Variable
from tapewire.client.warning import warn
from tapewire.executor.ops.record import OPS
from tapewire.wire.errors import InvalidArgumentError


class _VariableArgument(Assignable):
    """Stands for a variable in one argument's place, so that a gradient counts only the uses made through it.

    It is always the variable's last read. An update goes to the variable, and the trace then has it read again.
    """

    __slots__ = ("reads", "variable")

    def __init__(self, variable: Variable) -> None:
        self.variable = variable
        self.reads: list[Tensor] = [read := +variable]
        super().__init__(variable._session, read._builder, read.id, variable._spec, owned=False)
        self._key = read._key
        read._builder.on_write.append(self._read_again)

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        if not (OPS[name].updates and operands[0] is self):
            return super()._op(name, operands, attrs)
        if session_of([self]).state.get().builder is not self._builder:
            raise InvalidArgumentError(
                "value_and_grad: a variable that is being differentiated cannot be updated through its argument "
                "inside another trace; update it outside."
            )
        return super()._op(name, (self.variable, *operands[1:]), attrs)

    @property
    def trainable(self) -> bool:
        return self.variable.trainable

    def _read_again(self, written: Sequence[Tensor]) -> None:
        if any(x._key == self.variable._key for x in written):
            self.reads.append(read := +self.variable)
            self.id, self._key = read.id, read._key


def value_and_grad(session: Session, function: Callable[..., Any], argnums: int | Sequence[int]) -> Callable[..., Any]:
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    def both(*args: Any, **kwargs: Any) -> Any:
        def chosen(values: Sequence[Any]) -> Any:
            return values[argnums] if isinstance(argnums, int) else tuple(values[i] for i in positions)

        given = list(args)
        with Tape(session, [chosen(args)], persistent=False) as tape:
            for i in sorted({i % len(args) for i in positions}):
                given[i] = map_leaves(_as_argument, args[i])
            arguments = leaves_of(chosen(given))[0]
            value = function(*given, **kwargs)
        if not isinstance(value, Tensor) or value.shape:
            raise InvalidArgumentError(f"value_and_grad needs a function that returns one scalar, but got {value!r}.")
        sources, structure = leaves_of(chosen(args))
        passed = Counter(x._key for x in leaves_of((args, kwargs))[0] if isinstance(x, Variable))
        uses = tape._log.uses() + Counter([value._key])
        parts = [_parts(x, argument, passed, uses) for x, argument in zip(sources, arguments, strict=True)]
        gradients = tape.gradient(value, parts, unconnected="zero")
        return value, rebuild(structure, (functools.reduce(operator.add, terms) for terms in gradients))

    traced = Function(session, both)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        given, gives_tensors = list(args), session.tracing
        for i in positions:
            if not -len(args) <= i < len(args):
                raise InvalidArgumentError(f"argnums names argument {i}, but {len(args)} came by position.")
            leaves, structure = leaves_of(args[i])
            gives_tensors |= any(isinstance(x, Tensor) for x in leaves)
            given[i] = rebuild(structure, (x if isinstance(x, Tensor) else _as_floats(x) for x in leaves))
        results = traced(*given, **kwargs)
        if gives_tensors:
            return results
        leaves, structure = leaves_of(results)
        if session.records(leaves[0]):
            warn(
                "value_and_grad was given arrays, so it gives arrays, and no gradient will flow through them to the "
                "tape that is recording. Give it tensors to keep the gradient, or call it inside tape.paused()."
            )
        return session.read(leaves, None, lambda arrays: rebuild(structure, (array[()] for array in arrays)))

    return call


def _as_floats(value: Any) -> Any:
    array = as_array(value, None, copy=False)
    return array if array.dtype.kind in "fc" else array.astype(np.float64)


def _as_argument(source: Tensor) -> Tensor:
    """A variable is one object wherever it is used, so the argument in its place needs to be another."""
    if not isinstance(source, Variable):
        return source
    return +source if source.mirrored else _VariableArgument(source)


def _parts(source: Tensor, argument: Tensor, passed: Counter[int], uses: Counter[int]) -> list[Tensor]:
    """The tensors whose gradients add up to an argument's. The counts are by key."""
    reads = argument.reads if isinstance(argument, _VariableArgument) else [argument]
    if passed[source._key] != 1 or uses[source._key] <= len(reads):
        return reads
    if not any(uses[read._key] for read in reads):
        return [source]  # the function ignores the argument, which only says what variable is meant
    warn(
        "value_and_grad: the function uses a variable both as its argument and from outside, and the gradient counts "
        "only the argument. For the total, use the argument throughout, or take the gradient with a tape."
    )
    return reads
