"""Where each name's value comes from, and names that miss their columns."""

import math

import pytest


def test_each_input_says_where_its_value_comes_from(user):
    user.paste("y\n1\n2\n")
    user.enter("sum(a*x + b - y) * e", a="2")
    assert user.sources() == {"a": "typed", "x": "left over", "b": "assumed", "y": "column", "e": "Euler's e"}
    assert user.cautions() == [
        "b has no column and no typed value, so 1 is assumed.",
        "x has no column and no typed value, so an example's value is used.",
    ]
    user.field("b").fill("0")
    user.field("x").fill("3")
    assert user.wait().cautions() == []


def test_a_column_that_goes_away_leaves_no_silent_1(user):
    user.press("Line loss")
    user.wait().press("Clear")
    assert user.wait().cautions() == ["x and y have no value yet, so 1 is assumed."]


@pytest.mark.parametrize(
    ("name", "heading"),
    [
        ("mass", "mass (kg)"),
        ("x", "X"),
        ("Groesse", "Größe (cm)"),
        ("dt", "Δt"),
        ("theta", "θ"),
        ("temp", "Temperature [K]"),
        ("heigth", "height"),
        ("x₂", "x²"),
    ],
)
def test_a_name_that_misses_its_column_gives_a_question_and_no_answer(user, name, heading):
    user.paste(f"other;{heading}\n1;2\n1;3\n")
    user.enter(f"sum({name})")
    assert f"Did you mean “{heading}”?" in user.problem()
    user.press(f"Use the column “{heading}”")
    assert user.wait().results() == [5]
    assert user.sources() == {name: "column"}


def test_a_chosen_column_can_be_given_up_and_does_not_pass_to_other_data(user):
    user.enter("sum(m)")
    user.paste("M,n\n2,0\n3,0\n")
    user.press("Use the column “M”")
    user.wait().press("Type a value instead")
    assert "Did you mean" in user.wait().problem()
    user.press("Use the column “M”")
    user.wait().paste("M,n\n4,0\n5,0\n")
    assert "Did you mean" in user.problem()
    user.press("Keep this value")
    assert user.wait().results() == [1, 1]
    assert user.cautions() == ["m is the typed value, and not the column “M”."]


@pytest.mark.parametrize("heading", ["Größe", "Δt", "масса", "lambda"])
def test_a_heading_is_a_name_as_it_stands(user, heading):
    user.paste(f"other,{heading}\n1,2\n1,3\n")
    user.enter(f"sum({heading})")
    assert user.results() == [5]


def test_a_heading_that_means_something_else_in_a_formula_is_pointed_out(user):
    user.paste("pi,mass (kg)\n1,2\n1,3\n")
    user.enter("2 * pi")
    assert user.results() == [2 * math.pi]
    assert user.cautions() == ["In the formula, “pi” does not mean the column. For the column, write pi_."]
    user.enter("sum(mass (kg))")
    assert "write mass_kg" in user.problem()


def test_a_click_on_a_column_writes_its_name(user):
    user.paste("other,mass (kg)\n1,2\n1,3\n")
    user.enter("2 * ")
    user[".chips button"].last.click()
    assert user.wait().results() == [[4, 6]]


def test_signs_from_a_document_are_no_inputs(user):
    user.enter("π · x²", x="3")
    assert user.sources() == {"x": "typed"}
    assert user.results() == pytest.approx([9 * math.pi, 6 * math.pi])


def test_a_formula_that_was_probably_meant_otherwise_gets_a_warning(user):
    user.enter("max(v, 0)", v="[-1, -2]")
    assert user.results()[0] == -1
    (warning,) = user.cautions()
    assert "maximum" in warning
    assert user["#cautions code"].all_text_contents() == ["max(v, 0)"]


def test_a_comparison_counts_as_a_number(user):
    user.paste("y\n1\n2\n3\n")
    user.enter("a * sum(y ≥ 2)", a="5")
    assert user.results() == [10, 2]


@pytest.mark.parametrize("letter", ["π", "\N{MATHEMATICAL ITALIC SMALL PI}"])
def test_a_column_headed_pi_takes_the_place_of_the_constant(user, letter):
    user.enter(f"sum({letter} * y)", y="2")
    user.paste("π,y\n1,2\n3,4\n")
    assert user.results() == [14]
    assert user.sources() == {"y": "column", "π": "column"}
    assert "write pi" in user["#inputs"].text_content()
    user.paste("p,y\n1,2\n3,4\n")
    assert user.results() == pytest.approx([6 * math.pi])


@pytest.mark.parametrize(("formula", "value"), [("sum(y) # π", 6), ("π = 2; sum(π * y)", 12), ("pi", math.pi)])
def test_a_column_headed_pi_is_left_out_where_the_formula_does_not_ask_for_it(user, formula, value):
    user.paste("π,y\n1,2\n3,4\n")
    user.enter(formula)
    assert user.results() == [value]
    assert "π" not in user.sources()


@pytest.mark.parametrize(("button", "value"), [("Use the column “π (bar)”", 14), ("Keep this value", 6 * math.pi)])
def test_pi_near_a_heading_gives_a_question(user, button, value):
    user.paste("π (bar),y\n1,2\n3,4\n")
    user.enter("sum(π * y)")
    assert "Did you mean “π (bar)”?" in user.problem()
    user.press(button)
    assert user.wait().results() == pytest.approx([value])


@pytest.mark.parametrize(
    ("name", "heading"),
    [
        ("\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}"),
        ("CO₂", "CO₂"),
        ("\N{INCREMENT}t", "\N{INCREMENT}t"),
        ("Gro\N{COMBINING DIAERESIS}ße", "Größe"),
    ],
)
def test_another_spelling_of_a_name_finds_its_column(user, name, heading):
    user.paste(f"other,{heading}\n1,2\n1,3\n")
    user.enter(f"sum({name})")
    assert user.results() == [5]
    assert user.cautions() == []


def test_columns_that_share_a_heading_are_told_apart(user):
    user.paste("x,x\n1,2\n3,4\n")
    user.enter("sum(x)")
    assert "Several columns are headed “x”" in user.problem()
    user.press("Use the column “x” (x_2)")
    assert user.wait().results() == [6]


def test_a_product_without_its_sign_is_no_input_of_1(user):
    user.enter("πr²")
    assert "Write π*r" in user.problem()
    user.field("πr").fill("3")
    assert user.wait().results() == [9, 6]
    user.paste("x\n1\n2\n")
    user.enter("sum(ax)")
    assert "ax is one name. To multiply, write a*x." in user.cautions()


def test_a_fraction_sign_is_a_number_and_no_input(user):
    user.enter("½ * x", x="3")
    assert user.results() == [1.5, 0.5]


def test_an_italic_e_is_eulers_number_too(user):
    user.enter("\N{MATHEMATICAL ITALIC SMALL E}^x", x="2")
    assert user.results() == pytest.approx([math.e**2] * 2)
