"""Scales gradients down together, so that their direction stays."""

import functools
from typing import Any

from tapewire.client.dispatch.current import session_of
from tapewire.client.tensor import Tensor
from tapewire.client.trees import leaves_of, rebuild
from tapewire.executor.ops.notation import op
from tapewire.library.operands import as_dtype, select
from tapewire.wire.dtypes import FLOAT32, FLOAT64, real_dtype
from tapewire.wire.errors import InvalidArgumentError


def _widened(x: Tensor) -> Any:
    """In the very case that clipping is for, float16's norm would overflow and its scale underflow."""
    return x.astype(FLOAT32) if x.itemsize < 4 else x


def _norm(x: Tensor) -> Any:
    return as_dtype(op("EuclideanNorm", abs(x) if x._spec.is_complex else _widened(x)), FLOAT64)


def require_max_norm(max_norm: float) -> None:
    if not max_norm > 0:
        raise InvalidArgumentError(f"the norm to clip to must be above 0, but it is {max_norm}.")


def global_norm(tensors: Any) -> Tensor:
    """The root of the sum of all the squares, as float64, in a tuple, list or dict of tensors. None counts as 0."""
    leaves = leaves_of(tensors)[0]
    session = session_of(leaves)
    norms = [_norm(session.as_tensor(x)) for x in leaves] or [session.as_tensor(0.0)]
    return op("EuclideanNorm", op("Pack", *norms))  # type: ignore[no-any-return]


def clip_by_global_norm(tensors: Any, max_norm: float | Tensor) -> tuple[Any, Tensor]:
    """The tensors, scaled alike so that their `global_norm` is at most `max_norm`; and that norm as it was."""
    if not isinstance(max_norm, Tensor):
        require_max_norm(max_norm)
    leaves, structure = leaves_of(tensors)
    given = list(map(session_of(leaves).as_tensor, leaves))
    norm = global_norm(given or tensors)
    scale = select(norm <= max_norm, 1, max_norm / norm)
    scale_in = functools.cache(functools.partial(as_dtype, scale))

    def scaled(x: Tensor) -> Any:
        if not x._spec.is_float:
            return x * scale
        wide = _widened(x)
        return as_dtype(wide * scale_in(real_dtype(wide.dtype)), x.dtype)

    return rebuild(structure, map(scaled, given)), norm
