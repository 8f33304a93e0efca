import httpx
import pytest
from support import Caller, serving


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
