"""Dropout. It draws random numbers, which formulas cannot, and so is not in the library."""

from tapewire.client.dispatch.current import session_of
from tapewire.client.tensor import Tensor
from tapewire.library.operands import number, real, select
from tapewire.wire.errors import InvalidArgumentError


def dropout(x: Tensor, rate: float, seed: int | None = None) -> Tensor:
    """x with each element zeroed at this rate, and the rest scaled up so that the mean stays.

    Each call draws afresh, in a traced function too, unless it has a `seed`. For inference, give the rate 0.
    """
    x = real(x)
    share = number(rate, "rate")
    if not 0 <= share < 1:
        raise InvalidArgumentError(f"dropout's rate must be at least 0 and under 1, but it is {share}.")
    if not share:
        return +x  # type: ignore[no-any-return]
    attrs = {"shape": x.shape, "dtype": "float32", "seed": seed, "parallel": bool(x._spec.shards)}
    draws = session_of([x]).issue("RandomUniform", (), attrs)
    kept: Tensor = select(draws >= share, x * (1 / (1 - share)), 0)
    return kept
