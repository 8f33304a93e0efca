"""Uses the page as a person would, and reads what it shows."""

import json
import re
from urllib.parse import urlsplit

import numpy as np
from playwright.sync_api import expect

KEYS = ("first-key", "second-key")


class Visitor:
    def __init__(self, page, address):
        self.page = page
        self.faults = []
        self._host = urlsplit(address).netloc
        page.on("pageerror", self._note)
        page.on("console", self._check_message)
        page.on("request", self._check_request)
        page.goto(address)

    def _note(self, fault):
        self.faults.append(str(fault))

    def _check_message(self, message):
        is_refusal = message.text.startswith("Failed to load resource") and "/v1/" in message.location["url"]
        if message.type == "error" and not is_refusal:
            self._note(message.text)

    def _check_request(self, request):
        if request.url.startswith("http") and urlsplit(request.url).netloc != self._host:
            self._note(request.url)

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def wait(self, state="ready|failed|waiting"):
        expect(self["body"]).to_have_attribute("data-state", re.compile(f"^({state})$"))
        return self

    def enter(self, formula, **inputs):
        self["#formula"].fill(formula)
        self.wait()
        for name, text in inputs.items():
            self.field(name).fill(text)
        self.wait()

    def paste(self, csv):
        self["#csv"].fill(csv)
        self.wait()

    def choose(self, content, name="run.csv"):
        self["#csv-file"].set_input_files({"name": name, "mimeType": "text/csv", "buffer": content})
        self.wait()

    def choose_task(self, name):
        self.page.get_by_role("radio", name=name, exact=True).check()
        return self.wait()

    def type_at_end(self, selector, text):
        self[selector].press("Control+End")
        self.page.keyboard.type(text)
        self.wait()

    def plot_between(self, start, end):
        self["#from"].fill(str(start))
        self["#to"].fill(str(end))
        self.wait()

    def plot_range(self):
        """The name on the horizontal axis, and its ends."""
        name, *ends = re.search(r"for (.+) from (.+) to (.+)", self["#plot > svg"].get_attribute("aria-label")).groups()
        return name, *map(float, ends)

    def sources(self):
        """Where each name's value is said to come from."""
        return dict(zip(self[".input label"].all_text_contents(), self[".source"].all_text_contents(), strict=True))

    def cautions(self):
        return self["#cautions li"].all_inner_texts()

    def reload(self):
        self.page.reload()
        return self.wait()

    def field(self, name):
        return self.page.get_by_label(f"Value of {name}", exact=True)

    def press(self, button):
        self.page.get_by_role("button", name=button, exact=True).click()

    def give_key(self, key):
        self["#key"].fill(key)
        self["#key"].press("Enter")

    def results(self):
        """The value, then the gradients."""
        assert self["body"].get_attribute("data-state") == "ready", self["#problem"].text_content()
        return [json.loads(text) for text in self["#results dd"].all_text_contents()]

    def problem(self):
        assert self["body"].get_attribute("data-state") == "failed"
        expect(self["#copy"]).to_be_disabled()
        return self["#problem"].text_content()

    def copy(self, language):
        self.page.get_by_role("radio", name=language, exact=True).check()
        self.press("Copy")
        expect(self["#copy"]).to_have_text("Copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def strokes(self, panel):
        """A curve's unbroken pieces, as rows of (x, y) that are read off the axes' labels."""
        x_of = self.axis(self["#plot .x-tick"].all()[:-1], "x", 0)
        y_of = self.axis(self[f".{panel} .y-tick"].all(), "y", 4)
        pieces = self[f".{panel} .curve"].get_attribute("d").replace("h0", "").split("M")[1:]
        pixels = [np.array([point.split() for point in piece.split("L")], float) for piece in pieces]
        return [np.column_stack([x_of(piece[:, 0]), y_of(piece[:, 1])]) for piece in pixels]

    @staticmethod
    def axis(labels, attribute, baseline):
        places = [float(label.get_attribute(attribute)) - baseline for label in labels]
        return np.polynomial.Polynomial.fit(places, [float(label.text_content()) for label in labels], 1)
