"""Operators that scale, fill in, encode and pick features."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from onnx import TensorProto

from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators.layers import normalised
from tapewire.frontends.onnx.operators.node import Node, one_each
from tapewire.frontends.onnx.operators.registry import Fixed, operator
from tapewire.library.operands import as_dtype, require_rank, select
from tapewire.wire.dtypes import INT64, Array
from tapewire.wire.errors import InvalidArgumentError

ml_operator = functools.partial(operator, domain="ai.onnx.ml")


def as_floats(node: Node, x: Any) -> Any:
    return x if x.dtype.kind == "f" else x.astype(node.dtype(TensorProto.FLOAT))


def as_rows(node: Node, x: Any) -> Any:
    """A vector is one row."""
    require_rank(x, "the input", 1, 2)
    return as_floats(node, x if x.ndim == 2 else x[None])


@ml_operator("Scaler")
def _scaler(x: Any, *, node: Node, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Any:
    x = as_floats(node, x)
    return (x - node.constant(offset, x.dtype)) * node.constant(scale, x.dtype)


@ml_operator("Normalizer")
def _normalizer(x: Any, *, node: Node, norm: Literal["MAX", "L1", "L2"]) -> Any:
    x, name = as_floats(node, x), {"MAX": "Max", "L1": "Sum", "L2": "EuclideanNorm"}[norm]
    return normalised(x, op(name, x if norm == "L2" else abs(x), axis=-1, keep_dims=True))


@ml_operator("Binarizer")
def _binarizer(x: Fixed, *, threshold: float) -> Any:
    return (x > threshold).astype(x.dtype)


@ml_operator("Imputer")
def _imputer(
    x: Any,
    *,
    node: Node,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Any:
    replaced = replaced_value_float if x.dtype.kind == "f" else replaced_value_int64
    imputed = node.constant(imputed_value_floats if x.dtype.kind == "f" else imputed_value_int64s, x.dtype)
    return select(op("IsNan", x) if math.isnan(replaced) else x == replaced, imputed, x)


@ml_operator("OneHotEncoder")
def _one_hot_encoder(x: Fixed, *, node: Node, zeros: int, cats_int64s: Sequence[int] = ()) -> Any:
    hot = as_dtype(x, INT64)[..., None] == node.constant(cats_int64s, INT64)
    if not zeros:
        hot = op("_Require", hot, op("Any", hot, axis=-1), x, message="{} is none of the categories.")
    return hot.astype(node.dtype(TensorProto.FLOAT))


@ml_operator("LabelEncoder", since=2)
def _label_encoder(
    x: Fixed,
    *,
    node: Node,
    default_float: float,
    default_int64: int,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    keys_tensor: Array | None = None,
    values_tensor: Array | None = None,
    default_tensor: Array | None = None,
) -> Any:
    """Of a key that is repeated, the last counts."""
    keys = node.constant(keys_floats or keys_int64s if keys_tensor is None else keys_tensor.ravel(), x.dtype)
    if values_tensor is None:
        values_tensor = np.array(
            values_floats or values_int64s, node.dtype(TensorProto.FLOAT) if values_floats else INT64
        )
    default = (
        (default_float if values_tensor.dtype.kind == "f" else default_int64)
        if default_tensor is None
        else default_tensor
    )
    if len(keys) != values_tensor.size:
        raise InvalidArgumentError(f"it has {len(keys)} keys, but {values_tensor.size} values.")
    table = node.constant(np.append(np.ravel(default)[:1], values_tensor), values_tensor.dtype)
    matches = (x[..., None] == keys) | (op("IsNan", x)[..., None] & op("IsNan", keys))
    numbered = select(matches, node.constant(np.arange(1, len(table)), INT64), 0)
    return op("GatherV2", table, op("Maximum", op("Max", numbered, axis=-1), 0))


@ml_operator("ArrayFeatureExtractor")
def _array_feature_extractor(x: Any, indices: Fixed) -> Any:
    """From a vector it gives one row, as runtimes do."""
    return (x[None] if x.ndim == 1 else x)[..., indices.reshape(-1)]


@ml_operator("FeatureVectorizer")
def _feature_vectorizer(*inputs: Any, node: Node, inputdimensions: Sequence[int] = ()) -> Any:
    """Each input is cut, or padded with zeros, to its width."""
    parts = []
    for x, width in zip(inputs, one_each(inputdimensions, len(inputs), "inputdimensions"), strict=True):
        rows = as_dtype(as_rows(node, x), node.dtype(TensorProto.FLOAT))[:, :width]
        parts.append(op("Pad", rows, paddings=[(0, 0), (0, width - rows.shape[1])]))
    return op("ConcatV2", *parts, axis=1)


@ml_operator("ZipMap")
def _zip_map(x: Any, *, classlabels_int64s: Sequence[int] = ()) -> Any:
    """It would make a map of each row. They stay a matrix, whose columns are in the order of the labels."""
    return x
