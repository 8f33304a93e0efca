"""Fit and Sample. Tables are checked against SciPy and closed forms, and curves are read off the figures' axes."""

import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy import optimize, stats
from test_page_snippets import RUNNERS, run

T = np.array([3, 0, 0.5, 1, 2, 2, 4.5, 6])
Y = np.array([1.3, 5.1, 3.8, 3.2, 1.8, 2.1, 0.4, 0.3])
SIGMA = np.array([0.1, 0.3, 0.2, 0.2, 0.1, 0.4, 0.1, 0.2])
TABLE = "t,y,sigma\n" + "".join(f"{t},{y},{sigma}\n" for t, y, sigma in zip(T, Y, SIGMA, strict=True))


def decay(t, a, k):
    return a * np.exp(-k * t)


@pytest.fixture
def fitter(user):
    user.choose(TABLE.encode())
    return user.choose_task("Fit")


def estimate(user, formula=None, button="Fit"):
    if formula:
        user.enter(formula)
    user.press(button)
    assert user.wait("ready|failed")["body"].get_attribute("data-state") == "ready", user.problem()
    return table_of(user)


def table_of(user):
    rows = (row.split("\t") for row in user["#estimates tbody tr"].all_inner_texts())
    return {name: [float(x) for cell in cells if cell != "none" for x in cell.split(" to ")] for name, *cells in rows}


def drawn(user, selector):
    """The points of a path, in the data's units."""
    picture = user["#figures > svg"].filter(has=user[selector])
    x_of = user.axis(user["#figures .x-tick"].all()[:-1], "x", 0)
    y_of = user.axis(picture.locator(".y-tick").all(), "y", 4)
    pixels = np.array(re.findall(r"[ML](\S+) ([-\d.]+)", picture.locator(selector).get_attribute("d")), float)
    return x_of(pixels[:, 0]), y_of(pixels[:, 1])


def test_the_table_and_the_curve_are_right_however_the_residuals_are_written(fitter):
    for formula, sigma, sign in [
        ("a*exp(-k*t) - y", None, 1),
        ("y - a*exp(-k*t)", None, -1),
        ("model = a*exp(-k*t)\n(y - model) / sigma", SIGMA, -1),
    ]:
        best, covariance = optimize.curve_fit(decay, T, Y, [5, 0.5], sigma, xtol=1e-12)
        errors = np.sqrt(np.diag(covariance))
        found = estimate(fitter, formula)
        expected = np.column_stack([best, errors, *stats.t.interval(0.95, len(T) - 2, best, errors)])
        assert (abs(np.array([found["a"], found["k"]]) / expected - 1) < [1e-4, 5e-3, 1e-4, 1e-4]).all()
        assert "Converged" in fitter["#verdict"].text_content()
        assert not fitter.cautions()
        t, curve = drawn(fitter, ".curve")
        assert len(t) > 200
        np.testing.assert_allclose(curve, decay(t, *best), atol=0.005)
        np.testing.assert_allclose(drawn(fitter, ".measured"), [T, Y], atol=0.02)
        residuals = sign * (decay(T, *best) - Y) / (1 if sigma is None else sigma)
        np.testing.assert_allclose(drawn(fitter, ".residuals")[1], residuals, atol=0.02)


def test_a_curve_is_drawn_only_where_it_is_known(fitter):
    def figures(formula):
        estimate(fitter, formula)
        return [kind for kind in ("curve", "crosses", "residuals") if fitter[f"#figures .{kind}"].count()]

    assert figures("a*t + b - y") == ["curve", "residuals"]
    assert fitter["#figures .title"].first.text_content() == "y, and the fitted curve"
    assert figures("log(y) - a - b*t") == figures("y - a*roll(y, 1) - b") == ["residuals"]
    assert figures("a*(t - mean(t)) + b - y") == figures("a*t + b*sigma - y") == ["crosses", "residuals"]
    design = np.column_stack([T, SIGMA])
    np.testing.assert_allclose(drawn(fitter, ".crosses")[1], design @ np.linalg.lstsq(design, Y)[0], atol=0.02)
    fitter.paste("dose,y\n0.01,0.1\n0.1,0.8\n1,5.1\n10,9\n100,10\n")
    assert figures("a*dose / (b + dose) - y") == ["curve", "residuals"]
    *ticks, label = fitter["#figures .x-tick"].all()
    assert label.text_content() == "dose (log scale)"
    dots = re.findall(r"M(\S+)", fitter[".measured"].get_attribute("d"))
    assert [tick.text_content() for tick in ticks] == ["0.01", "0.1", "1", "10", "100"]
    assert [float(tick.get_attribute("x")) for tick in ticks] == pytest.approx(list(map(float, dots)), abs=0.3)


def test_warnings_and_not_converging_stand_above_the_table(fitter):
    fitter.enter("a*exp(-k*t) - y")
    fitter.page.get_by_label("Upper bound of a").fill("4")
    assert estimate(fitter)["a"][0] == 4
    assert "bound" in fitter.cautions()[0]
    fitter["[name=max_iterations]"].fill("1")
    expect(fitter.wait()["#outdated"]).to_be_visible()
    expect(fitter["#copy"]).to_be_disabled()
    estimate(fitter.reload())
    assert fitter.page.get_by_label("Upper bound of a").input_value() == "4"
    assert fitter["#verdict"].text_content().startswith("Not converged")
    tops = [fitter[part].bounding_box()["y"] for part in ("#verdict", "#cautions", "#estimates")]
    assert tops == sorted(tops)
    fitter.page.get_by_label("Lower bound of k").fill("none")
    assert "lower bound of k" in fitter.wait().problem()


def test_a_newcomers_habits_get_a_way_forward(user):
    user.paste(TABLE)
    for formula in ("y = a + b*t", "y ~ a + b*t"):
        user.enter(formula)
        assert user["#problem button"].text_content() == "Write y - (a + b*t)"
    user.press("Write y - (a + b*t)")
    line = estimate(user.wait())
    np.testing.assert_allclose([line["b"][0], line["a"][0]], np.polyfit(T, Y, 1), 1e-4)
    assert estimate(user, "sum((a + b*t - y)^2)") == {name: row[:1] for name, row in line.items()}
    assert "minimizes" in user.cautions()[0]
    user.enter("a + b*t")
    assert "subtract" in user.cautions()[0]
    user.enter("y ~ normal(a, b)")
    assert "normal_lpdf" in user.problem()
    user.choose_task("Sample").enter("a + b*t - y")
    assert "log density" in user.problem()


def test_a_likelihood_has_errors_on_request_in_every_language(fitter, tmp_path_factory):
    fitter.enter("-sum(normal_lpdf(y, m, 2))")
    fitter.page.get_by_label("negative log-likelihood").check()
    fitter.page.get_by_label("Lower bound of m").fill("-inf")
    error = 2 / np.sqrt(len(Y))
    assert estimate(fitter)["m"] == pytest.approx([Y.mean(), error, *stats.norm.interval(0.95, Y.mean(), error)], 1e-3)
    for language in RUNNERS:
        assert "0.707106" in run(language, fitter.copy(language), tmp_path_factory.mktemp("copied"))


def test_a_sample_is_drawn_and_its_copy_gives_the_same_draws(user, tmp_path_factory):
    user.choose_task("Sample").enter("binomial_lpmf(7, 10, p)", p="0.5")
    user.page.get_by_label("Lower bound of p").fill("0")
    user.page.get_by_label("Upper bound of p").fill("1")
    user["[name=draws]"].fill("300")
    mean, sd, *_ = estimate(user, button="Sample")["p"]
    assert [mean, sd] == pytest.approx([stats.beta(8, 4).mean(), stats.beta(8, 4).std()], abs=0.04)
    expect(user[".trace"]).to_have_count(4)
    printed = {language: run(language, user.copy(language), tmp_path_factory.mktemp("copied")) for language in RUNNERS}
    draws = np.array(json.loads(printed["curl"])["draws"]["p"])
    assert draws.mean() == pytest.approx(mean, abs=1e-5)
    assert all(f"{draws.mean():.14f}"[:10] in text for text in printed.values())
    heights = np.array(user[".bar"].evaluate_all("all => all.map(bar => bar.height.baseVal.value)"))
    room = np.ptp(draws) / 14
    counts, _ = np.histogram(draws, 30, (draws.min() - room, draws.max() + room))
    np.testing.assert_allclose(heights / heights.max(), counts / counts.max(), atol=1e-3)


def test_long_work_shows_itself_and_is_cancelled(user):
    user.page.route("**/v1/sample", lambda route: None)  # it never answers
    user.press("Posterior")
    expect(user.wait("running")["#progress"]).to_be_visible()
    with user.page.expect_event("requestfailed", lambda request: request.url.endswith("/v1/sample")):
        user.press("Cancel")
    expect(user.wait("waiting")["#run-status"]).to_have_text("Cancelled.")
    expect(user["#run"]).to_be_focused()


def test_the_examples_run_and_fit_a_phone(visit, url):
    user = visit(url, viewport={"width": 320, "height": 700}).wait("ready")
    user.press("Decay fit")
    assert list(table_of(user.wait("ready"))) == ["a", "k", "c"]
    assert not user.cautions()
    assert user.page.evaluate("document.documentElement.scrollWidth") <= 320
    user.press("Posterior")
    assert table_of(user.wait("ready"))["mu"][0] == pytest.approx(4.7, abs=0.1)
    assert user.page.evaluate("document.documentElement.scrollWidth") <= 320
    user.press("Wave")
    assert len(user.wait().results()) == 3
    expect(user["#figures-card"]).to_be_hidden()


def test_complex_residuals(fitter):
    table = estimate(fitter, "a + 1j * b * t - (y + 1j * sigma)")
    assert [table[name][0] for name in "ab"] == pytest.approx([Y.mean(), T @ SIGMA / (T @ T)], rel=1e-4)
    assert "real parts, then imaginary parts" in fitter["#figures"].text_content()
