"""The densities of one real variate."""

import math
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.library.densities.guards import (
    HALF_LOG_TAU,
    Support,
    degrees_of_freedom,
    only_if,
    positive,
    positive_axis,
)
from tapewire.library.elementary import lbeta
from tapewire.library.operands import reals, select
from tapewire.library.registry import subject

density = subject("Densities")


def _standardised(y: Any, mu: Any, sigma: Any) -> tuple[Any, Any]:
    """(y - mu) / sigma, and log(sigma)."""
    y, mu, sigma = reals(y, mu, sigma)
    sigma = positive(sigma)
    return (y - mu) / sigma, op("Log", sigma)


def _log1p_square(z: Any) -> Any:
    """log(1 + z^2), also where the square would overflow."""
    size = abs(z)
    is_huge = size > (1e50 if z.dtype.itemsize == 8 else 1e4)
    # The scale is a constant, so it cancels in every derivative.
    scale = op("StopGradient", select(is_huge & (size < math.inf), size, 1))
    square = op("Square", z / scale)
    return op("Log1p", select(is_huge, square - 1, square)) + op("Log", scale) * 2


@density
def normal_lpdf(y: Any, mu: Any, sigma: Any) -> Any:
    """The normal log density, with the mean mu and the standard deviation sigma."""
    z, log_sigma = _standardised(y, mu, sigma)
    return op("Square", z) * -0.5 - (log_sigma + HALF_LOG_TAU)


@density
def lognormal_lpdf(y: Any, mu: Any, sigma: Any) -> Any:
    """The log density of a y whose logarithm is normal(mu, sigma)."""
    y, mu, sigma = reals(y, mu, sigma)
    support = positive_axis(y, closed=False)
    log_y = op("Log", support.inside)
    return support.limited(normal_lpdf(log_y, mu, sigma) - log_y)


@density
def student_t_lpdf(y: Any, nu: Any, mu: Any, sigma: Any) -> Any:
    """Student's log density, with nu degrees of freedom, the location mu and the scale sigma."""
    y, nu, mu, sigma = reals(y, nu, mu, sigma)
    nu = degrees_of_freedom(nu)
    z, log_width = _standardised(y, mu, sigma * op("Sqrt", nu))
    scale = op("LogRisingFactorial", nu * 0.5, 0.5) - 0.5 * math.log(math.pi) - log_width
    return scale - (nu + 1) * 0.5 * _log1p_square(z)


@density
def cauchy_lpdf(y: Any, mu: Any, sigma: Any) -> Any:
    """Cauchy's log density, with the location mu and the scale sigma."""
    z, log_sigma = _standardised(y, mu, sigma)
    return -(log_sigma + math.log(math.pi)) - _log1p_square(z)


@density
def logistic_lpdf(y: Any, mu: Any, sigma: Any) -> Any:
    """The logistic log density, with the location mu and the scale sigma."""
    z, log_sigma = _standardised(y, mu, sigma)
    falling = select(z > 0, -z, z)  # unlike abs, it keeps the curvature at 0
    return falling - op("Softplus", falling) * 2 - log_sigma


@density
def double_exponential_lpdf(y: Any, mu: Any, sigma: Any) -> Any:
    """Laplace's log density, with the location mu and the scale sigma."""
    z, log_sigma = _standardised(y, mu, sigma)
    return -(log_sigma + math.log(2)) - abs(z)


@density
def exponential_lpdf(y: Any, beta: Any) -> Any:
    """The exponential log density, with the rate beta."""
    y, beta = reals(y, beta)
    beta, support = positive(beta), positive_axis(y, closed=True)
    return support.limited(op("Log", beta) - beta * support.inside)


@density
def gamma_lpdf(y: Any, alpha: Any, beta: Any) -> Any:
    """The gamma log density, with the shape alpha and the rate beta."""
    y, alpha, beta = reals(y, alpha, beta)
    alpha, beta, support = positive(alpha), positive(beta), positive_axis(y, closed=True)
    scale = alpha * op("Log", beta) - op("Lgamma", alpha)
    return support.limited(scale + op("Xlogy", alpha - 1, support.inside) - beta * support.inside)


@density
def inv_gamma_lpdf(y: Any, alpha: Any, beta: Any) -> Any:
    """The inverse gamma log density, with the shape alpha and the scale beta."""
    y, alpha, beta = reals(y, alpha, beta)
    alpha, beta, support = positive(alpha), positive(beta), positive_axis(y, closed=False)
    scale = alpha * op("Log", beta) - op("Lgamma", alpha)
    return support.limited(scale - (alpha + 1) * op("Log", support.inside) - beta / support.inside)


@density
def beta_lpdf(y: Any, alpha: Any, beta: Any) -> Any:
    """The beta log density, with the shapes alpha and beta."""
    y, alpha, beta = reals(y, alpha, beta)
    alpha, beta, support = positive(alpha), positive(beta), Support(y, (y < 0) | (y > 1), 0.5)
    powers = op("Xlogy", alpha - 1, support.inside) + op("Xlog1py", beta - 1, -support.inside)
    return support.limited(powers - lbeta(alpha, beta))


@density
def weibull_lpdf(y: Any, alpha: Any, sigma: Any) -> Any:
    """Weibull's log density, with the shape alpha and the scale sigma."""
    y, alpha, sigma = reals(y, alpha, sigma)
    alpha, sigma, support = positive(alpha), positive(sigma), positive_axis(y, closed=True)
    scale = op("Log", alpha) - alpha * op("Log", sigma)
    return support.limited(scale + op("Xlogy", alpha - 1, support.inside) - (support.inside / sigma) ** alpha)


@density
def uniform_lpdf(y: Any, alpha: Any, beta: Any) -> Any:
    """The uniform log density, from alpha to beta."""
    y, alpha, beta = reals(y, alpha, beta)
    height = -op("Log", positive(beta - alpha))
    return Support(y, (y < alpha) | (y > beta)).limited(only_if(~op("IsNan", y), height))
