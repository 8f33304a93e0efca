"""The plot: its curves, its axis and range, and its numbers."""

import numpy as np
import pytest


def test_the_plot_is_of_the_function_and_its_derivative(user):
    user.enter("sin(2 * x)")
    user.plot_between(-4, 4)
    for panel, exact in [("function", lambda x: np.sin(2 * x)), ("derivative", lambda x: 2 * np.cos(2 * x))]:
        (stroke,) = user.strokes(panel)
        assert stroke[[0, -1], 0] == pytest.approx([-4, 4], abs=1e-3)
        np.testing.assert_allclose(stroke[:, 1], exact(stroke[:, 0]), atol=2e-3)


def test_the_plot_breaks_at_poles_and_where_there_is_no_value(user):
    user.enter("tan(x)")
    user.plot_between(-4, 4)
    assert [stroke[0, 0] for stroke in user.strokes("function")] == pytest.approx([-4, -1.57, 1.57], abs=0.05)
    user.enter("log(x)")
    user.plot_between(-4, 4)
    for panel in ("function", "derivative"):
        assert min(stroke[0, 0] for stroke in user.strokes(panel)) == pytest.approx(0, abs=0.05)
    assert "NaN" in user["#plot-note"].text_content()


def test_a_click_on_the_plot_moves_the_point(user):
    user.enter("x^2")
    user.plot_between(-4, 4)
    place = float(user["#plot .x-tick"].get_by_text("-2", exact=True).get_attribute("x"))
    user["#plot > svg"].click(position={"x": place, "y": 100})
    assert user.wait().results() == [4, -4]


def test_a_plot_that_cannot_be_drawn_leaves_the_answers(user):
    user["#from"].fill("9")
    assert len(user.wait().results()) == 3
    assert "smaller number to a larger" in user["#plot-note"].text_content()
    assert user["#plot svg"].count() == 0


def test_the_axis_is_not_the_name_that_was_typed_first(user):
    user.enter("a")
    user.type_at_end("#formula", " * x^2")
    assert user.plot_range()[0] == "x"
    user["#along"].select_option("a")
    user.type_at_end("#formula", " + t")
    assert user.plot_range()[0] == "a"


def test_a_range_outlasts_an_edit_but_not_another_formula(user):
    user.plot_between(-9, 9)
    user.type_at_end("#formula", " + 1")
    assert user.plot_range() == ("x", -9, 9)
    user.enter("sqrt(x)")
    assert user.plot_range() == ("x", -2.2, 3.8)


@pytest.mark.parametrize("x", [5000, -3e-9])
def test_the_range_follows_an_input_that_leaves_it(user, x):
    user.plot_between(0, 1)
    user.field("x").fill(str(x))
    _, start, end = user.wait().plot_range()
    assert start < x < end and end - start < 5 * abs(x)


def test_a_typed_range_may_leave_the_point_out(user):
    user.plot_between(10, 20)
    assert user.plot_range() == ("x", 10, 20)
    assert "outside the range" in user["#plot-note"].text_content()


def test_a_wave_too_fast_for_the_points_is_pointed_out(user):
    assert "narrow the range" not in user["#plot-note"].text_content()
    user.field("k").fill("190")  # The points then lie on a slow wave.
    assert "narrow the range" in user.wait()["#plot-note"].text_content()


def test_the_numbers_under_the_plot_have_enough_digits(user):
    user.enter("x", x="123456")
    assert user[".readout"].first.text_content() == "123456 at x = 123456"
    user.field("x").fill("1000.00125")
    user.wait().plot_between(1000.001, 1000.002)
    assert user[".readout"].first.text_content() == "1000.00125 at x = 1000.00125"


@pytest.mark.parametrize("width", [320, 1400])
def test_no_exponent_is_cut_off(visit, url, width):
    user = visit(url, viewport={"width": width, "height": 800}).wait("ready")
    user.paste("c\n" + "-1.2345e-100\n" * 9)
    user.enter("1.2345678901234567e-120 * wavelength + sum(c)^2", wavelength="-1.2345e-30")
    assert user["#graph .constant-node text"].all_text_contents() == ["≈1.2345679e-120"]
    user.plot_between("-1.234567e-29", "1.234567e-29")
    numbers = user["#from, #to, .from-csv, .readouts, #results dd"]
    assert numbers.evaluate_all("all => all.map(each => each.scrollWidth - each.clientWidth)") == [0] * 6
    assert user.page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_complex_value_is_shown_whole_and_plotted_by_parts(user):
    user.enter("x - 1j * x^2", x="3")
    assert user["#results dd"].all_inner_texts() == ["3 - 9j", "1 - 6j"]
    user["#element"].select_option("imag(value)")
    user.plot_between(-4, 4)
    (stroke,) = user.strokes("derivative")
    np.testing.assert_allclose(stroke[:, 1], -2 * stroke[:, 0], atol=2e-2)
