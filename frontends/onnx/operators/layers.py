"""Products, normalisation and quantisation."""

from typing import Any, Literal

from onnx import TensorProto

from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators.node import Node, lengthwise
from tapewire.frontends.onnx.operators.registry import ElementType, Fixed, operator
from tapewire.library.networks.layers import layer_norm
from tapewire.library.operands import along, as_dtype, axis_in, moved, positions, require_rank, select
from tapewire.wire.dtypes import DTYPES, FLOAT16, FLOAT32, FLOAT64, INT32
from tapewire.wire.errors import InvalidArgumentError, UnimplementedError
from tapewire.wire.pauses import paced

_INTEGER_RANGES = {"uint8": (0, 255), "int8": (-128, 127), "int16": (-32768, 32767)}


def precise(x: Any) -> Any:
    """The sums and squares of float16 would overflow."""
    return as_dtype(x, FLOAT32) if x.dtype == FLOAT16 else x


@operator("MatMul")
def _matmul(a: Any, b: Any) -> Any:
    return a @ b


@operator("Gemm")
def _gemm(a: Any, b: Any, c: Any = None, *, alpha: float, beta: float, transA: int, transB: int) -> Any:
    require_rank(a, "A", 1)
    require_rank(b, "B", 2, 2)
    if a.ndim == 2:
        product = op("MatMul", precise(a), precise(b), transpose_a=bool(transA), transpose_b=bool(transB))
    else:
        left = moved(a, -1, -2) if transA and a.ndim > 2 else a
        product = precise(left) @ precise(b.T if transB else b)
    product = product if alpha == 1 else product * alpha
    return as_dtype(product if c is None or not beta else product + (c if beta == 1 else c * beta), a.dtype)


@operator("Einsum")
def _einsum(*inputs: Any, equation: str) -> Any:
    return op("Einsum", *inputs, equation=equation.replace(" ", ""))


@operator("Det")
def _det(x: Any) -> Any:
    return as_dtype(op("MatrixDeterminant", precise(x)), x.dtype)


def _by_channel(vector: Any, x: Any) -> Any:
    require_rank(x, "the input", 2)
    return lengthwise(vector, 1, x.ndim)


@operator("BatchNormalization", since=7)
def _batch_normalization(
    x: Any,
    scale: Any,
    bias: Any,
    mean: Fixed,
    variance: Fixed,
    *,
    node: Node,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: Literal[1] = 1,
) -> tuple[Any, ...]:
    if node.outputs > 1 and not training_mode:
        raise UnimplementedError("BatchNormalization with more than one output is supported only with training_mode.")
    data, running = precise(x if x.ndim > 1 else x[:, None]), []
    if training_mode:
        axes, kept = [0, *range(2, data.ndim)], (mean, variance)
        mean = op("Mean", data, axis=axes)
        variance = op("Mean", op("Square", data - _by_channel(mean, data)), axis=axes)
        pairs = zip(kept, (mean, variance), strict=True)
        running = [as_dtype(old * momentum + new * (1 - momentum), old.dtype) for old, new in pairs]
    factor = scale * op("Rsqrt", precise(variance) + epsilon)
    y = as_dtype((data - _by_channel(mean, data)) * _by_channel(factor, data) + _by_channel(bias, data), x.dtype)
    return y if x.ndim > 1 else y[:, 0], *running


@operator("InstanceNormalization")
def _instance_normalization(x: Any, scale: Any, bias: Any, *, epsilon: float) -> Any:
    require_rank(x, "the input", 3)
    return layer_norm(x, _by_channel(scale, x), _by_channel(bias, x), list(range(2, x.ndim)), epsilon)


@operator("GroupNormalization")
def _group_normalization(
    x: Any, scale: Any, bias: Any, *, node: Node, epsilon: float, num_groups: int, stash_type: int = 1
) -> Any:
    """Before opset 21, the scale and the bias are for each group, and not for each channel."""
    require_rank(x, "the input", 2)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise InvalidArgumentError(f"{x.shape[1]} channels do not make {num_groups} groups.")
    groups = layer_norm(x.reshape(len(x), num_groups, x.size // max(len(x) * num_groups, 1)), epsilon=epsilon)
    y = groups if node.version < 21 else groups.reshape(x.shape)
    return (y * _by_channel(scale, y) + _by_channel(bias, y)).reshape(x.shape)


@operator("LayerNormalization")
def _layer_normalization(
    x: Any, scale: Any, bias: Any = None, *, node: Node, axis: int, epsilon: float, stash_type: ElementType
) -> tuple[Any, ...]:
    """Its defining function takes the variance as a difference of squares, which cancels."""
    axes = list(range(axis_in(x.ndim, axis), x.ndim))
    y = layer_norm(x, scale, bias, axes, epsilon)
    if node.outputs == 1:
        return (y,)
    mean = op("Mean", precise(x), axis=axes, keep_dims=True)
    variance = op("Mean", op("Square", precise(x) - mean), axis=axes, keep_dims=True)
    return y, *(as_dtype(found, node.dtype(stash_type)) for found in (mean, op("Rsqrt", variance + epsilon)))


def normalised(x: Any, norm: Any) -> Any:
    """Zeros stay zeros."""
    return as_dtype(x / select(norm == 0, 1, norm), x.dtype)


@operator("LpNormalization")
def _lp_normalization(x: Any, *, axis: int, p: Literal[1, 2]) -> Any:
    wide = precise(x)
    if p == 2:
        return normalised(x, op("EuclideanNorm", wide, axis=axis, keep_dims=True))
    wide = normalised(wide, op("StopGradient", op("Max", abs(wide), axis=axis, keep_dims=True)))  # so the sum is finite
    return as_dtype(normalised(wide, op("Sum", abs(wide), axis=axis, keep_dims=True)), x.dtype)


@operator("LRN")
def _local_response_normalization(x: Any, *, size: int, alpha: float, beta: float, bias: float) -> Any:
    require_rank(x, "the input", 2)
    if size < 1:
        raise InvalidArgumentError(f"size is {size}.")
    channels = x.shape[1]
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    squares = op("Pad", op("Square", precise(x)), paddings=[(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)])
    total = op("AddN", *(along(squares, 1, slice(at, at + channels)) for at in paced(range(before + after + 1))))
    return as_dtype(x / (total * (alpha / size) + bias) ** beta, x.dtype)


def _beside(x: Any, parameter: Any, axis: int, block_size: int) -> Any:
    """A scale or a zero point, for all of x, for each position along an axis, or for each block along it."""
    if parameter.size == 1 and not block_size:
        return parameter.reshape(())
    axis = axis_in(x.ndim, axis)
    if block_size:
        return op("GatherV2", parameter, positions(x, x.shape[axis]) // block_size, axis=axis)
    return lengthwise(parameter, axis, x.ndim)


def _saturated(x: Any, dtype: Any) -> Any:
    if dtype.name not in _INTEGER_RANGES:
        raise UnimplementedError(f"quantising to {dtype} is not supported.")
    return op("ClipByValue", x, *_INTEGER_RANGES[dtype.name]).astype(dtype)


@operator("QuantizeLinear")
def _quantize(
    x: Any,
    scale: Fixed,
    zero: Fixed = None,
    *,
    node: Node,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: ElementType = 0,
    precision: ElementType = 0,
    saturate: int = 1,
) -> Any:
    exact = node.dtype(precision) if precision else scale.dtype
    steps = precise(op("Round", as_dtype(x, exact) / as_dtype(_beside(x, scale, axis, block_size), exact)))
    if zero is not None:
        return _saturated(steps + _beside(x, zero, axis, block_size).astype(steps.dtype), zero.dtype)
    return _saturated(steps, node.dtype(output_dtype) if output_dtype else DTYPES["uint8"])


@operator("DequantizeLinear")
def _dequantize(
    x: Any,
    scale: Fixed,
    zero: Fixed = None,
    *,
    node: Node,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: ElementType = 0,
) -> Any:
    steps = as_dtype(x, wide := node.dtype(TensorProto.FLOAT))
    if zero is not None:
        steps = steps - _beside(x, zero, axis, block_size).astype(wide)
    return as_dtype(
        steps * _beside(x, scale, axis, block_size), node.dtype(output_dtype) if output_dtype else scale.dtype
    )


def centred(x: Any, zero: Any, axis: int) -> Any:
    """Quantised numbers less their zero point. In float64 their products are exact, and BLAS computes them."""
    if zero is None:
        return x.astype(FLOAT64)
    return x.astype(FLOAT64) - (zero if zero.ndim > 1 else _beside(x, zero, axis, 0)).astype(FLOAT64)


@operator("MatMulInteger")
def _matmul_integer(a: Any, b: Any, a_zero: Fixed = None, b_zero: Fixed = None) -> Any:
    return (centred(a, a_zero, -2) @ centred(b, b_zero, -1)).astype(INT32)


@operator("QLinearMatMul")
def _quantized_matmul(
    a: Any, a_scale: Fixed, a_zero: Fixed, b: Any, b_scale: Fixed, b_zero: Fixed, scale: Fixed, zero: Fixed
) -> Any:
    rows = a_scale if a_scale.ndim > 1 else _beside(a, a_scale, -2, 0)
    product = (centred(a, a_zero, -2) @ centred(b, b_zero, -1)) * (rows * b_scale / scale)
    return _saturated(op("Round", product) + zero.astype(FLOAT64), zero.dtype)
