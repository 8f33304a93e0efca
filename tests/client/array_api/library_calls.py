"""Calls of other libraries, for `test_libraries.py`. As a script, it checks SciPy's and scikit-learn's."""

import sys
import warnings

import array_api_extra as xpx
import numpy as np

import tapewire.client as tw

rng = np.random.default_rng(0)
DATA = {
    "X": rng.normal(size=(30, 4)),
    "q": rng.normal(size=(5, 4)),
    "u": rng.normal(size=30),
    "v": rng.normal(size=30),
    "p": rng.uniform(0.1, 0.9, 30),
    "y": rng.integers(0, 3, 30),
    "z": rng.integers(0, 3, 30),
    "gaps": np.array([1, np.nan, 3]),
}
MOVES = {name: np.cos(np.arange(DATA[name].size) ** 2 + i).reshape(DATA[name].shape) for i, name in enumerate("Xquvp")}


def calls(text):
    return [call for line in text.strip().splitlines() for call in line.strip().split("; ")]


EXTRA = calls("""
    angle(u + 1j * v); apply_where(u > 0, (u, v), lambda a, b: xp.sqrt(a) * b, lambda a, b: a - b); cov(X.T)
    apply_where(u[0] > 0, (u[0],), xp.exp, fill_value=2.0); xp.sort(argpartition(u, 3)[:3]); partition(u, 3)[3]
    at(u, slice(2, 5)).set(0, copy=True); at(u * 1, u > 0).add(1); at(u * 1)[3].multiply(v[0]); at(p * 1, 2).power(2)
    atleast_nd(u, ndim=3); broadcast_shapes((2, 1), (3,)); create_diagonal(q, offset=1); deg2rad(u); rad2deg(u)
    default_dtype(xp) == xp.float64; diag_indices(3, xp=xp); tril_indices(3, xp=xp); triu_indices(3, xp=xp)
    expand_dims(u, axis=(0, 2)); isclose(u, v, atol=1.0); isclose(gaps, gaps, equal_nan=True); isin(y, z[:1])
    kron(q, q); lazy_apply(lambda a: a * 2, u); nan_to_num(gaps); nanmax(gaps); nanmin(gaps); nanmean(gaps)
    nansum(gaps); nunique(y); one_hot(y, 3); pad(q, (1, 2), constant_values=3); searchsorted(xp.sort(q), q)
    setdiff1d(y, z[:1]); sinc(u); union1d(y, z); unravel_index(y, (2, 2))
""")
# `oaconvolve` and `GaussianMixture` write through views.
OTHERS = calls("""
    stats.zscore(X); stats.skew(X); stats.entropy(p); stats.ttest_ind(u, v); stats.pearsonr(u, v); stats.iqr(u)
    stats.f_oneway(u, v); stats.rankdata(u); special.logsumexp(u, b=p); special.softmax(X, axis=1); special.erf(u)
    fft.irfft(fft.rfft(u) ** 2); signal.fftconvolve(u, v[:5]); signal.oaconvolve(u, v[:5]); signal.hilbert(u)
    vq.whiten(X); Rotation.from_rotvec(q[:, :3]).apply(X[0, :3]); Rotation.from_quat(q).mean().as_matrix()
    integrate.trapezoid(u, x=xp.cumulative_sum(p)); integrate.cumulative_trapezoid(u, initial=0)
    PCA(2, svd_solver='full').fit(X).score_samples(X); Ridge(solver='svd').fit(X, u).predict(X)
    LinearDiscriminantAnalysis().fit(X, y).predict_proba(X); StandardScaler().fit_transform(X)
    GaussianMixture(2, init_params='random', reg_covar=0.1, random_state=0, max_iter=2).fit(X).means_
    metrics.r2_score(u, v); metrics.f1_score(y, z, average='macro'); metrics.pairwise.rbf_kernel(X)
""")


def check(ctx, call, names=None):
    """Its values, and its slope along a line through the data."""

    def results(xp, t):
        data = {name: xp.asarray(x, copy=True) for name, x in DATA.items() if name in call}
        data |= {name: data[name] + t * move for name, move in MOVES.items() if name in data}
        found = eval(call, {**(names or vars(xpx)), "xp": xp, **data})
        return list(found) if isinstance(found, tuple) else [found]

    t = ctx.tensor(0.0)
    with ctx.tape(t) as tape:
        found = results(t.__array_namespace__(), t)
    for ours, theirs in zip(found, results(np, 0), strict=True):
        np.testing.assert_allclose(np.asarray(ours, complex), theirs, 1e-9, 1e-11, err_msg=call)
    floats = [i for i, x in enumerate(found) if isinstance(x, tw.Tensor) and x.dtype.kind in "fc"]
    slopes = tape.jvp([found[i] for i in floats], t, 1.0, unconnected="zero") if floats else []
    above, below = results(np, 1e-6), results(np, -1e-6)
    for i, slope in zip(floats, slopes, strict=True):
        np.testing.assert_allclose(slope, (above[i] - below[i]) / 2e-6, 1e-5, 1e-6, err_msg=call)


if __name__ == "__main__":
    import sklearn
    from scipy import fft, integrate, signal, special, stats  # noqa: F401
    from scipy.cluster import vq  # noqa: F401
    from scipy.spatial.transform import Rotation  # noqa: F401
    from sklearn import metrics  # noqa: F401
    from sklearn.decomposition import PCA  # noqa: F401
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis  # noqa: F401
    from sklearn.linear_model import Ridge  # noqa: F401
    from sklearn.mixture import GaussianMixture  # noqa: F401
    from sklearn.preprocessing import StandardScaler  # noqa: F401

    sklearn.set_config(array_api_dispatch=True)
    warnings.filterwarnings("error", "a tensor that a tape")
    with tw.connect_blocking(sys.argv[1]) as context:
        for other in OTHERS:
            check(context, other, globals())
