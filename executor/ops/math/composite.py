"""Ops whose value is a formula in other ops, but whose derivative needs a rule of its own.

The one formula gives such an op both its kernel and its native code. Nothing differentiates it, so a branch that is
not taken may be NaN.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.families import on_kernels
from tapewire.executor.ops.math.elementwise import elementwise
from tapewire.executor.ops.notation import Operand
from tapewire.executor.ops.record import BoundOp, Kernel, floats
from tapewire.executor.ops.spec import spec_of
from tapewire.wire.dtypes import FLOAT64, Array

# Takes the inputs in float64, and the attributes by name.
Definition: TypeAlias = Callable[..., Any]
DEFINITIONS: dict[str, Definition] = {}


class _Computed(Operand):
    """An array whose ops run at once."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array
        self._spec = spec_of(array)

    def _op(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        binding = bind(name, [x._spec if isinstance(x, _Computed) else x for x in operands], attrs)
        inputs = [x.array if isinstance(x, _Computed) else x for x in operands]
        for i, _, array in binding.constants:
            inputs[i] = array
        for i, cast in binding.casts:
            inputs[i] = cast.kernel(inputs[i])
        return _Computed(binding.bound.kernel(*inputs))


def computed(definition: Definition, *inputs: Array, **attrs: Any) -> Array:
    return definition(*(_Computed(np.asarray(x, FLOAT64)) for x in inputs), **attrs).array  # type: ignore[no-any-return]


def defined_by(name: str, definition: Definition) -> Callable[[BoundOp], Kernel]:
    DEFINITIONS[name] = definition
    return lambda bound: (
        lambda *inputs, out=None: np.asarray(computed(definition, *inputs, **bound.attrs), bound.outputs[0].dtype)
    )


@on_kernels
def composite_op(name: str, doc: str, inputs: str, kernel: Definition, **fields: Any) -> None:
    """An elementwise one."""
    elementwise(name, doc, inputs, make=defined_by(name, kernel), dtypes=floats, **fields)
