"""Scales gradients down together, so that their direction stays."""

from typing import Any

from tapewire.client.dispatch.current import session_of
from tapewire.client.tensor import Tensor
from tapewire.client.trees import leaves_of, rebuild
from tapewire.executor.ops.notation import op
from tapewire.library.operands import as_dtype, select
from tapewire.wire.dtypes import FLOAT32, FLOAT64, real_dtype
from tapewire.wire.errors import InvalidArgumentError


def _norm(x: Tensor) -> Any:
    # float16 would overflow in the very case that clipping is for.
    x = abs(x) if x._spec.is_complex else x
    return as_dtype(op("EuclideanNorm", x.astype(FLOAT32) if x.itemsize < 4 else x), FLOAT64)


def global_norm(tensors: Any) -> Tensor:
    """The root of the sum of all the squares, as float64, in a tuple, list or dict of tensors. None counts as 0."""
    leaves = leaves_of(tensors)[0]
    session = session_of(leaves)
    norms = [_norm(session.as_tensor(x)) for x in leaves] or [session.as_tensor(0.0)]
    return op("EuclideanNorm", op("Pack", *norms))  # type: ignore[no-any-return]


def clip_by_global_norm(tensors: Any, max_norm: float | Tensor) -> tuple[Any, Tensor]:
    """The tensors, scaled alike so that their `global_norm` is at most `max_norm`; and that norm as it was."""
    if not isinstance(max_norm, Tensor) and not max_norm > 0:
        raise InvalidArgumentError(f"the norm to clip to must be above 0, but it is {max_norm}.")
    leaves, structure = leaves_of(tensors)
    given = list(map(session_of(leaves).as_tensor, leaves))
    norm = global_norm(given or tensors)
    scale = select(norm <= max_norm, 1, max_norm / norm)
    scales = {
        dtype: as_dtype(scale, real_dtype(dtype)) for dtype in dict.fromkeys(x.dtype for x in given if x._spec.is_float)
    }
    return rebuild(structure, (x * scales.get(x.dtype, scale) for x in given)), norm
