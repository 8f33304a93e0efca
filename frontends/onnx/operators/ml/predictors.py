"""Linear models and support vector regression, and how scores become probabilities and labels."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators.ml.features import as_rows, ml_operator
from tapewire.frontends.onnx.operators.node import Node, one_each
from tapewire.frontends.onnx.operators.registry import Learnt
from tapewire.wire.dtypes import INT64
from tapewire.wire.errors import InvalidArgumentError

PostTransform: TypeAlias = Literal["NONE", "SOFTMAX", "LOGISTIC", "PROBIT"]
_TRANSFORMS = {"SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid", "PROBIT": "Ndtri"}


def transformed(scores: Any, post_transform: str) -> Any:
    return scores if post_transform == "NONE" else op(_TRANSFORMS[post_transform], scores)


def classified(node: Node, scores: Any, labels: Sequence[int], post_transform: str) -> tuple[Any, Any]:
    """Each row's label, and its probabilities."""
    if scores.shape[1] != len(labels):
        raise InvalidArgumentError(f"it has {len(labels)} labels, but scores for {scores.shape[1]}.")
    return op("GatherV2", node.constant(labels, INT64), op("ArgMax", scores, axis=1)), transformed(
        scores, post_transform
    )


def _scores(node: Node, x: Any, coefficients: Any, intercepts: Any) -> Any:
    rows = as_rows(node, x)
    scores = op("MatMul", rows, node.constant(coefficients, rows.dtype).reshape(-1, rows.shape[1]), transpose_b=True)
    offsets = node.constant(intercepts, rows.dtype)
    return scores + offsets if offsets.size else scores


@ml_operator("LinearRegressor")
def _linear_regressor(
    x: Any,
    *,
    node: Node,
    targets: int,
    post_transform: PostTransform,
    coefficients: Learnt = (),
    intercepts: Learnt = (),
) -> Any:
    scores = _scores(node, x, coefficients, intercepts)
    if scores.shape[1] != targets:
        raise InvalidArgumentError(
            f"it has {targets} target(s), but with rows of {x.shape[-1]} its coefficients do not."
        )
    return transformed(scores, post_transform)


@ml_operator("LinearClassifier")
def _linear_classifier(
    x: Any,
    *,
    node: Node,
    post_transform: PostTransform,
    multi_class: int,
    coefficients: Learnt,
    intercepts: Learnt = (),
    classlabels_ints: Sequence[int] = (),
) -> tuple[Any, Any]:
    scores = _scores(node, x, coefficients, intercepts)
    if scores.shape[1] == 1 and len(classlabels_ints) == 2:
        scores = op("ConcatV2", -scores, scores, axis=1)
    return classified(node, scores, classlabels_ints, post_transform)


@ml_operator("SVMRegressor")
def _svm_regressor(
    x: Any,
    *,
    node: Node,
    kernel_type: Literal["LINEAR", "POLY", "RBF", "SIGMOID"],
    n_supports: int,
    one_class: int,
    post_transform: Literal["NONE"],
    coefficients: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    kernel_params: Sequence[float] = (0, 0, 0),
    rho: Sequence[float] = (0,),
) -> Any:
    features = as_rows(node, x)
    if n_supports:
        gamma, offset, degree = one_each(kernel_params, 3, "kernel_params")
        vectors = node.constant(support_vectors, features.dtype).reshape(n_supports, features.shape[1])
        if kernel_type == "RBF":
            features = op("Exp", op("Sum", op("SquaredDifference", features[:, None], vectors), axis=2) * -gamma)
        else:
            features = op("MatMul", features, vectors, transpose_b=True)
        if kernel_type in ("POLY", "SIGMOID"):
            inner = features * gamma + offset
            features = inner**degree if kernel_type == "POLY" else op("Tanh", inner)
    scores = features @ node.constant(coefficients, features.dtype)[:, None] + one_each(rho, 1, "rho")[0]
    return (scores > 0).astype(scores.dtype) * 2 - 1 if one_class else scores
