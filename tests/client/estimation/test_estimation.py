"""`fit`, `minimize` and `sample` on the client."""

import asyncio
import time

import numpy as np
import pytest
from scipy import optimize, stats

import tapewire.client as tw

T = np.linspace(0, 4, 12)
Y = 5 * np.exp(-0.7 * T) + np.random.default_rng(0).normal(0, 0.1, 12)
DECAY = "a * exp(-k*t) - y", {"a": 1, "k": 1}, {"t": T, "y": Y, "who": ["text"] * 12}
# Rosenbrock's function in so many unknowns takes minutes.
LONG = "sum(100 * (x[1:] - x[:-1]^2)^2 + (1 - x[:-1])^2)", {"x": np.full(20_000, -1.0)}


async def test_a_fit_agrees_with_scipy(any_ctx):
    wanted, covariance = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), T, Y, xtol=1e-14, ftol=1e-14)
    fit = await any_ctx.fit(*DECAY)
    assert (fit.converged, fit.dof, fit.warnings) == (True, 10, [])
    for name, x, error in zip("ak", wanted, np.sqrt(np.diag(covariance)), strict=True):
        assert (fit.solution[name], fit.std_errors[name]) == pytest.approx((x, error), rel=1e-5)
        assert fit.intervals(0.9)[name] == pytest.approx(stats.t.interval(0.9, 10, x, error), rel=1e-5)
    row = next(line for line in str(fit).splitlines() if line.startswith("k "))
    assert list(map(float, row.split()[1:])) == pytest.approx([x, error, *stats.t.interval(0.95, 10, x, error)], 5e-3)


def test_a_traced_function_takes_data_and_closes_over_tensors(blocking):
    hidden = blocking.tensor(Y, name="w")  # an unknown has this name too

    def residuals(w, t, degree):
        return sum(w[i] * t**i for i in range(degree + 1)) - hidden

    fit = blocking.fit(residuals, {"w": blocking.tensor([0, 0, 0], "float32")}, {"t": T, "degree": 2})
    np.testing.assert_allclose(fit.solution["w"], np.polyfit(T, Y, 2)[::-1], rtol=1e-8)


def test_minimize_has_normal_intervals_and_reports(blocking):
    model = "variance = s^2; -sum(normal_lpdf(y, m, s))", {"m": 0, "s": 1}, {"y": Y}
    found = blocking.minimize(*model, errors=True, lower={"s": 0}, upper={"m": np.inf}, report="variance")
    assert found.solution == pytest.approx({"m": Y.mean(), "s": Y.std(), "variance": Y.var()})
    assert found.intervals()["m"] == pytest.approx(stats.norm.interval(0.95, Y.mean(), Y.std() / np.sqrt(12)))
    with pytest.raises(tw.FailedPreconditionError, match="errors=True"):
        blocking.minimize(*model, lower={"s": 0}).intervals()


def test_tables_show_warnings_and_keep_text_as_text():
    solution = {"<b>": np.float64(1e6 + 0.125), "v": np.arange(40.0)}
    found = tw.Estimates(solution, 1.0, False, "Not converged.", 3, ["`a < b` is odd."], {"<b>": np.float64(0.01)})
    assert all(part in repr(found) for part in ("1000000.125", "v[29]", "(10 more)", "Warning: `a < b` is odd."))
    assert all(part in found._repr_html_() for part in ("&lt;b&gt;", "a &lt; b")) and "<b>" not in found._repr_html_()


@pytest.mark.parametrize(
    ("start", "options", "words"),
    [
        ([1, 1], {}, "must map each unknown"),
        ({"a": 1}, {}, "'k' is not defined"),
        ({"a": 1, "k": 1, "t": 0}, {}, "both `start` and `data`"),
        ({"a": 1, "k": "x"}, {}, "input 'k'"),
        (DECAY[1], {"lowr": {}}, "no option 'lowr'.*lower"),
        (DECAY[1], {"lower": 0}, "must map"),
        (DECAY[1], {"lower": {"b": 0}}, "'lower' names 'b'"),
        (DECAY[1], {"max_iterations": 0}, "max_iterations cannot be 0"),
    ],
)
def test_a_mistake_is_named_and_spoils_nothing(blocking, start, options, words):
    with pytest.raises(tw.TapewireError, match=words):
        blocking.fit(DECAY[0], start, DECAY[2], **options)


async def test_progress_comes_by_every_transport_and_cancel_ends_the_work(any_ctx):
    reports = asyncio.Queue()
    running = asyncio.ensure_future(any_ctx.minimize(*LONG, max_iterations=10**9, progress=reports.put_nowait))
    first, second = await reports.get(), await reports.get()
    assert first.stage == "searching" and second.done >= first.done and second.value <= first.value
    await any_ctx.cancel()
    with pytest.raises(tw.CancelledError):
        await running


@pytest.mark.parametrize("transport", ["auto", "http"])
def test_the_work_ends_with_its_wait(url, transport):
    def impatient(_):
        raise InterruptedError

    with tw.connect_blocking(url, transport=transport) as ctx:
        with pytest.raises(InterruptedError):
            ctx.minimize(*LONG, max_iterations=10**9, progress=impatient)
        ctx.sync()
        deadline = time.monotonic() + 20
        while ctx.stats()["bytes_live"]:  # the search holds its start
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_a_posterior_converts_to_arviz(blocking):
    model = "normal_lpdf(m, 3, 2) + sum(exponential_lpdf(v, 1))", {"m": 0, "v": [1, 1, 1]}
    found = blocking.sample(*model, lower={"v": 0}, chains=2, warmup=200, draws=400, seed=1)
    assert found.summary["m"]["mean"] == pytest.approx(3, abs=0.4) and found.seed == 1
    np.testing.assert_allclose(found.summary["v"]["mean"], found.draws["v"].mean((0, 1)))
    assert "v[2]" in str(found)
    posterior = found.to_arviz().posterior
    assert posterior["v"].dims[:2] == ("chain", "draw")
    np.testing.assert_array_equal(posterior["v"], found.draws["v"])
