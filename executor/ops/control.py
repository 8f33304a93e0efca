"""The ops that run functions, as callers write them.

Their shapes depend on the functions they name, so these records only describe them. Tracing turns each
into one of the graph ops in `executor.ir.graph_ops`.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec

from tapewire.executor.ops import attrs
from tapewire.executor.ops.parallel import require_readable
from tapewire.executor.ops.record import Role, define
from tapewire.executor.ops.spec import Spec
from tapewire.wire.commands import Param
from tapewire.wire.dtypes import FLOAT32, FLOAT64, DType, Shape
from tapewire.wire.errors import InvalidArgumentError, shown

_BY_PARTS = "stack the real and the imaginary parts of what is complex"


def _needs_tracing(*_: Any, **__: Any) -> NoReturn:
    raise InvalidArgumentError("runs a function, so it has no shapes until that function is traced.")


def _control(name: str, doc: str, inputs: dict[str, Role], **op_attrs: attrs.Attr) -> str:
    return define(name, doc, inputs, _needs_tracing, _needs_tracing, attrs=op_attrs, multiple=True).name


def _solver(name: str, doc: str, inputs: str, **op_attrs: attrs.Attr) -> str:
    doc = f"{doc} The inputs are {inputs}, then any further arguments of `function`."
    return _control(name, doc, {"*inputs": Role.FREE}, function=attrs.FUNCTION, **op_attrs)


def solver_dtype(*starts: Spec) -> DType:
    """What a solver computes in."""
    require_readable("a solver's argument", *starts)
    if any(x.is_complex for x in starts):
        raise InvalidArgumentError(f"ode, root, minimize and integrate start from real numbers; {_BY_PARTS}.")
    return FLOAT32 if all(x.is_float and x.dtype.itemsize <= 4 for x in starts) else FLOAT64


def solver_result(name: str, results: Sequence[Spec], wanted: Shape | None) -> Shape:
    """The shape that a solver takes its function's results to have. Several stand for a list, and one for a scalar."""
    if any(x.is_complex for x in results):
        raise InvalidArgumentError(f"{name}: its function must give real numbers; {_BY_PARTS}.")
    shapes = {x.shape for x in results}
    if len(shapes) == 1:
        found = (*[len(results)] * (len(results) > 1), *results[0].shape)
        if wanted is None or found == wanted or {found, wanted} == {(), (1,)}:
            return found if wanted is None else wanted
    given = " and ".join(str(list(x.shape)) for x in results) or "nothing"
    what = "one tensor" if wanted is None else f"shape {list(wanted)}" if wanted else "a scalar"
    raise InvalidArgumentError(f"{name}: its function must give {what}, but it gives {given}.")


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
        _solver(
            "Ode",
            "Solves y' = function(t, y) from y0 at the first time, and gives a row for each time.",
            "y0 and the times",
            rtol=attrs.NUMBER.optional(1e-8),
            atol=attrs.NUMBER.optional(1e-10),
            stiff=attrs.FLAG,
        ),
        _solver("Root", "The x near x0 where function(x) = 0.", "x0"),
        _solver("Minimize", "The x near x0 where the scalar function(x) is least.", "x0"),
        _solver("Integrate", "The integral of `function` between two limits, which may be infinite.", "the limits"),
    ]
)


def check_arguments(params: Sequence[Param], specs: Sequence[Spec]) -> None:
    """Refuses a call whose arguments are not as the function declares them."""
    if len(specs) != len(params):
        raise InvalidArgumentError(
            f"takes {len(params)} input(s) {shown([param.name for param in params])}, but {len(specs)} came."
        )
    pairs = zip(params, specs, strict=True)
    for param, given in ((param, shard) for param, x in pairs for shard in x.shards or [x]):
        if param.dtype not in (None, given.dtype_name):
            raise InvalidArgumentError(f"{param.name!r} is declared {param.dtype}, but {given.dtype} came.")
        sizes = param.shape
        if sizes is not None and (
            len(sizes) != given.rank or any(n not in (None, m) for n, m in zip(sizes, given.shape, strict=True))
        ):
            declared = msgspec.json.encode(sizes[:40]).decode().replace(",", ", ")
            raise InvalidArgumentError(
                f"{param.name!r} is declared with shape {declared}, but {list(given.shape)} came."
            )
