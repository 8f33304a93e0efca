"""Takes the pictures of the page that the docs show. It needs what `make browser` installs, and a running service."""

import os
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

DOCS = Path(__file__).parent.parent / "docs"
# Each file's example, and the card under which the picture ends.
PICTURES = {"page.png": ("Line loss", "#code-card"), "page-fit.png": ("Decay fit", "#figures-card")}
WIDTH = 1140


def main(url: str = "http://127.0.0.1:8000") -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(os.environ.get("CHROMIUM", "chromium")))
        page = browser.new_page(viewport={"width": WIDTH, "height": 800})
        page.goto(url)
        for name, (example, card) in PICTURES.items():
            page.get_by_role("button", name=example, exact=True).click()
            page.locator("body[data-state=ready]").wait_for()
            box = page.locator(card).bounding_box()
            assert box is not None
            height = box["y"] + box["height"] + 12
            page.screenshot(path=DOCS / name, full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": height})


if __name__ == "__main__":
    main(*sys.argv[1:])
