import pytest

from tests.lab.lab import Lab
from tests.scenarios.limits.site import Site


@pytest.fixture(scope="module")
def site():
    """All on one unplugged host. A test leaves the relay, `a` and `b` as it found them."""
    with Lab() as lab:
        host = lab.unplugged_host("all")
        yield Site(lab, host, host, host)
