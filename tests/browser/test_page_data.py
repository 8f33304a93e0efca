"""A CSV's way into a formula."""

import pytest
from playwright.sync_api import expect
from support import answer

LOSS = "sum((a*x - y)^2)"
# At a = 1, for x = 1, 2 and y = 2.5, 4.5.
ANSWER = [8.5, -13]


def test_the_example_with_data(user):
    user.press("Line loss")
    residuals = [x - y for x, y in enumerate([1.1, 2.9, 5.2, 6.8, 9.1])]
    sums = [sum(r * r for r in residuals), sum(2 * r * x for x, r in enumerate(residuals)), 2 * sum(residuals)]
    assert user.wait().results() == pytest.approx([total / 5 for total in sums])


def test_a_pasted_csv_leaves_no_context_behind(user, http):
    before = answer(http.get("/v1/contexts"))["contexts"]
    user.enter(LOSS)
    user.paste("Run of 3 May\nx\ty\n1\t2,5\n2\t4,5\n")
    assert user.results() == ANSWER
    assert "Skipped line 1, “Run of 3 May”" in user["#csv-report"].text_content()
    assert len(answer(http.get("/v1/contexts"))["contexts"]) == len(before)
    user.press("Clear")
    assert len(user.wait().results()) == 4


def test_a_chosen_file_keeps_its_encoding(user):
    user.enter(LOSS.replace("y", "Größe"))
    content = "x;Größe\r\n1;2,5\r\n2;4,5\r\n".encode("utf-16")
    with user.page.expect_file_chooser() as chooser:
        user.press("Choose a file")
    chooser.value.set_files({"name": "run.csv", "mimeType": "application/vnd.ms-excel", "buffer": content})
    expect(user["#csv-report"]).to_contain_text("Größe")
    assert user.wait().results() == ANSWER


def test_a_dropped_file(user):
    user.enter(LOSS)
    dropped = user.page.evaluate_handle(
        "text => { const data = new DataTransfer(); data.items.add(new File([text], 'run.csv')); return data; }",
        "x,y\n1,2.5\n2,4.5\n",
    )
    user["h1"].dispatch_event("drop", {"dataTransfer": dropped})
    assert user.wait().results() == ANSWER


def test_a_refused_csv_gives_no_answer_from_other_numbers(user):
    user.enter(LOSS)
    user.paste("x,y\n1,2.5\n2,\n3,4\n")
    assert "line 3" in user["#csv-problem"].text_content()
    assert "could not be read" in user.problem()


def test_an_option_settles_what_the_file_leaves_open(user):
    user.enter(LOSS)
    user.paste("1,2.5\n2,4.5\n")
    assert "?ids=" in user["#csv-problem"].text_content()
    user["#csv-options"].fill("?ids=x,y")
    assert user.wait().results() == ANSWER
    user["#csv-options"].fill("ids=x,y&dtype=int64")
    assert "float64" in user.wait("failed")["#csv-problem"].text_content()


def test_a_large_file_is_taken_up_to_the_limit(user):
    user.enter(LOSS)
    user.choose(b"x,y\n" + b"1,3\n" * 200_000)
    assert user.results() == [800_000, -800_000]
    assert len(user["#code"].text_content()) < 30_000 < 1_000_000 < len(user.copy("curl"))
    user.choose(b"x,y\n" + b"1,3\n" * 600_000)
    assert "2 MiB" in user["#csv-problem"].text_content()
