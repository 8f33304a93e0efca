"""The vectorised elementary functions, against mpmath."""

import functools
import itertools
import math

import mpmath as mp
import numpy as np
import pytest
from plans import native, run, traced
from scipy import special

from tapewire.executor.compiler.native.host import this_host
from tapewire.executor.compiler.native.llvm import jit
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ops.notation import op

EXACT = {
    "Exp": mp.exp,
    "Expm1": mp.expm1,
    "Log": mp.log,
    "Log1p": mp.log1p,
    "Tanh": mp.tanh,
    "_TanhSlope": lambda x: mp.sech(x) ** 2,
    "Sigmoid": lambda x: 1 / (1 + mp.exp(-x)),
    "Softplus": lambda x: mp.log1p(mp.exp(x)),
    "Sin": mp.sin,
    "Cos": mp.cos,
    "Erf": mp.erf,
    "Erfc": mp.erfc,
    **{name: getattr(mp, name.lower()) for name in ("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh")},
}
# In float64 these are exact enough to judge float32, and quick enough for millions of points.
WIDE = {
    "_TanhSlope": lambda x: np.cosh(x) ** -2,
    "Sigmoid": special.expit,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Erf": special.erf,
    "Erfc": special.erfc,
}
DTYPES = [np.float32, np.float64]


def evaluate(name, *arrays):
    return run(native(traced(lambda *terms: op(name, *terms), *arrays)), arrays)[0]


def assert_within_4_ulp(found, function, *arrays):
    info = np.finfo(found.dtype)
    with mp.workprec(150):
        for got, *point in zip(found.tolist(), *(x.tolist() for x in arrays), strict=True):
            exact = function(*map(mp.mpf, point))
            if abs(exact) > float(info.max):
                assert abs(got) >= info.max, point
            else:
                ulp = mp.ldexp(1, max(mp.frexp(exact)[1] - 1, info.minexp) - info.nmant) if exact else 0
                assert abs(got - exact) <= 4 * ulp, (point, got, exact)


def samples(name, dtype, rng):
    info = np.finfo(dtype)
    largest, smallest = math.log(info.max), math.log(info.smallest_subnormal)
    signs = rng.choice([-1, 1], 500)
    groups = [
        rng.uniform(-2, 2, 500),
        rng.uniform(-25, 25, 500),
        signs * np.exp(rng.uniform(smallest, largest if name in ("Log", "Log1p", "Sin", "Cos", "Tan") else 8, 500)),
        signs * np.exp(rng.uniform(-20, 22 if name in ("Sin", "Cos", "Tan") else 0, 500)),
        1 + signs * np.exp(rng.uniform(-16, 0, 500)),
        -1 + np.exp(rng.uniform(-16, 0, 100)),
        rng.uniform(25, 28, 100) if name == "Erfc" else [],
        *(edge + rng.uniform(-3, 3, 100) for edge in (largest, smallest, smallest / 2, math.log(info.tiny))),
        np.round(np.exp(rng.uniform(0, 21, 400))) * (math.pi / 2) if name in ("Sin", "Cos", "Tan") else [],
    ]
    x = np.concatenate(groups).astype(dtype)
    if name in ("Asin", "Acos"):
        return x[np.abs(x) <= 1]
    return x[x > {"Log": 0, "Log1p": -1}.get(name, -math.inf)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EXACT)
def test_a_function_is_within_4_ulp(name, dtype):
    x = samples(name, dtype, np.random.default_rng(1))
    assert_within_4_ulp(evaluate(name, x), EXACT[name], x)


@pytest.mark.parametrize("name", EXACT)
def test_float32_is_within_4_ulp_across_all_its_bit_patterns(name):
    x = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    found = evaluate(name, x)
    with np.errstate(all="ignore"):
        exact = (WIDE.get(name) or getattr(np, name.lower()))(x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    assert (np.abs(found[finite] - exact[finite]) <= 4 * np.spacing(np.abs(rounded[finite]))).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_pow_is_within_4_ulp_out_to_overflow_and_underflow(dtype):
    rng, info = np.random.default_rng(2), np.finfo(dtype)
    largest, smallest = math.log(info.max), math.log(info.smallest_subnormal)
    bases = [np.exp(rng.uniform(smallest, largest, 1000)), rng.uniform(0.5, 2, 2500), 1 + rng.uniform(1e-6, 1e-3, 500)]
    x = np.concatenate(bases).astype(dtype)
    y = (rng.uniform(smallest - 2, largest + 2, x.size) / np.log(x)).astype(dtype)
    assert_within_4_ulp(evaluate("Pow", x, y), mp.power, x, y)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("exponent", [-2, -1, 0.5, 3, 4, 5])
def test_pow_with_a_fixed_exponent_is_within_4_ulp(exponent, dtype):
    x = np.exp(np.random.default_rng(3).uniform(-20, 20, 1000)).astype(dtype)
    (found,) = run(native(traced(lambda x: x**exponent, x)), [x])
    assert_within_4_ulp(found, lambda x: x**exponent, x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_exponents_that_count_up_keep_their_accuracy_and_special_cases(dtype):
    counting = np.arange(-3, 140).astype(dtype)
    x = np.random.default_rng(6).uniform(-1.8, 1.8, (11, 1)).astype(dtype)
    assert_within_4_ulp(evaluate("Pow", x, counting).ravel(), mp.power, x.repeat(143), np.tile(counting, 11))
    assert_same_at_edges("Pow", edges(dtype), counting[:, None, None])


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, 2.5, 1e4, 2.0**60, info.max, math.inf, math.nan]
    return np.array([sign * size for size in sizes for sign in (1, -1)], dtype)


def assert_same_at_edges(name, *arrays):
    graph = traced(lambda *terms: op(name, *terms), *arrays)
    (wanted,), (found,) = run(plan_for(graph), arrays), run(native(graph), arrays)
    info = np.finfo(found.dtype)
    np.testing.assert_allclose(found, wanted, rtol=8 * info.eps, atol=info.smallest_subnormal)
    known = ~np.isnan(wanted)
    np.testing.assert_array_equal(np.signbit(found[known]), np.signbit(wanted[known]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EXACT)
def test_nan_infinities_and_zeros_come_out_as_in_numpy(name, dtype):
    assert_same_at_edges(name, edges(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["Pow", "Atan2"])
def test_functions_of_two_have_the_special_cases_of_c(name, dtype):
    assert_same_at_edges(name, *np.array(list(itertools.product(edges(dtype), repeat=2))).T)
    assert_same_at_edges(name, edges(dtype)[:, None], edges(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_atan2_and_the_powers_of_a_shared_base_are_within_4_ulp(dtype):
    x, y = np.random.default_rng(5).uniform(-2, 2, (2, 1000)).astype(dtype)
    assert_within_4_ulp(evaluate("Atan2", y, x), mp.atan2, y, x)
    bases, powers = x[:5, None], np.arange(-30, 70).astype(dtype)
    assert_within_4_ulp(
        evaluate("Pow", bases, powers).ravel(), mp.power, *map(np.ravel, np.broadcast_arrays(bases, powers))
    )


@pytest.mark.skipif(not this_host().is_x86, reason="the code is run")
@pytest.mark.parametrize("dtype", DTYPES)
def test_x86_without_fma_is_as_accurate_and_calls_no_library_for_it(dtype, monkeypatch):
    nehalem = this_host()._replace(cpu="nehalem", features="", vector_bytes=16, vector_registers=16)
    modules, load, rng = [], jit.load, np.random.default_rng(4)
    monkeypatch.setattr(jit, "load", lambda text, *rest: modules.append(text) or load(text, *rest))
    cases = {name: [samples(name, dtype, rng)[::3]] for name in EXACT}
    cases["Pow"] = rng.uniform(0.1, 9, (2, 100)).astype(dtype)
    for name, arrays in cases.items():
        (found,) = run(native(traced(functools.partial(op, name), *arrays), nehalem), arrays)
        assert_within_4_ulp(found, EXACT.get(name, mp.power), *arrays)
    matrix = rng.normal(size=(20, 20)).astype(dtype)
    (found,) = run(native(traced(lambda x: x @ x, matrix), nehalem), [matrix])
    np.testing.assert_allclose(found, matrix @ matrix, atol=1e-4)
    assert len(modules) > len(cases) and not any("llvm.fma" in text for text in modules)


@pytest.mark.parametrize("shape, axis", [((2_000_000,), 0), ((2_000_000, 2), 0), ((100_000, 20), 0), ((3, 10**6), 1)])
def test_float32_sums_do_not_drift(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    (found,) = run(native(traced(lambda x: op("Sum", x, axis=axis), x)), [x])
    np.testing.assert_allclose(found, shape[axis] * float(np.float32(0.1)), rtol=1e-7)


def test_float64_sums_do_not_drift():
    x = np.full(4_000_000, 0.1)
    (found,) = run(native(traced(lambda x: op("Sum", x), x)), [x])
    np.testing.assert_allclose(found, 400_000, rtol=1e-14)
