"""The densities that consume the last axis of their variate, or of a parameter."""

import math
from typing import Any

import numpy as np

from tapewire.executor.ops.notation import op
from tapewire.library.densities.guards import HALF_LOG_TAU, Support, counts, only_if, positive
from tapewire.library.linalg.solving import transposed
from tapewire.library.operands import positions, reals, require_rank, select
from tapewire.library.registry import subject
from tapewire.library.shapes import diagonal
from tapewire.wire.dtypes import INT64
from tapewire.wire.errors import InvalidArgumentError

density = subject("Densities with vectors")

# How far the two triangles' correlations may differ. Rounding and finite differences stay well within it.
_ASYMMETRY = 0.01


@density
def dirichlet_lpdf(y: Any, alpha: Any) -> Any:
    """Dirichlet's log density of shares that sum to 1 along the last axis."""
    y, alpha = reals(y, alpha)
    require_rank(y, "y", 1)
    if alpha.shape[-1:] != y.shape[-1:]:
        alpha = op("BroadcastTo", alpha, shape=(*alpha.shape[:-1], y.shape[-1]))
    alpha, tolerance = positive(alpha), math.sqrt(np.finfo(y.dtype).eps)
    is_outside = op("Any", y < 0, axis=-1) | (abs(op("Sum", y, axis=-1) - 1) > tolerance)
    scale = op("Lgamma", op("Sum", alpha, axis=-1)) - op("Sum", op("Lgamma", alpha), axis=-1)
    powers = op("Xlogy", alpha - 1, select(is_outside[..., None], 1, y))
    return Support(is_outside, is_outside).limited(scale + op("Sum", powers, axis=-1))


def _require_fit(y: Any, matrix: Any, name: str) -> None:
    if y.ndim < 1 or matrix.shape[-2:] != y.shape[-1:] * 2:
        raise InvalidArgumentError(
            f"y - mu has the shape {list(y.shape)}, so {name} must be a square matrix as wide as its last axis, "
            f"but it has the shape {list(matrix.shape)}."
        )


def _from_factor(deviations: Any, factor: Any) -> Any:
    *batch, size = deviations.shape
    if factor.ndim == 2:  # one solve serves all
        whitened = op("MatrixTriangularSolve", factor, deviations.reshape(math.prod(batch), size).T)
        distance = op("Sum", op("Square", whitened), axis=0).reshape(batch)
    else:
        distance = op("Sum", op("Square", op("MatrixTriangularSolve", factor, deviations[..., None])), axis=[-2, -1])
    return distance * -0.5 - (op("Sum", op("Log", diagonal(factor, 0, -2, -1)), axis=-1) + size * HALF_LOG_TAU)


@density
def multi_normal_lpdf(y: Any, mu: Any, Sigma: Any) -> Any:
    """The multivariate normal log density, with a covariance that is symmetric and positive definite."""
    y, mu, Sigma = reals(y, mu, Sigma)
    deviations = y - mu
    _require_fit(deviations, Sigma, "Sigma")
    mirrored, scales = transposed(Sigma), op("Sqrt", diagonal(Sigma, 0, -2, -1))
    is_symmetric = abs(Sigma - mirrored) <= scales[..., None] * scales[..., None, :] * _ASYMMETRY
    return _from_factor(deviations, op("Cholesky", only_if(is_symmetric, (Sigma + mirrored) * 0.5)))


@density
def multi_normal_cholesky_lpdf(y: Any, mu: Any, L: Any) -> Any:
    """multi_normal_lpdf with the covariance L @ L.T. It reads L's lower triangle, whose diagonal must be positive."""
    y, mu, L = reals(y, mu, L)
    deviations = y - mu
    _require_fit(deviations, L, "L")
    return _from_factor(deviations, only_if(diagonal(L, 0, -2, -1)[..., None] > 0, L))


@density
def categorical_logit_lpmf(k: Any, beta: Any) -> Any:
    """The log probability of the class k, counted from 0, where softmax(beta) along the last axis gives the chances."""
    k, beta = reals(k, beta)
    require_rank(beta, "beta", 1)
    *batch, classes = beta.shape
    support, is_known = counts(k, classes - 1), ~op("IsNan", k)
    rows = (positions(beta, math.prod(batch)) * classes).reshape(batch)
    chosen = rows + select(is_known, support.inside, 0).astype(INT64)
    return support.limited(only_if(is_known, op("GatherV2", op("LogSoftmax", beta).reshape(-1), chosen)))
