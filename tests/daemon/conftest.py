import pytest

from tests.daemon.site import Site
from tests.lab.lab import Lab


@pytest.fixture
def site(loopback):
    return Site(loopback)


@pytest.fixture(scope="module")
def shared_site():
    """For tests that change nothing. JSON logs; metrics on ports 9101 (relay) and 9102."""
    with Lab() as lab:
        logs = ("--log-format", "json")
        yield Site(
            lab.unplugged_host("local"),
            relay_flags=("--metrics", "127.0.0.1:9101", *logs),
            agent_flags=("--metrics", "127.0.0.1:9102", "--transport", "quic", *logs),
        )
