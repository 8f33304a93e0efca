"""Formulas and their inputs: the answers, the faults and the graph."""

import math

import numpy as np
import pytest
from playwright.sync_api import expect

MARKUP = '<img src="x" onerror="document.title = 1"><b id="made">'


def test_it_opens_on_a_working_example(user):
    x, k = 0.8, 3
    bell, sin, cos = math.exp(-(x**2) / 4), math.sin(k * x), math.cos(k * x)
    assert user.results() == pytest.approx([bell * sin, bell * (k * cos - x / 2 * sin), bell * x * cos], rel=1e-13)


def test_a_jacobian_and_the_plot_of_one_of_its_elements(user):
    user.press("Softmax")
    value, by_z, _ = user.wait().results()
    p = np.exp(np.array([1, 2, 0.5]) / 0.8)
    p /= p.sum()
    np.testing.assert_allclose(value, p)
    np.testing.assert_allclose(by_z, (np.diag(p) - np.outer(p, p)) / 0.8)
    user["#element"].select_option("value[2]")
    user["#along"].select_option("z[1]")
    shown = user.wait()[".readout"].all_text_contents()
    assert shown == [f"{p[2]:.5g} at z[1] = 2", f"{-p[2] * p[1] / 0.8:.5g} at z[1] = 2"]


def test_only_what_is_ticked_is_differentiated_for(user):
    user.enter("sum(a * v)", a="2", v="[[1, 2], [3, 4]]")
    assert user.results() == [20, 10, [[2, 2], [2, 2]]]
    user.page.get_by_label("Differentiate for v").uncheck()
    assert user.wait().results() == [20, 10]


def test_e_starts_as_eulers_number(user):
    user.enter("e^x", x="2")
    assert user.results() == pytest.approx([math.exp(2)] * 2)


@pytest.mark.parametrize(
    ("formula", "x", "shown"),
    [
        ("1 / x", "0", ["Infinity", "-Infinity"]),
        ("1 / x", "-0", ["-Infinity", "-Infinity"]),
        ("sqrt(x)", "-1", ["NaN", "NaN"]),
        ("2 * x", "-inf", ["-Infinity", "2"]),
        ("x + 1", "[nan, inf]", ["[NaN, Infinity]", "[[1, 0],\n [0, 1]]"]),
        ("x", "5e-324", ["5e-324", "1"]),
        ("x", "1.7e308", ["1.7e+308", "1"]),
        ("x", "\N{MINUS SIGN}π", ["-3.141592653589793", "1"]),
        ("x", "602214076000000000000000", ["6.02214076e+23", "1"]),
        ("x > 1", "2", ["true", "0"]),
    ],
)
def test_numbers_at_the_edges(user, formula, x, shown):
    user.enter(formula, x=x)
    assert user.wait("ready")["#results dd"].all_text_contents() == shown


@pytest.mark.parametrize(
    ("formula", "place", "fault"),
    [
        ("x + * 2", "column 5", "*"),
        ("r = x\nsum(r * zine(x))", "line 2, column 9", "z"),
        ("\U0001d465 + $", "column 5", "$"),
        ("x @ x", "column 3", "@"),
    ],
)
def test_a_fault_is_pointed_at(user, formula, place, fault):
    user.enter(formula)
    assert place in user.problem()
    assert user["#problem mark"].text_content() == fault
    user["#problem button"].press("Enter")
    user.page.keyboard.insert_text("?")
    assert user["#formula"].input_value() == formula.replace(fault, "?")
    user.enter("x", x="3")
    assert user.results() == [3, 1]
    expect(user["#problem"]).to_be_hidden()


def test_an_input_that_is_no_number_is_not_guessed_at(user):
    faults = {"1,5": "1.5", "": "missing", "0x10": "0x10", "[[1], 2]": "rows", "1e999": "float64"}
    faults |= {"[1,000]": "comma", "[1,5, 2,5]": "comma", "9007199254740993": "9007199254740992"}
    for text, words in faults.items():
        user.enter("x", x=text)
        assert words in user.problem()
        expect(user.field("x")).to_have_attribute("aria-invalid", "true")


def test_users_text_is_shown_as_text(user):
    user.enter(f"x # {MARKUP}", x=MARKUP.replace(" ", "/"))
    assert MARKUP.replace(" ", "/") in user.problem()
    user.field("x").fill("1")
    user.paste(f"{MARKUP}\nx;<i>y</i>;<u>note</u>\n1;2;<s>a</s>\n3;4;b\n")
    assert all(text in user["#csv-report"].text_content() for text in (MARKUP[:15], "<i>y</i>", "<u>note</u>"))
    assert "<img src=" in user["#code"].text_content()
    user.enter("<i>x</i>")
    assert "<i>x</i>" in user.problem()
    assert user["main :is(img, i, u, s, #made)"].count() == 0


def test_a_late_reply_never_replaces_a_newer_one(visit, url):
    user, held = visit(url).wait("ready"), []
    # The reply must really arrive, as one does that was already on its way.
    user.page.evaluate("() => { const real = fetch; fetch = (to, { signal, ...rest }) => real(to, rest); }")
    user.page.route("**/v1/grad", lambda route: held.append(route), times=1)
    with user.page.expect_request("**/v1/grad"):
        user["#formula"].fill("111")
    expect(user["#copy"]).to_be_disabled()
    user.enter("222")
    with user.page.expect_request_finished(lambda request: request == held[0].request):
        held[0].continue_()
    user.page.wait_for_timeout(300)
    assert user.results() == [222]
    assert "222" in user["#code"].text_content()


def test_the_services_warnings_stand_beside_the_answer(user):
    def with_warning(route):
        route.fulfill(json=route.fetch().json() | {"warnings": [MARKUP]})

    user.page.route("**/v1/grad", with_warning, times=1)
    user["#formula"].fill("2 * x")
    assert user.wait().cautions() == [MARKUP]
    user.enter("3 * x")
    assert user.cautions() == []


def test_an_answer_that_is_outdated_says_so(user):
    expect(user["#outdated"]).to_be_hidden()
    user.enter("x +")
    expect(user["#outdated"]).to_be_visible()


def test_every_function_is_listed(user, http):
    user.page.get_by_text("Functions", exact=True).click()
    listed = [f"{entry['signature']} {entry['doc']}" for entry in http.get("/v1/library").json()["functions"]]
    assert sorted(user["#functions li"].all_text_contents()) == sorted(listed)
    user.page.get_by_text("Densities", exact=True).click()
    expect(user["#functions"].get_by_text("normal_lpdf", exact=True)).to_be_visible()


def test_the_graph_shows_each_op_and_edge(user):
    user.enter("sum(tanh(w * v))", v="[1, 2, 3]")
    assert sorted(user["#graph .node title"].all_text_contents()) == [
        "Mul: float64[3]",
        "Sum: float64[]",
        "Tanh: float64[3]",
        "v: float64[3]",
        "value: float64[]",
        "w: float64[]",
    ]
    assert user["#graph .edge"].count() == 5
