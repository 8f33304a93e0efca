"""Complex arithmetic in native code gives what its kernels give, at zeros, infinities and branch cuts too."""

import itertools

import numpy as np
import pytest

import tapewire.client as tw
from tapewire.executor.compiler.native.compilation import compiled
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.spec import spec_of
from tapewire.gradients.implicit.closures import traced

rng = np.random.default_rng(0)
ORDINARY = rng.normal(size=(2, 37)) * 2 + 2j * rng.normal(size=(2, 37))
ON_AXES = np.array([complex(*x) for v in (-2, 0.5, 30) for z in (0.0, -0.0) for x in ((v, z), (z, v))])
EDGES = np.array([complex(*x) for x in itertools.product([0, -0.0, 1, -np.inf, np.nan, 1e300], repeat=2)])
SMOOTH = "Exp Log Sqrt Rsqrt Reciprocal Square Sin Cos Sinh Cosh Tanh _TanhSlope Sign Conj Neg Abs Angle Real Imag"


def arithmetic(x, y):
    powers = [x**y, x**3, x**-2, x**0.5, op("_PowLog", x, y, order=2), op("_Monomial", x, y - 1, y)]
    choices = [op("SelectV2", x == y, x, 1j), op("IsFinite", x), op("_PassesFactor", x, y), x.astype(bool)]
    return [*(op(name, x) for name in SMOOTH.split()), x * y, x / y, op("Real", x) * 2j - y, *powers, *choices]


def assert_agree(native, arrays, tolerance):
    with np.errstate(all="ignore"):
        pairs = zip(native.call(arrays), plan_for(native.graph).call(arrays), strict=True)
        for k, (found, expected) in enumerate(pairs):
            np.testing.assert_allclose(found, expected, tolerance, 1e-30, strict=True, err_msg=f"result {k}")


@pytest.mark.parametrize(("dtype", "tolerance"), [("complex128", 1e-13), ("complex64", 2e-4)])
def test_elementwise_ops(dtype, tolerance):
    x, y = np.concatenate([ORDINARY, [ON_AXES, ON_AXES[::-1] / 9]], axis=1).astype(dtype)
    native = compiled(plan_for(traced(arithmetic, [spec_of(x)] * 2)))
    assert native.program.wholly_native
    pinned = native.pinned_to([x, y])
    assert pinned is None or pinned.succeeds(), "it left ordinary numbers to the kernels"
    assert_agree(native, [x, y], tolerance)
    with np.errstate(over="ignore"):
        assert_agree(native, [np.resize(EDGES, x.shape).astype(dtype), y], tolerance)


def test_quotients_need_no_kernel_at_their_edges():
    x, y = (array.ravel() for array in np.meshgrid(EDGES, EDGES))
    native = compiled(plan_for(traced(lambda x, y: [x / y, x - y], [spec_of(x)] * 2)))
    assert_agree(native, [x, y], 1e-15)


def test_moves_sums_and_kernels_between_native_loops():
    def mixed(z):
        spectrum = op("FFT", z * 2)[:, ::-2] + op("Sum", z, axis=1, keep_dims=True)
        return [
            z,
            z,
            z.T,
            op("Cumsum", spectrum, axis=1) @ spectrum.T,
            op("ConcatV2", z[[1, 1]], z).astype("complex64"),
        ]

    assert_agree(compiled(plan_for(traced(mixed, [spec_of(ORDINARY)]))), [ORDINARY], 1e-12)


@pytest.mark.slow
def test_loops_and_their_gradients(either_tier):
    text = """
h = zeros(300); z = 0
for t in range(1, 300):
    h[t] = 0.9j * h[t - 1] + a
k = 0
while k < 5:
    z = z * z + a / 4 if k % 2 else z + 1j * a
    k += 1
sum(abs(h)^2) + imag(z)"""

    def expected(a):
        h, z = np.cumsum(0.9j ** np.arange(299)) * a, 0
        for k in range(5):
            z = z * z + a / 4 if k % 2 else z + 1j * a
        return np.sum(abs(h) ** 2) + z.imag

    a, steps = 0.3 + 0.2j, np.array([1e-6, 1e-6j])
    value, gradient = tw.value_and_grad(either_tier.formula(text, "a"))(either_tier.tensor(a))
    assert value.numpy() == pytest.approx(expected(a), rel=1e-12)
    slopes = [(expected(a + h) - expected(a - h)) / 2e-6 for h in steps]
    assert gradient.numpy() == pytest.approx(complex(*slopes), rel=1e-7)
