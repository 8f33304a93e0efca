"""Names from R, Stan, NumPy and MATLAB, and what to write for each."""

import re
from collections.abc import Collection

from tapewire.library.functions import FUNCTIONS
from tapewire.wire.errors import InvalidArgumentError, TapewireError, shown, suggestion

_SPELLINGS = {
    "x^y": "pow",
    "where(condition, a, b)": "ifelse if_else select",
    "a list as [1, 2, 3], or concatenate([a, b])": "c append_row append hstack vertcat horzcat",
    "stack([a, b])": "rbind vstack",
    "stack([a, b], axis=1)": "cbind column_stack append_col",
    "maximum(a, b)": "pmax fmax",
    "minimum(a, b)": "pmin fmin",
    "cholesky(A), which is lower triangular": "chol cholesky_decompose",
    "inv(A)": "inverse",
    "solve(A, b)": "mdivide_left mldivide linsolve",
    "solve_triangular(L, b, lower=True)": "forwardsolve backsolve mdivide_left_tri_low",
    "x.T": "t",
    "a.T @ b": "crossprod",
    "a @ b.T": "tcrossprod",
    "dot(a, b)": "dot_product inner vdot",
    "sum(x^2)": "dot_self sumsq",
    "logdet(A)": "log_determinant",
    "det(A)": "determinant",
    "eigh(A), for a symmetric matrix": "eig eigen",
    "expm(A)": "matrix_exp",
    "diag(x)": "diag_matrix",
    "eye(n)": "identity identity_matrix",
    "len(x)": "length nrow NROW rows num_elements",
    "x.shape[1]": "ncol cols",
    "x.shape": "dim dims size shape",
    "x.size": "numel",
    "arange(a, b), which leaves out b, or linspace(a, b, n)": "seq seq_len seq_along",
    "full(n, value), repeat(x, n) or tile(x, n)": "rep rep_vector rep_array rep_matrix repmat",
    "zeros(n)": "numeric empty",
    "reshape(x, (rows, columns)), which fills by rows": "matrix to_matrix",
    "array(x)": "asarray list tuple to_vector",
    "ravel(x)": "flatten",
    "flip(x)": "rev reverse fliplr flipud",
    "argsort(x)": "order sort_indices_asc",
    "sort(x)": "sorted sort_asc",
    "std(x, ddof=1)": "sd",
    "var(x, ddof=1)": "variance",
    "sum(x, axis=1)": "rowSums",
    "sum(x, axis=0)": "colSums",
    "mean(x, axis=1)": "rowMeans",
    "mean(x, axis=0)": "colMeans",
    "cumsum(x)": "cumulative_sum",
    "a comprehension, [f(v) for v in x], or vmap(f)(x)": "sapply lapply vapply apply map arrayfun",
    "abs(x)": "fabs absolute",
    "ceil(x)": "ceiling",
    "a % b": "mod fmod rem remainder",
    "sigmoid(x)": "plogis inv_logit expit logistic invlogit",
    "logit(p)": "qlogis",
    "log_sigmoid(x)": "log_inv_logit log_expit",
    "softplus(x)": "log1p_exp log1pexp",
    "log1p(-x)": "log1m",
    "log1mexp(x)": "log1m_exp",
    "logsumexp(x), or logaddexp(a, b)": "log_sum_exp logSumExp",
    "xlogy(x, y)": "lmultiply multiply_log",
    "lgamma(x)": "gammaln loggamma",
    "gamma(x)": "tgamma",
    "gamma(n + 1)": "factorial",
    "lgamma(n + 1)": "lfactorial",
    "exp(lchoose(n, k))": "choose comb nchoosek",
    "lbeta(a, b)": "betaln",
    "exp(lbeta(a, b))": "beta",
    "digamma(x)": "psi",
    "ndtr(z), or exp(normal_lcdf(y, mu, sigma))": "pnorm Phi normcdf",
    "ndtri(p)": "qnorm inv_Phi norminv",
    "interp(x, xp, fp)": "approx interp1",
    "ode(f, y0, t), with f(t, y)": "odeint solve_ivp lsoda ode45 ode15s ode_rk45 ode_bdf integrate_ode_rk45",
    "root(f, x0)": "uniroot fsolve fzero brentq newton algebra_solver solve_newton",
    "minimize(f, x0)": "optim optimize nlm fminsearch fminunc",
    "integrate(f, a, b)": "quad integral integrate_1d",
    "grad(f)(x)": "gradient deriv",
    "`lambda x: ...`, or `def f(x):`": "function",
    "the value on the last line": "print disp cat return",
}
_OURS = {name: f"write {ours}" for ours, names in _SPELLINGS.items() for name in names.split()}
# By R's name for the distribution, and then MATLAB's. Each has Stan's parameters.
_DENSITIES = {
    "norm": "normal_lpdf(y, mu, sigma)",
    "lnorm logn": "lognormal_lpdf(y, mu, sigma)",
    "t": "student_t_lpdf(y, nu, mu, sigma)",
    "cauchy": "cauchy_lpdf(y, mu, sigma)",
    "logis": "logistic_lpdf(y, mu, sigma)",
    "exp": "exponential_lpdf(y, rate)",
    "gamma gam": "gamma_lpdf(y, shape, rate)",
    "beta": "beta_lpdf(y, a, b)",
    "weibull wbl": "weibull_lpdf(y, shape, scale)",
    "unif": "uniform_lpdf(y, low, high)",
    "mvnorm mvn": "multi_normal_lpdf(y, mu, Sigma)",
    "dirichlet": "dirichlet_lpdf(y, alpha)",
    "binom bino": "binomial_lpmf(k, n, p)",
    "pois poiss": "poisson_lpmf(k, rate)",
    "nbinom nbin": "neg_binomial_2_lpmf(k, mu, size)",
}
_BY_DISTRIBUTION = {name: density for names, density in _DENSITIES.items() for name in names.split()}
_CONSTANTS = {
    "True": "TRUE true T",
    "False": "FALSE false F",
    "None": "NULL null",
    "nan": "NA NaN",
    "inf": "Inf Infinity",
    "pi": "PI Pi",
    "-1 for the last index": "end",
    "the terms into a name of your own that starts at 0, and end with it": "target",
}
_CONSTANT_FOR = {name: f"write {ours}" for ours, names in _CONSTANTS.items() for name in names.split()}


def for_name(name: str) -> str | None:
    return _CONSTANT_FOR.get(name)


def no_function(name: str, is_value: bool, known: Collection[str]) -> TapewireError:
    """`is_value` says that a tensor has this name."""
    hint = f"write {name}*(...) to multiply, or {name}[...] to index" if is_value else _for_function(name)
    ending = f"; {hint}." if hint else suggestion(name, known)
    return InvalidArgumentError(f"there is no function {shown(name)}{ending}")


def _for_function(name: str) -> str | None:
    if name in _OURS:
        return _OURS[name]
    found = re.fullmatch(r"([dpr])(\w+)", name), re.fullmatch(r"(\w+)(pdf|cdf|rnd)", name)
    for kind, distribution in [x.groups() if i == 0 else x.groups()[::-1] for i, x in enumerate(found) if x]:
        density = _BY_DISTRIBUTION.get(distribution, "")
        if density and kind in ("d", "pdf"):
            return f"write {density} for the log of the density"
        if density and kind in ("r", "rnd"):
            return "a formula draws no random numbers, so pass the draws as an input"
        if (cumulative := density.replace("_lpdf", "_lcdf")).partition("(")[0] in FUNCTIONS and "_lcdf" in cumulative:
            return f"write {cumulative} for the log of the probability"
    stem = re.sub(r"_(?:lupdf|lupmf|lpdf|lpmf|log|pdf|pmf|logpdf|logpmf)$", "", name)
    if ours := next((x for x in (f"{stem}_lpdf", f"{stem}_lpmf") if x in FUNCTIONS), None):
        return f"write {ours}(y, ...) for the log of the density"
    return None
