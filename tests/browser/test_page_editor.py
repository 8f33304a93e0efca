"""Formulas of several lines: typing them, their inputs, and their faults."""

from playwright.sync_api import expect


def typed(user, *keys):
    """Names of keys start with a capital."""
    user["#formula"].fill("")
    for key in keys:
        (user.page.keyboard.press if key[0].isupper() else user.page.keyboard.type)(key)
    return user["#formula"].input_value()


def test_indentation_follows_the_blocks(user):
    keys = "def f(u):|Enter|if u > 0:  # rising|Enter|u = 2 * u|Enter|Shift+Tab|return u|Enter"
    assert typed(user, *keys.split("|"), "f(x)") == (
        "def f(u):\n    if u > 0:  # rising\n        u = 2 * u\n    return u\nf(x)"
    )
    user.wait().field("x").fill("3")
    assert user.wait().results() == [6, 2]


def test_tab_shifts_lines_and_can_be_undone(user):
    assert typed(user, "a", "Enter", "Tab", "b") == "a\n    b"
    assert typed(user, "a", "Enter", "b", "Control+a", "Tab", "Tab", "Shift+Tab") == "    a\n    b"
    user.page.keyboard.press("Control+z")
    assert user["#formula"].input_value() == "        a\n        b"


def test_the_keyboard_can_always_leave(user):
    for keys in (
        ["x", "Tab"],
        ["x", "Enter", "y", "Tab"],
        ["x", "Enter", "Escape", "Tab"],
        ["x", "Enter", "Shift+Tab"],
    ):
        assert " " not in typed(user, *keys)
        expect(user["#formula"]).not_to_be_focused()


def test_only_names_from_outside_are_inputs(user):
    user.enter("f = lambda u: u * a\ns = 0\nfor v in y:\n    s += grad(f)(v) * v\ns", a="2", y="[1, 2]")
    assert sorted(user.sources()) == ["a", "y"]
    assert user.results()[0] == 6


def test_an_input_can_give_a_size(user):
    user.enter("sum(ones(n)) * x", n="3", x="2")
    user.page.get_by_label("Differentiate for n").uncheck()
    assert user.wait().results() == [6, 3]


def test_a_fault_inside_a_block_is_marked(user):
    user.enter("s = 0\nfor v in [1, 2]:\n    s += dnorm(v)\ns")
    assert "line 3, column 10" in user.problem()
    assert user["#problem button"].text_content() == "    s += dnorm(v)"
    assert user["#problem mark"].text_content() == "d"
    expect(user["#formula"]).to_have_attribute("aria-invalid", "true")
