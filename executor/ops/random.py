"""Random draws. Each is a pure function of a key, so a backward pass can repeat it exactly."""

import secrets
from typing import Any

import numpy as np

from tapewire.executor.ops import attrs
from tapewire.executor.ops.record import BoundOp, Kernel, Role, define, per_element
from tapewire.executor.ops.spec import Spec, spec
from tapewire.wire.dtypes import FLOAT16, FLOAT32, INT64, Array, DType, Shape
from tapewire.wire.errors import InvalidArgumentError

# The stream's seed, the number of the op or call in that stream, and the number of the draw in that call.
KEY = spec(INT64, [3])
NEXT_DRAW = {"value": [0, 0, 1], "dtype": "int64"}
_ODD_MULTIPLIER = 6364136223846793005
_ATTRS = {
    "shape": attrs.integers(0),
    "dtype": attrs.DTYPE.optional("float64"),
    "seed": attrs.integer().optional(),
    "parallel": attrs.FLAG.optional(),
}


class RandomStream:
    """Hands out the key for each random op or call that names no seed. A context owns one."""

    def __init__(self, seed: int | None = None, position: int = 0) -> None:
        self.seed = secrets.randbits(63) if seed is None else seed
        self.position = position

    def next_key(self) -> Array:
        self.position += 1
        return np.array([self.seed, self.position, 0], INT64)


def seeded_key(seed: int) -> Array:
    return np.array([seed, 0, 0], INT64)


def split_key(key: Any, count: int) -> Any:
    """From one key as a tensor, a row for each of `count` streams of their own. Their seeds wrap around."""
    numbers = key._op("Range", (), {"start": 1, "limit": count + 1, "dtype": "int64"})
    seeds = key[0] * _ODD_MULTIPLIER + key[2] * 2**32 + numbers
    return seeds.reshape(count, 1) * [1, 0, 0] + key * [0, 1, 0]


def _infer(key: Spec, shape: Shape, dtype: DType, **_: Any) -> Spec:
    if dtype.kind != "f":
        raise InvalidArgumentError(f"the attribute 'dtype' must be a real float dtype, but it is {dtype}.")
    return spec(dtype, shape)


def _cost(bound: BoundOp) -> float:
    return 15_000 + per_element(10)(bound)


def _temporaries(bound: BoundOp) -> float:
    return 12 * bound.outputs[0].size * (bound.outputs[0].dtype == FLOAT16)


def _drawing(name: str, what: str, method: str) -> None:
    """An op that draws with this method of NumPy's Generator."""

    def make(bound: BoundOp) -> Kernel:
        result = bound.outputs[0]

        def kernel(key: Array, out: Array | None = None) -> Any:
            seed, position, draw = key.view(np.uint64).tolist()
            bits = np.random.Philox(key=np.array([seed, position], np.uint64), counter=draw << 192)
            sample = getattr(np.random.Generator(bits), method)
            if result.dtype != FLOAT16:
                return sample(result.shape, result.dtype, out)
            wide = sample(result.shape, FLOAT32)
            # Rounding to the nearest float16 could reach 1.
            return (np.floor(wide * 2048) / 2048 if method == "random" else wide).astype(FLOAT16)

        return kernel

    doc = f"{what}, fixed by `seed` or from the context's stream. With `parallel`, on each replica."
    define(
        name,
        doc,
        {"key": Role.FREE},
        _infer,
        make,
        attrs=_ATTRS,
        cost=_cost,
        temporaries=_temporaries,
        draws=True,
        differentiable=False,
    )


_drawing("RandomUniform", "Uniform draws from [0, 1)", "random")
_drawing("RandomNormal", "Standard normal draws", "standard_normal")
