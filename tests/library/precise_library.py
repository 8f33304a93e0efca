"""Each elementwise function and density as its textbook formula in mpmath, with points to try it at."""

import functools
from typing import NamedTuple

import mpmath as mp
from mpmath import exp, log, loggamma, pi


class Row(NamedTuple):
    reference: object
    points: list
    # How many leading arguments are counts, which have no derivative.
    fixed: int = 0


def lbeta(a, b):
    return loggamma(a) + loggamma(b) - loggamma(a + b)


def lchoose(n, k):
    return loggamma(n + 1) - loggamma(k + 1) - loggamma(n - k + 1)


def sigmoid(x):
    return 1 / (1 + exp(-x))


def ndtri(p):
    start = mp.sqrt(-2 * log(p)) * -0.95 if p < 0.01 else 0
    return mp.findroot(lambda x: log(mp.ncdf(x) / p), start)


def lower_gamma(a, x):
    return exp(a * log(x) - x - loggamma(a + 1)) * mp.hyp1f1(1, a + 1, x)


def upper_gamma(a, x):
    return 1 - lower_gamma(a, x) if x < a + 40 else exp(a * log(x) - x - loggamma(a)) * mp.hyperu(1, a + 1, x)


def betainc(a, b, x):
    if x > (a + 1) / (a + b + 2):
        return 1 - betainc(b, a, 1 - x)
    return exp(a * log(x) + b * mp.log1p(-x) - lbeta(a, b)) / a * mp.hyp2f1(a + b, 1, a + 1, x)


@functools.cache
def student(t, nu):
    tail = betainc(nu / 2, mp.mpf(0.5), nu / (nu + t * t)) / 2 if abs(t) > 1e-15 else None
    if tail is None:
        return 0.5 + t * exp(-lbeta(nu / 2, 0.5)) / mp.sqrt(nu)
    return tail if t < 0 else 1 - tail


def negative_binomial(k, mu, phi):
    return lchoose(k + phi - 1, k) + k * log(mu / (mu + phi)) + phi * log(phi / (mu + phi))


def binomial(k, n, p, q):
    return lchoose(n, k) + k * log(p) + (n - k) * log(q)


def located(standard):
    return lambda y, mu, sigma: standard((y - mu) / sigma) - log(sigma)


LOCATED = [(0.3, -0.5, 1.7), (1, 1, 2), (-40, 0.5, 1.1), (700, 3, 0.9)]
SHAPED = [(0.7, 2.5, 1.3), (3, 1, 0.4), (1e-8, 0.3, 2), (900, 3, 1.1)]
ROWS = {
    "ln": Row(log, [0.3, 1e100]),
    "log2": Row(lambda x: log(x, 2), [0.3, 8, 1e-100]),
    "log10": Row(mp.log10, [0.3, 1000, 1e100]),
    "exp2": Row(lambda x: 2**x, [0, -1.5, 900]),
    "cbrt": Row(lambda x: mp.sign(x) * mp.cbrt(abs(x)), [-8, 0.3, 1e-60]),
    "hypot": Row(mp.hypot, [(3, -4), (0, 2), (1e-200, 2e-200), (1, 1)]),
    "asinh": Row(mp.asinh, [0, -0.7, 1e10]),
    "acosh": Row(mp.acosh, [1 + 1e-9, 2, 1e10]),
    "atanh": Row(mp.atanh, [0, 0.4, -1 + 1e-9]),
    "logaddexp": Row(lambda a, b: log(exp(a) + exp(b)), [(1, 1), (0.3, -2), (-800, -830), (0, 45)]),
    "logit": Row(lambda p: log(p / (1 - p)), [0.5, 0.5 + 1e-9, 0.2, 1e-100, 1 - 1e-9]),
    "log_sigmoid": Row(lambda x: -mp.log1p(exp(-x)), [0, 2, -40, 300]),
    "log1mexp": Row(lambda x: mp.log1p(-exp(x)) if x < -1 else log(-mp.expm1(x)), [-1e-30, -0.5, -1, -3, -600]),
    "xlog1py": Row(lambda x, y: x * mp.log1p(y), [(0, 0.5), (2, 1e-20), (-1.5, -0.9)]),
    "gamma": Row(mp.gamma, [0.01, 2.5, -1.5, 150]),
    "lbeta": Row(lbeta, [(1, 1), (0.3, 7), (1e12, 2.5), (0.5, 1e5), (2e6, 3e6), (12, 12)]),
    "lchoose": Row(lchoose, [(7, 3), (6, 3), (5.5, 0), (1e12, 3), (1e9, 1e9 - 2)]),
    "erfinv": Row(mp.erfinv, [0, 0.4, -1 + 1e-9]),
    "erfcx": Row(lambda x: exp(x * x) * mp.erfc(x), [-20, 0, 2.9, 3, 40, 1e9]),
    "ndtr": Row(mp.ncdf, [0, 1.3, -35, 8]),
    "log_ndtr": Row(lambda x: log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)), [0, -3.9, -4.1, -40, -1e8, 30, 50]),
    "ndtri": Row(ndtri, [0.3, 0.9, 1e-100]),
    "gammainc": Row(lower_gamma, [(2.5, 1), (1, 2), (3, 9), (40, 0.01), (300, 310), (0.01, 0.5)]),
    "gammaincc": Row(upper_gamma, [(2.5, 1), (2, 5), (1.5, 500)]),
    "betainc": Row(betainc, [(2.5, 1.5, 0.3), (2, 3, 0.8), (1, 1, 0.4), (50, 0.5, 0.01), (200, 300, 0.41)]),
    "i0": Row(lambda x: mp.besseli(0, x), [0, -1.2, 300]),
    "i1": Row(lambda x: mp.besseli(1, x), [0, 1e-9, -1.2, 300]),
    "sinc": Row(mp.sincpi, [0, 1e-9, -0.31, 0.33, 7.3]),
    "normal_lpdf": Row(located(lambda z: log(mp.npdf(z))), LOCATED),
    "lognormal_lpdf": Row(lambda y, mu, sigma: log(mp.npdf(log(y), mu, sigma) / y), SHAPED),
    "student_t_lpdf": Row(
        lambda y, nu, mu, s: (
            -lbeta(nu / 2, 0.5) - log(s * mp.sqrt(nu)) - (nu + 1) / 2 * mp.log1p(((y - mu) / s) ** 2 / nu)
        ),
        [(0.3, 3, -1, 2), (1, 0.5, 1, 1), (2, 1e5, 0, 1), (1e7, 4, 0, 1)],
    ),
    "cauchy_lpdf": Row(located(lambda z: -log(pi * (1 + z * z))), [*LOCATED, (1, 0, 1e-60)]),
    "logistic_lpdf": Row(located(lambda z: log(sigmoid(z) * sigmoid(-z))), LOCATED),
    "double_exponential_lpdf": Row(located(lambda z: -abs(z) - log(2)), [(0.3, -0.5, 1.7), (-900, 0, 1)]),
    "exponential_lpdf": Row(lambda y, rate: log(rate) - rate * y, [(0.3, 2), (900, 1.5)]),
    "gamma_lpdf": Row(lambda y, a, b: a * log(b) - loggamma(a) + (a - 1) * log(y) - b * y, SHAPED),
    "inv_gamma_lpdf": Row(lambda y, a, b: a * log(b) - loggamma(a) - (a + 1) * log(y) - b / y, SHAPED),
    "beta_lpdf": Row(
        lambda y, a, b: (a - 1) * log(y) + (b - 1) * log(1 - y) - lbeta(a, b),
        [(0.3, 2, 3), (0.9, 1, 1), (1e-12, 0.5, 1e9)],
    ),
    "weibull_lpdf": Row(lambda y, a, s: log(a / s) + (a - 1) * log(y / s) - (y / s) ** a, SHAPED),
    "uniform_lpdf": Row(lambda y, a, b: -log(b - a), [(0.3, -1, 2)]),
    "bernoulli_lpmf": Row(lambda k, p: binomial(k, 1, p, 1 - p), [(0, 0.3), (1, 1e-100), (0, 1e-20)], 1),
    "bernoulli_logit_lpmf": Row(lambda k, a: -mp.log1p(exp((1 - 2 * k) * a)), [(0, 0), (1, -40), (0, -300)], 1),
    "binomial_lpmf": Row(lambda k, n, p: binomial(k, n, p, 1 - p), [(2, 5, 0.3), (3, 1e12, 1e-12), (4, 4, 0.9)], 2),
    "binomial_logit_lpmf": Row(
        lambda k, n, a: binomial(k, n, sigmoid(a), sigmoid(-a)), [(2, 5, 0), (0, 5, -40), (3, 4, 800)], 2
    ),
    "beta_binomial_lpmf": Row(
        lambda k, n, a, b: lchoose(n, k) + lbeta(k + a, n - k + b) - lbeta(a, b),
        [(2, 5, 1.5, 0.7), (0, 3, 2, 2), (4, 9, 2e7, 3e7)],
        2,
    ),
    "poisson_lpmf": Row(lambda k, m: k * log(m) - m - loggamma(k + 1), [(0, 2), (3, 1e-100), (900, 850)], 1),
    "poisson_log_lpmf": Row(lambda k, a: k * a - exp(a) - loggamma(k + 1), [(0, -40), (3, 1), (2, -900)], 1),
    "neg_binomial_2_lpmf": Row(
        negative_binomial, [(0, 2, 3), (5, 1.5, 0.01), (3, 2, 1e12), (3, 2, 7e4), (3, 2, 5e4), (400, 300, 20)], 1
    ),
    "neg_binomial_2_log_lpmf": Row(
        lambda k, eta, phi: negative_binomial(k, exp(eta), phi),
        [(0, 1, 3), (3, 0.5, 1e12), (2, 800, 2), (2, -800, 2)],
        1,
    ),
}


def tails(name, below, above, points):
    """Each is the logarithm of the smaller probability, or of one less it."""

    def log_of(own, other):
        return lambda *x: log(p) if (p := own(*x)) < 0.5 else mp.log1p(-other(*x))

    ROWS[f"{name}_lcdf"], ROWS[f"{name}_lccdf"] = Row(log_of(below, above), points), Row(log_of(above, below), points)


def symmetric(name, standard, points, scale=lambda y: y):
    def below(y, *rest, sign=1):
        *shapes, mu, sigma = rest
        return standard(sign * (scale(y) - mu) / sigma, *shapes)

    tails(name, below, lambda *x: below(*x, sign=-1), points)


symmetric("normal", mp.ncdf, LOCATED)
symmetric("lognormal", mp.ncdf, [*SHAPED, (1e-20, 0, 1)], log)
symmetric("cauchy", lambda z: mp.atan2(1, -z) / pi, [*LOCATED, (1e12, 0, 1)])
symmetric("logistic", sigmoid, LOCATED)
symmetric("student_t", student, [(0.3, 3, -1, 2), (1, 4, 1, 1), (-4, 2.5, 0, 1), (9e3, 301, 0, 1)])
tails("exponential", lambda y, b: -mp.expm1(-b * y), lambda y, b: exp(-b * y), [(0.3, 2), (1e-30, 1), (900, 1.5)])
tails(
    "weibull",
    lambda y, a, s: -mp.expm1(-((y / s) ** a)),
    lambda y, a, s: exp(-((y / s) ** a)),
    [*SHAPED, (1e-10, 40, 1.5)],
)
tails(
    "gamma",
    lambda y, a, b: lower_gamma(a, b * y),
    lambda y, a, b: upper_gamma(a, b * y),
    [*SHAPED, (1e-3, 200, 1), (1e6, 2.5, 1)],
)
