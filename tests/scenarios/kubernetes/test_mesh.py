"""An etcd without certificates, whose only way between members is `--mesh`."""

import pytest

from tests.lab.advice import found_cluster
from tests.lab.echo import echoes, serve_echo
from tests.lab.etcd import WriteLoad
from tunnel.demo.processes import wait_for

pytestmark = [pytest.mark.lab, pytest.mark.heavy]

STREAMS_PER_MEMBER = 8  # four with each of two peers


@pytest.fixture(scope="module")
def mesh(module_lab):
    """The agents use no direct path, so every byte crosses the relay."""
    lab = module_lab
    relay = lab.relay()
    agents = [relay.join(lab.hidden_host(name), "--mesh", "--no-direct") for name in "abc"]
    return lab, relay, found_cluster(agents, "--via=mesh", "--no-tls")


def test_a_capture_on_the_internet_shows_none_of_its_keys(mesh):
    lab, relay, (a, b, c) = mesh
    plain_echo = (relay.host.address, serve_echo(relay.host))

    with lab.internet.capture() as capture:
        for number, member in enumerate([a, b, c] * 10):
            member.put(f"private-key-{number}", f"private-value-{number}")
        assert [member.count("private-key-") for member in (a, b, c)] == [30] * 3
        assert echoes(a.host.connect(plain_echo), b"sent in the clear")
        wait_for(lambda: b"sent in the clear" in capture.read_bytes(), "the capture to catch up")

    packets = capture.read_bytes()
    assert a.url.startswith("http://")
    assert b"private-" not in packets
    assert b"HTTP/1.1" not in packets


def test_its_connections_survive_a_restart_of_the_relay(mesh):
    _, relay, members = mesh

    def streams():
        logs = [member.process.log() for member in members]
        return [(log.count("established TCP stream"), log.count("lost TCP stream")) for log in logs]

    wait_for(lambda: all(up - lost == STREAMS_PER_MEMBER for up, lost in streams()), "all streams")
    before = streams()

    with WriteLoad(members[0]) as load:
        wait_for(lambda: load.acknowledged, "a write")
        relay.kill()
        relay.start()
        written = len(load.acknowledged)
        wait_for(lambda: len(load.acknowledged) > written + 20, "writes after the restart")

    assert [load.lost(member) for member in members] == [[], [], []]
    assert streams() == before
