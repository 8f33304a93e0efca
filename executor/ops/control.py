"""The ops that run functions, as callers write them.

Their shapes depend on the functions they name, so these records only describe them. Tracing turns each
into one of the graph ops in `executor.ir.graph_ops`.
"""

from typing import Any, NoReturn

from tapewire.executor.ops import attrs
from tapewire.executor.ops.record import Role, define
from tapewire.wire.errors import InvalidArgumentError


def _needs_tracing(*_: Any, **__: Any) -> NoReturn:
    raise InvalidArgumentError("runs a function, so it has no shapes until that function is traced.")


def _control(name: str, doc: str, inputs: dict[str, Role], **op_attrs: attrs.Attr) -> str:
    return define(name, doc, inputs, _needs_tracing, _needs_tracing, attrs=op_attrs, multiple=True).name


CONTROL_OPS = frozenset(
    [
        _control("Call", "Calls a function.", {"*arguments": Role.FREE}, function=attrs.FUNCTION),
        _control(
            "If",
            "Calls `then` or `else` on the arguments. Their results must agree in dtype and shape.",
            {"condition": Role.CONDITION, "*arguments": Role.FREE},
            **{"then": attrs.FUNCTION, "else": attrs.FUNCTION},
        ),
        _control(
            "While",
            "Replaces the carries by `body` of them while `cond` holds. Fails at `max_iterations`.",
            {"*carries": Role.FREE},
            cond=attrs.FUNCTION,
            body=attrs.FUNCTION,
            max_iterations=attrs.integer(0).optional(1_000_000),
        ),
        _control(
            "Scan",
            "Runs `body` on the first `num_carry` inputs and each row of the others. It returns the next "
            "carries, then values to stack.",
            {"*inputs": Role.FREE},
            body=attrs.FUNCTION,
            num_carry=attrs.integer(0),
        ),
        _control(
            "Map",
            "Calls `function` on every slice of the inputs at once, and stacks the results on axis 0. `in_axes` has "
            "each input's axis to cut along (0 if absent), or null for one that all slices share.",
            {"*inputs": Role.FREE},
            function=attrs.FUNCTION,
            in_axes=attrs.BOUNDS.optional(),
        ),
    ]
)
