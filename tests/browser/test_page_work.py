"""Nothing loses the user's work: a reload, an example, a stray key, or a service that is down."""

import pytest
from playwright.sync_api import expect

TABLE = "x;Mass\n1;2,5\n2;4,5\n9;9\n"


def start_work(user):
    user.choose(TABLE.encode("utf-16"))
    user["#csv-details summary"].click()
    user["#csv-options"].fill("last_line=3")
    user.enter("sum((a*x + b - mass)^2)", a="2", b="0")
    user.press("Use the column “Mass”")
    user.wait().page.get_by_label("Differentiate for a").uncheck()
    user.wait()["#along"].select_option("a")
    user.wait().plot_between(1, 7)
    check_work(user)


def check_work(user):
    assert user.wait().results() == [0.5, -2]
    assert user.plot_range() == ("a", 1, 7)
    assert user.sources() == {"a": "typed", "x": "column", "b": "typed", "mass": "column"}


def test_a_reload_keeps_the_work(user):
    start_work(user)
    code = user.copy("R")
    check_work(user.reload())
    assert user["#code"].text_content() == code
    assert user.page.evaluate("[localStorage.length, document.cookie, location.search, location.hash]") == [
        0,
        "",
        "",
        "",
    ]


def test_an_example_sets_the_work_aside(user):
    user.press("Softmax")
    expect(user.wait()["#back-to-work"]).to_be_hidden()
    user.press("Wave")
    start_work(user.wait())
    user.press("Line loss")
    user.wait().reload().press("Softmax")
    user.wait().press("Back to my work")
    check_work(user)


def test_data_that_the_tab_has_no_room_for_is_asked_for_again(user):
    user.enter("sum(x)")
    user.choose(b"x\n" + b"1\n" * 900_000, "long.csv")
    assert user.reload().results() == [900_000]
    user.page.evaluate("sessionStorage.clear(); sessionStorage.filler = 'x'.repeat(4e6)")
    assert "could not be read" in user.reload().problem()
    assert "long.csv" in user["#csv-problem"].text_content()
    assert user["#formula"].input_value() == "sum(x)"


def test_kept_work_that_makes_no_sense_gives_the_first_example(user):
    answers = user.results()
    user.page.add_init_script('sessionStorage[\'tapewire work\'] = \'{"work": {"formula": "7"}}\'')
    assert user.reload().results() == answers


def test_a_stray_key_does_not_discard_the_file_but_a_table_does(user):
    user.enter("sum(x)")
    user.choose(b"x\n1\n2\n")
    user.type_at_end("#csv", " a\n")
    assert user.results() == [3]
    assert "run.csv" in user["#csv"].get_attribute("placeholder")
    user.paste("x\n5\n6\n")
    assert user.results() == [11]


@pytest.mark.parametrize(
    "fail",
    [lambda route: route.abort(), lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>")],
    ids=["no connection", "a proxy's error"],
)
@pytest.mark.parametrize("path", ["v1/**", "columns*", "v1/grad"])
def test_a_service_that_is_down_is_named_and_the_page_recovers_by_itself(user, fail, path):
    user.enter("sum(x)")
    user.page.route(f"**/{path}", fail)
    user.paste("x\n1\n2\n")
    assert "The service does not answer" in user.problem()
    expect(user["#csv-problem"]).to_be_hidden()
    user.page.unroute(f"**/{path}")
    assert user.wait("ready").results() == [3]
    expect(user["#problem"]).to_be_hidden()
