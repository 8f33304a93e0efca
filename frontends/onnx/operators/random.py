"""Random draws, and dropout. They come from the context's stream, so each call draws afresh."""

from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators.node import Node, number
from tapewire.frontends.onnx.operators.registry import ElementType, Fixed, operator
from tapewire.library.operands import select
from tapewire.wire.dtypes import BOOL, FLOAT32, FLOAT64, DType
from tapewire.wire.errors import InvalidArgumentError, UnimplementedError

# Dropout draws too, but only in training mode.
ALWAYS_DRAWING = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"}


def _drawn(node: Node, name: str, shape: Sequence[int], dtype: DType) -> Any:
    return op(name, node.draw(), shape=list(shape), dtype=dtype.name)


@operator("RandomNormal")
def _normal(*, node: Node, shape: Sequence[int], dtype: ElementType, mean: float, scale: float) -> Any:
    return _drawn(node, "RandomNormal", shape, node.dtype(dtype or TensorProto.FLOAT)) * scale + mean


@operator("RandomUniform")
def _uniform(*, node: Node, shape: Sequence[int], dtype: ElementType, low: float, high: float) -> Any:
    return _drawn(node, "RandomUniform", shape, node.dtype(dtype or TensorProto.FLOAT)) * (high - low) + low


@operator("RandomNormalLike")
def _normal_like(x: Fixed, *, node: Node, mean: float, scale: float, dtype: ElementType = 0) -> Any:
    return _drawn(node, "RandomNormal", x.shape, node.dtype(dtype) if dtype else x.dtype) * scale + mean


@operator("RandomUniformLike")
def _uniform_like(x: Fixed, *, node: Node, low: float, high: float, dtype: ElementType = 0) -> Any:
    return _drawn(node, "RandomUniform", x.shape, node.dtype(dtype) if dtype else x.dtype) * (high - low) + low


@operator("Bernoulli")
def _bernoulli(chance: Fixed, *, node: Node, dtype: ElementType = 0) -> Any:
    is_one = _drawn(node, "RandomUniform", chance.shape, FLOAT64) < chance
    return is_one.astype(node.dtype(dtype) if dtype else chance.dtype)


@operator("Dropout", since=7)
def _dropout(
    x: Any, ratio: Fixed = None, training_mode: Fixed = None, *, node: Node, seed: int | None = None
) -> tuple[Any, Any]:
    is_training = training_mode is not None and number(training_mode, "training_mode")
    if not is_training or not (share := 0.5 if ratio is None else number(ratio, "ratio")):
        return x, node.filled(x.shape, 1, BOOL if node.version >= 10 else x.dtype) if node.outputs > 1 else None
    if seed is not None:
        raise UnimplementedError("the attribute 'seed' of Dropout is not supported in training mode.")
    if not 0 < share < 1:
        raise InvalidArgumentError(f"ratio must be at least 0 and under 1, but it is {share}.")
    is_kept = _drawn(node, "RandomUniform", x.shape, FLOAT32) >= share
    return select(is_kept, x * (1 / (1 - share)), 0), is_kept
