"""A masked element contributes exactly 0, whatever its slope; any other zero times infinity is not finite."""

import random

import numpy as np
import pytest

import tapewire.client as tw

nan, inf = np.nan, np.inf
FUNCTIONS = {name: getattr(tw, name) for name in tw.__all__} | {"inf": inf}
DATA = {
    "dose": [0.0, 2.0, 9.0],
    "t": [1.0, nan, 3.0],
    "w": [2.0, 0.0, 1.0],
    "top": [inf, 1.0, 2.0],
    "rows": [[1.0, 2.0], [nan, inf], [3.0, 5.0]],
    "design": [[1.0, 2.0], [0.0, 0.0], [3.0, 0.0]],
}
# Each has elements that are hidden, and equals the formula beside it, which leaves them out. x is [1.5, 3].
HIDDEN = {
    "where(t == t, (x[0]*t - x[1])**2, 0)": "(x[0]*t[::2] - x[1])**2",
    "where(isnan(t), 0, log(x[0]*t) / x[1])": "log(x[0]*t[::2]) / x[1]",
    "(exp(x[0]*t) * x[1])[::2]": "exp(x[0]*t[::2]) * x[1]",
    "sin(x[0]*t + x[1])[[0, 2, 2]]": "sin(x[0]*t[[0, 2, 2]] + x[1])",
    "where(dose > 0, sqrt(x[0]*dose - 1) * x[1], x[1])": "sqrt(x[0]*dose[1:] - 1) * x[1] + x[1]/2",
    "maximum(log(x[0] - 1.5 + dose), -x[1])": "log(x[0] - 1.5 + dose[1:]) - x[1]/2",
    "clip(x[1] / (x[0] - 1.5 + dose), -50, 50)": "x[1] / (x[0] - 1.5 + dose[1:])",
    "relu(x[1] - exp(x[0]*(dose - 2)*100))": "x[1] - exp(x[0]*(dose[:2] - 2)*100)",
    "max(x[1] * log(x[0] - 1.5 + dose))": "x[1] * log(x[0] - 1.5 + dose[2])",
    "sqrt(relu(x[0]*dose - x[1]*2)) + x[0]": "sqrt(x[0]*dose[2] - x[1]*2) + 3*x[0]",
    "dose * sqrt(x[0] - 1.5 + dose*x[1])": "dose[1:] * sqrt(x[0] - 1.5 + dose[1:]*x[1])",
    "x[1] * sqrt(x[0]*dose)": "x[1] * sqrt(x[0]*dose[1:])",
    "(dose/x[0])**(x[1]/5)": "(dose[1:]/x[0])**(x[1]/5)",
    "sqrt(x[0] * dose**x[1])": "sqrt(x[0] * dose[1:]**x[1])",
    "1/(1 + exp(x[0]*(log(dose) - log(x[1]))))": "1/(1 + exp(x[0]*(log(dose[1:]) - log(x[1]))))",
    "x[0]/(1 + (x[1]/dose)**x[0])": "x[0]/(1 + (x[1]/dose[1:])**x[0])",
    "tanh((x[0] + x[1]*log(dose/x[0])) / x[1])": "tanh((x[0] + x[1]*log(dose[1:]/x[0])) / x[1])",
    "exp(-(log(dose) - x[0])**2 / x[1])": "exp(-(log(dose[1:]) - x[0])**2 / x[1])",
    "erf((top - x[0]) / x[1])": "erf((top[1:] - x[0]) / x[1])",
    "where(t == t, (rows @ x)**2, 0)": "(rows[::2] @ x)**2",
    "tanh(rows @ (x[:, None] * x) / 20)[::2]": "tanh(rows[::2] @ (x[:, None] * x) / 20)",
    "(tanh(rows * x / 9) @ exp(x))[::2]": "tanh(rows[::2] * x / 9) @ exp(x)",
    "sin(ops.Einsum(rows, x, x, equation='ij,j,k->ki'))[:, ::2]": "sin(x[:, None] * (rows[::2] @ x))",
    "sqrt(design @ x)": "sqrt(design[::2] @ x)",
    "design[2] @ sqrt(x - [0, 3]) * x[1]": "3 * sqrt(x[0]) * x[1]",
    "log_softmax(rows * x)[::2, 0]": "log_softmax(rows[::2] * x)[:, 0]",
    "logsumexp(rows * x, axis=1)[::2]": "logsumexp(rows[::2] * x, axis=1)",
    "prod(rows + x, axis=1)[::2]": "prod(rows[::2] + x, axis=1)",
    "cumsum(concatenate([x**3, x[0]*t]))[:3]": "cumsum(concatenate([x**3, x[0]*t[:1]]))",
}
POINT = [1.5, 3.0]


def function_of(ctx, expr):
    data = {name: ctx.tensor(np.array(value)) for name, value in DATA.items()}
    return lambda x: eval(expr, FUNCTIONS | data | {"x": x})


def derivatives(ctx, function, point=POINT):
    """Its sum's gradient, also in forward mode and from a Jacobian; and the Hessian, by two tapes and by one."""
    x = ctx.tensor(np.array(point))
    with ctx.tape(x, persistent=True) as tape:
        y = function(x)
        total = tw.sum(y)
        gradient = tape.gradient(total, x)
        first = gradient[0]
    columns = [tape.jvp(y, x, direction, unconnected="zero").numpy() for direction in np.eye(len(point))]
    sums = [[column.sum() for column in columns], tape.jacobian(y, x).numpy().reshape(-1, len(point)).sum(0)]
    second = tape.gradient(first, x, unconnected="zero")
    return np.vstack([gradient.numpy(), *sums, second.numpy(), tape.hessian(total, x).numpy()])


@pytest.mark.parametrize("expr", HIDDEN)
def test_a_hidden_element_adds_nothing(either_tier, expr):
    expected = derivatives(either_tier, function_of(either_tier, HIDDEN[expr]))
    assert np.isfinite(expected).all()
    eager = function_of(either_tier, expr)
    for function in (eager, either_tier.function(eager)):
        np.testing.assert_allclose(derivatives(either_tier, function), expected, rtol=1e-10, atol=1e-13)


def test_missing_data_in_large_tensors(blocking):
    rng = np.random.default_rng(0)
    rows, seen = rng.normal(size=(30_000, 3)), rng.random(30_000) > 0.2
    dose = np.where(rng.random(30_000) > 0.1, rng.random(30_000), 0)

    def gradient(rows, dose):
        b, kept = blocking.tensor(np.array([1.0, 2.0, 0.5])), blocking.tensor(~np.isnan(rows[:, 0]))
        with blocking.tape(b) as tape:
            logit = blocking.tensor(rows) @ tw.exp(b) + b[0] * (tw.log(blocking.tensor(dose)) - b[1])
            loss = tw.sum(tw.where(kept, tw.sigmoid(logit / b[2]), 0))
        return tape.gradient(loss, b).numpy()

    expected = gradient(rows[seen & (dose > 0)], dose[seen & (dose > 0)])
    np.testing.assert_allclose(gradient(np.where(seen[:, None], rows, nan), dose), expected, rtol=1e-10)
    assert blocking.stats()["bytes_live"] < 100_000


@pytest.mark.parametrize(
    ("expr", "x", "slope"),
    [
        ("mean(log(cosh(x*[1, 300] - [2, 5])))", 3, 150.38079707797789),
        ("log(1 + exp(x))", 800, 1),
        ("log(x * exp(798 + x))", 2, 1.5),
        ("log(1 + x*x)", 1e200, 2e-200),
        ("sqrt(x*x + 1)", 1e200, 1),
        ("(x**4 + 1)**0.25", 1e100, 1),
        ("sqrt(x)**2", 0, 1),
        ("sqrt(x) * sqrt(x)", 0, 1),
        ("cos(sqrt(x))", 0, -0.5),
        ("exp(log(x))", 0, 1),
        ("log(softmax(x*[1, 2]))[0]", 900, -1),
        ("logsumexp(log(x*[1, 0] + [0, 1]))", 0, 1),
        ("sqrt(x*[1, 1]) @ sqrt(x*[1, 1])", 0, 2),
    ],
)
def test_any_other_zero_times_infinity_is_right_or_not_finite(either_tier, expr, x, slope):
    eager = function_of(either_tier, expr.replace("x", "x[0]").replace("ex[0]p", "exp").replace("max[0]", "max"))
    for function in (eager, either_tier.function(eager)):
        found = derivatives(either_tier, function, [float(x)])[:3, 0]
        np.testing.assert_allclose(found[np.isfinite(found)], slope, rtol=1e-9)


def test_a_zero_that_an_outer_tape_differentiates_keeps_its_slope(either_tier):
    x, weights = either_tier.tensor(4.0), either_tier.tensor(np.zeros(2))
    with either_tier.tape(weights, persistent=True) as outer:
        with either_tier.tape(x, persistent=True) as inner:
            y = tw.sum(weights * tw.sqrt(x * [1, 4]))
        found = inner.gradient(y, x), inner.jvp(y, x, either_tier.tensor(1.0))
    assert [outer.gradient(slope, weights).numpy().tolist() for slope in found] == [[0.25, 0.5]] * 2


def test_a_zero_output_gradient_hides_its_element(either_tier):
    x = either_tier.tensor(np.array([0.0, 4.0]))
    with either_tier.tape(x) as tape:
        y = tw.sqrt(x)
    assert tape.gradient(y, x, output_gradients=np.array([0.0, 1.0])).numpy().tolist() == [0, 0.25]


def _loop(x):
    return tw.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, v * v + 1), (0.0, x))[1]


@tw.custom_gradient
def _doubled(x):
    return x * 2, lambda g: g * 2


CONTROL = {
    "an untaken branch": lambda ctx, v: tw.cond(v[1] > 0, lambda: v[1] ** 3, lambda: tw.sum(v)),
    "a mask inside a call": lambda ctx, v: ctx.function(lambda u: u[1] ** 3)(v),
    "a mask after a call": lambda ctx, v: ctx.function(lambda u: u**3)(v)[1],
    "a mask after a while": lambda ctx, v: _loop(v)[1],
    "a mask after a custom gradient": lambda ctx, v: _doubled(v)[1] ** 2,
    "a row that a scan skips": lambda ctx, v: tw.scan(lambda c, u: (tw.where(u > 0, c * u + u, c), None), v[1], v)[0],
    "a scan's last rows": lambda ctx, v: tw.scan(lambda c, u: (c * u + 1, c * u), v[1], v[::-1])[1][0],
    "what a scan captured": lambda ctx, v: tw.scan(lambda c, u: (c + u * v[1] ** 2, None), v[1], np.ones(3))[0],
}


@pytest.mark.parametrize("case", CONTROL)
def test_masks_pass_through_functions_and_control_flow(either_tier, case):
    def both(x, hidden):
        return CONTROL[case](either_tier, tw.sqrt(x + np.array([hidden, 0])))

    expected = derivatives(either_tier, lambda x: CONTROL[case](either_tier, tw.stack([x[0] * 0 - 1, tw.sqrt(x[1])])))
    np.testing.assert_allclose(derivatives(either_tier, lambda x: both(x, -9.0)), expected, rtol=1e-12)


def test_masks_pass_through_replicas(url):
    with tw.connect_blocking(url, replicas=2) as ctx:
        w, t = ctx.variable(2.0, mirrored=True), ctx.shard(np.array([1.0, nan, 3.0]))
        with ctx.tape() as tape:
            loss = tw.sum(tw.where(t == t, (w * t) ** 2, 0))
        assert float(tape.gradient(loss, w)) == 40


def test_a_masked_image_stays_out_of_a_convolution(either_tier):
    rng = np.random.default_rng(0)
    images, kernel = rng.normal(size=(2, 4, 4, 2)), either_tier.tensor(rng.normal(size=(2, 2, 2, 3)))

    def gradient(images):
        with either_tier.tape(kernel) as tape:
            loss = tw.sum(tw.ops.Conv2D(either_tier.tensor(images), kernel)[0] ** 2)
        return tape.gradient(loss, kernel).numpy()

    images[1, 2, 2, 0] = nan
    np.testing.assert_allclose(gradient(images), gradient(images[:1]))


STEPS = [
    *("tanh({h} * x)", "({h} + x)**2 / 9", "sqrt({h}**2 + x[0])", "exp(-{h}**2) / x", "({h} @ (x[:, None] * x / 9))"),
    *("softmax({h} * x)", "{h}[:, ::-1] * sin({h})", "maximum({h}, x - 2)", "cumsum({h}, axis=1) * x[1]"),
    *("({h} - mean({h}, axis=1, keepdims=True) * x)", "abs({h})**x", "atan2({h}, x)", "stack([{h}, {h}*x])[1]"),
    *("ops.BatchMatMulV2({h}[:, :, None] * x, {h}[:, :, None])[..., 0]", "max({h}, axis=1, keepdims=True) * x"),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_by_rows_ignore_a_masked_row(blocking, seed):
    rng = random.Random(seed)
    steps = [rng.choice(STEPS).format(h="h") for _ in range(4)]

    def program(rows, x):
        for step in steps:
            rows = eval(step, FUNCTIONS | {"h": rows, "x": x})
        return rows

    rows = blocking.tensor(np.array(DATA["rows"]))
    expected = derivatives(blocking, lambda x: program(rows[::2], x))
    found = derivatives(blocking, lambda x: tw.where([[True], [False], [True]], program(rows, x), 0))
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12, equal_nan=False, err_msg=str(steps))


def _iterated(a):
    x = tw.cos(a)

    def back(g):
        return tw.while_loop(lambda _, step: step > 1e-14, lambda u, _: (g + u / 2, abs(g - u / 2)), (g, g * 0 + 1))[0]

    return x, back


@pytest.mark.parametrize(
    ("rule", "slope"), [(_iterated, 2), (lambda a: (a * 1, lambda g: tw.clip(g * 3, -2, 2)), 2)], ids=["loop", "clip"]
)
def test_forward_mode_refuses_a_custom_gradient_that_is_not_linear(blocking, rule, slope):
    a = blocking.tensor(0.8)
    with blocking.tape(a, persistent=True) as tape:
        y = blocking.function(lambda a: tw.custom_gradient(rule)(a) * np.ones(5))(a)
    np.testing.assert_allclose(tape.jacobian(y, a).numpy(), [slope] * 5)
    with pytest.raises(tw.TapewireError, match="custom gradient that is not linear"):
        tape.jvp(y, a, blocking.tensor(1.0)).numpy()
    with pytest.raises(tw.TapewireError):
        blocking.sync()


def test_forward_mode_passes_through_a_custom_gradient_that_is_linear(blocking):
    @tw.custom_gradient
    def halved_thrice(a):
        return a / 8, lambda g: tw.while_loop(lambda i, _: i < 3, lambda i, u: (i + 1, u / 2), (0.0, g))[1]

    a = blocking.tensor(0.8)
    with blocking.tape(a) as tape:
        y = halved_thrice(a)
    assert float(tape.jvp(y, a, blocking.tensor(2.0))) == 0.25


@pytest.mark.parametrize(
    ("expr", "x", "value", "gradient"),
    [
        ("logsumexp(x)", [inf, 1, -inf], inf, [1, 0, 0]),
        ("logsumexp(x)", [inf, inf], inf, [0.5, 0.5]),
        ("mean(x)", [1.5e308, 1.7e308], 1.6e308, [0.5, 0.5]),
        ("mean(x)", [1.5e308, 1.5e308, -1.5e308, -1.1e308], 1e307, [0.25] * 4),
        ("mean(x)", [5e-324, 5e-324], 5e-324, [0.5, 0.5]),
        ("sqrt(sum(x**2))", [0, 0], 0, [0, 0]),
        ("sum(sqrt(square(x[:, None] - x) + 4*(x[:, None] - x)**2))", [1, 2], 2 * 5**0.5, [-2 * 5**0.5, 2 * 5**0.5]),
        ("sum(x * log(x))", [0, 1], 0, [-inf, 1]),
    ],
)
def test_at_the_edges(either_tier, expr, x, value, gradient):
    found = either_tier.value_and_grad(function_of(either_tier, expr))(either_tier.tensor(np.array(x, float)))
    np.testing.assert_allclose(np.hstack([part.numpy() for part in found]), [value, *gradient], rtol=1e-12)


def test_a_matrix_that_many_solves_share_gets_each_reached_gradient_once(blocking):
    rng = np.random.default_rng(0)
    matrix, sides = rng.normal(size=(50, 50)) + 20 * np.eye(50), rng.normal(size=(3, 50, 1))
    sides[2] = np.nan
    found = tw.grad(lambda a: tw.sum(tw.solve(a, sides)[:2]))(blocking.tensor(matrix))
    expected = -np.outer(np.linalg.solve(matrix.T, np.ones(50)), np.linalg.solve(matrix, sides[0] + sides[1]))
    np.testing.assert_allclose(found.numpy(), expected, 1e-9, 1e-14)


def test_a_masked_row_of_a_product_gets_nothing_from_an_infinite_factor(either_tier):
    matrix, vector = either_tier.tensor(np.ones((2, 2))), np.array([inf, 1])
    for product in (lambda n: n @ vector, lambda n: vector @ n.T, lambda n: tw.einsum("ij,j->i", n, vector)):
        gradient = tw.grad(lambda n, product=product: product(n)[0])
        for function in (gradient, either_tier.function(gradient)):
            assert function(matrix).numpy().tolist() == [[inf, 1], [0, 0]]


@pytest.mark.parametrize(("layer", "groups"), [(tw.conv, 1), (tw.conv, 2), (tw.conv_transpose, 2)])
def test_a_convolution_hides_the_pixels_that_only_masked_windows_hold(either_tier, layer, groups):
    rng = np.random.default_rng(0)
    whole, kernel = rng.normal(size=(1, 9, 4)), either_tier.tensor(rng.normal(size=(2, 4 // groups, 4)))
    gapped = whole.copy()
    gapped[0, 4, 3] = nan
    seen = ~np.isnan(layer(gapped, kernel, 2, 1, 3, groups).numpy())
    assert not seen.all()

    def loss(k, scale, x):
        return tw.sum(tw.where(seen, layer(x * scale, k, 2, 1, 3, groups) ** 2, 0))

    gradients = tw.grad(loss, (0, 1))
    expected = either_tier.read(gradients(kernel, 1.5, whole))
    for function in (gradients, either_tier.function(gradients)):
        found = either_tier.read(function(kernel, either_tier.tensor(1.5), either_tier.tensor(gapped)))
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, 1e-12, equal_nan=False)
