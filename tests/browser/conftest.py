import os
import shutil

import pytest
from page_driver import KEYS, Visitor
from playwright.sync_api import expect, sync_playwright
from support import serving

# Left to itself, Chromium calls its makers' services.
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
PATIENCE_MS = 30_000


@pytest.fixture(scope="session")
def browser():
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "install chromium, or name the program in CHROMIUM"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--no-first-run", *OFFLINE])


@pytest.fixture(scope="session")
def keyed_url():
    with serving(*(part for key in KEYS for part in ("--api-key", key))) as service:
        yield service.url


@pytest.fixture
def visit(browser):
    """Opens an address. Any test fails on a script's error, a breach of the policy, or a request to elsewhere."""
    visitors = []

    def open_page(address, **options):
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        visitors.append(Visitor(context.new_page(), address))
        return visitors[-1]

    yield open_page
    for visitor in visitors:
        visitor.page.context.close()
    assert not [fault for visitor in visitors for fault in visitor.faults]


@pytest.fixture
def user(visit, url):
    return visit(url).wait("ready")
