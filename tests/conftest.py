import gc

import httpx
import pytest
from support import Caller, serving

import tapewire.client as tw


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks thousands of test items


@pytest.fixture(scope="session")
def url():
    """A service in a process of its own, on a loopback port."""
    with serving() as service:
        yield service.url


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=30, trust_env=False) as client:
        yield client


@pytest.fixture
def caller(http):
    context = Caller(http)
    yield context
    http.delete(context.path)


@pytest.fixture(params=["websocket", "http", "embedded"])
async def any_ctx(request, url):
    """A client connection by each way that commands can travel."""
    options = {"transport": "http"} if request.param == "http" else {}
    async with tw.connect(None if request.param == "embedded" else url, **options) as context:
        assert context.transport == request.param
        yield context


@pytest.fixture
async def ctx(url):
    async with tw.connect(url) as context:
        yield context


@pytest.fixture
def blocking(url):
    """A blocking connection, whose work must all have succeeded by the end of the test."""
    with tw.connect_blocking(url) as context:
        yield context
        context.sync()


@pytest.fixture(scope="session")
def native_url():
    with serving("--compile", "always") as service:
        yield service.url


@pytest.fixture(scope="module", params=["url", "native_url"], ids=["plain", "native"])
def either_tier(request):
    """A blocking connection to a service whose plans start plain, or to one whose plans are all native."""
    with tw.connect_blocking(request.getfixturevalue(request.param)) as context:
        yield context
