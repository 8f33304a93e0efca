"""Updates. Each kernel maps a variable's old value to its new one, in place when nothing else holds it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.arrays.building import filled
from tapewire.executor.ops.families import on_kernels
from tapewire.executor.ops.math.elementwise import elementwise, elementwise_op
from tapewire.executor.ops.record import (
    NO_TEMPORARIES,
    BoundOp,
    Kernel,
    Role,
    define,
    floats,
    numbers,
    per_element,
    with_attrs,
)
from tapewire.executor.ops.shapes import require_broadcast_to, require_rank, require_same_shapes
from tapewire.executor.ops.spec import Spec
from tapewire.executor.ops.tiles import TILE_ELEMENTS, tiles
from tapewire.wire.dtypes import Array


def _roles(variables: str, operands: str) -> dict[str, Role]:
    return dict.fromkeys(variables.split(), Role.VARIABLE) | dict.fromkeys(operands.split(), Role.OPERAND)


def _infer_assign(variable: Spec, value: Spec) -> Spec:
    require_broadcast_to("value", value.shape, variable.shape)
    return variable


def _infer_descent(variable: Spec, alpha: Spec, delta: Spec) -> Spec:
    require_rank("alpha", alpha, 0, 0)
    require_broadcast_to("delta", delta.shape, variable.shape)
    return variable


@on_kernels
def _optimizer(name: str, doc: str, variables: str, operands: str, kernel: Kernel, **fields: Any) -> None:
    """An op that updates variables of one shape from `grad`. Its other operands are scalars."""
    count = len(variables.split())

    def infer(*inputs: Spec, **_: Any) -> Sequence[Spec]:
        state, scalars = inputs[:count], dict(zip(operands.split(), inputs[count:], strict=True))
        require_same_shapes(state)
        require_broadcast_to("grad", scalars.pop("grad").shape, state[0].shape)
        for scalar_name, scalar in scalars.items():
            require_rank(scalar_name, scalar, 0, 0)
        return state

    def make(bound: BoundOp) -> Kernel:
        whole, state = with_attrs(kernel)(bound), bound.outputs[0]

        def in_tiles(*inputs: Array, out: Sequence[Any] = ()) -> Sequence[Array]:
            out = out or [np.empty(state.shape, state.dtype) for _ in range(count)]
            for tile in tiles(state.shape):
                blocks = (np.broadcast_to(x, state.shape)[tile] if x.ndim else x for x in inputs)
                whole(*blocks, out=[array[tile] for array in out])
            return out

        return in_tiles if state.size > TILE_ELEMENTS else whole

    fields |= {"dtypes": floats, "overwrites": tuple(range(count)), "elementwise": True, "multiple": True}
    define(name, doc, _roles(variables, operands), infer, make, temporaries=NO_TEMPORARIES, **fields)


@elementwise_op("ApplyGradientDescent", _roles("var", "alpha delta"), infer=_infer_descent, dtypes=floats)
def _descend(variable: Array, alpha: Array, delta: Array, out: Array | None = None) -> Any:
    """var -= alpha * delta."""
    return np.subtract(variable, alpha * delta, out=out)


@_optimizer("ApplyMomentum", "var accum", "lr grad momentum", attrs={"use_nesterov": attrs.FLAG}, cost=per_element(2))
def _momentum(*inputs: Array, use_nesterov: bool, out: Sequence[Any] = (None, None)) -> tuple[Any, Any]:
    """accum = accum * momentum + grad; var -= lr * accum."""
    var, accum, lr, grad, momentum = inputs
    accum = np.add(accum * momentum, grad, out=out[1])
    step = grad + accum * momentum if use_nesterov else accum
    return np.subtract(var, lr * step, out=out[0]), accum


@_optimizer("ApplyAdam", "var m v", "beta1_power beta2_power lr beta1 beta2 epsilon grad", cost=per_element(5))
def _adam(*inputs: Array, out: Sequence[Any] = (None, None, None)) -> tuple[Any, Any, Any]:
    """One step of Adam, which updates `var` and its moments `m` and `v`."""
    var, m, v, beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad = inputs
    rate = lr * np.sqrt(1 - beta2_power) / (1 - beta1_power)
    m = np.add(m, (grad - m) * (1 - beta1), out=out[1])
    v = np.add(v, (grad * grad - v) * (1 - beta2), out=out[2])
    return np.subtract(var, m * rate / (np.sqrt(v) + epsilon), out=out[0]), m, v


@_optimizer(
    "ApplyAdamW", "var m v", "beta1_power beta2_power lr beta1 beta2 epsilon weight_decay grad", cost=per_element(6)
)
def _adam_with_decay(*inputs: Array, out: Sequence[Any] = (None, None, None)) -> tuple[Any, Any, Any]:
    """var -= lr * weight_decay * var, and then ApplyAdam."""
    var, *others, weight_decay, grad = inputs
    lr = others[4]
    return _adam(var - lr * weight_decay * var, *others, grad, out=out)


_ASSIGNING = _roles("variable", "value")
_changing = functools.partial(elementwise, inputs=_ASSIGNING, infer=_infer_assign, dtypes=numbers)

define(
    "Assign",
    "Sets a variable to `value`, which broadcasts.",
    _ASSIGNING,
    _infer_assign,
    lambda bound: lambda _, value, out=None: filled(bound.outputs[0], value, out),
    cost=per_element(0.4),
    temporaries=NO_TEMPORARIES,
    overwrites=(0, 1),
    elementwise=True,
)
_changing("AssignAdd", "Adds `value` to a variable.", kernel=np.add)
_changing("AssignSub", "Subtracts `value` from a variable.", kernel=np.subtract)
