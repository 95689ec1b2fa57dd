"""Real etcd stores, shared by the registry's tests."""

import pytest

from tests.lab.lab import Lab
from tests.registry.sites import Site, start_store, store_settings
from tunnel.demo.etcd import encode


@pytest.fixture(scope="session")
def running_etcds():
    with Lab() as lab:
        started = {}

        def get(version):
            if version not in started:
                started[version] = start_store(lab.loopback(f"etcd-{version}"), version)
            return started[version]

        yield get


def _emptied(member):
    member.call("kv/deleterange", key=encode("/"), range_end=encode("0"))
    with member.host.inside():
        yield member


@pytest.fixture
def etcd(running_etcds):
    yield from _emptied(running_etcds("3.5"))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def shared(tmp_path, etcd):
    return Site(tmp_path, **store_settings(etcd))


@pytest.fixture(
    params=["sqlite", *(pytest.param(v, marks=pytest.mark.lab) for v in ("3.4", "3.5"))]
)
def each_site(request, tmp_path, running_etcds):
    if request.param == "sqlite":
        yield Site(tmp_path)
        return
    for member in _emptied(running_etcds(request.param)):
        yield Site(tmp_path, **store_settings(member))
