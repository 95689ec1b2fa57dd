"""Opening and closing listeners, and bounding the connections that have yet to speak."""

import socket

import pytest
import trio

from tunnel.address import Address, UnixAddress
from tunnel.entrances import limits
from tunnel.entrances.configured import ConfiguredListeners
from tunnel.entrances.connect_http import ConnectParser
from tunnel.entrances.opening import Flaw, Openings
from tunnel.entrances.virtual import VirtualListeners
from tunnel.errors import TunnelError
from tunnel.io.listening import bind_tcp
from tunnel.io.loop import Loop
from tunnel.io.own_addresses import OwnHost
from tunnel.protocol.directory import Node, Role, Service, Target

ONE, TWO, THREE = (Address("127.0.0.1", port) for port in (7001, 7002, 7003))


@pytest.fixture
def host(lab):
    host = lab.unplugged_host("host")
    with host.inside():
        yield host


def is_listening(port, host="127.0.0.1"):
    with socket.socket() as sock:
        return sock.connect_ex((host, port)) == 0


def hang_up(*arguments):
    arguments[-2].close()


def nodes_at(**ports):
    nodes = [Node(name, Role.MEMBER, services=(Service("s", ports[name]),)) for name in ports]
    return {node.name: node for node in nodes}


def on_all_addresses(node):
    return {Address("::", each.port): Target(node.name, each.name) for each in node.services}


async def until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


def test_settings_that_cannot_be_bound_leave_the_old_listeners(host):
    listeners = ConfiguredListeners(Loop())
    listeners.apply({ONE: hang_up})
    host.listen(THREE.port)
    with pytest.raises(TunnelError, match="7003"):
        listeners.apply(dict.fromkeys([Address("0.0.0.0", ONE.port), TWO, THREE], hang_up))
    assert is_listening(ONE.port)
    assert not is_listening(ONE.port, "127.0.0.2") and not is_listening(TWO.port)
    listeners.close()
    assert not is_listening(ONE.port)


def test_a_listener_may_be_spelt_anew_as_localhost(host):
    listeners = ConfiguredListeners(Loop())
    for address in (ONE, Address("localhost", ONE.port), ONE):
        listeners.apply({address: hang_up})
        assert is_listening(ONE.port)
    listeners.close()


def test_socket_file_replaces_only_an_abandoned_one(tmp_path):
    path, listeners = tmp_path / "p", ConfiguredListeners(Loop())
    wanted = {UnixAddress(str(path)): hang_up}
    path.write_text("precious")
    with pytest.raises(TunnelError, match="already in use"):
        listeners.apply(wanted)
    assert path.read_text() == "precious"

    path.unlink()
    with socket.socket(socket.AF_UNIX) as living:
        living.bind(str(path))
        living.listen()
        with pytest.raises(TunnelError, match="already in use"):
            listeners.apply(wanted)
    listeners.apply(wanted)
    listeners.close()
    assert not path.exists()


def test_only_changed_nodes_are_looked_at_and_a_port_may_change_hands(host):
    loop, accepted, asked = Loop(), [], []

    def accept(target, sock, _):
        accepted.append(target.node)
        sock.close()

    def addresses_of(node):
        asked.append(node.name)
        return on_all_addresses(node)

    async def story():
        listeners = VirtualListeners(loop, OwnHost(), accept, pytest.fail)
        listeners.apply(nodes_at(a=7001, b=7002, c=7003), addresses_of, rules_changed=True)
        listeners.apply(nodes_at(a=7001, d=7002), addresses_of, rules_changed=False)
        assert asked == ["a", "b", "c", "d"]
        assert is_listening(7002) and not is_listening(7003)
        await until(lambda: accepted == ["d"])
        listeners.close()

    loop.run(story)


def test_taken_port_is_reported_once_and_bound_when_it_is_free(host):
    loop, reports = Loop(), []

    async def story():
        listeners = VirtualListeners(
            loop, OwnHost(), hang_up, lambda target, _: reports.append(target.node)
        )
        with host.listen(7001, "0.0.0.0"), host.listen(7001, "::"):
            for _ in range(2):
                listeners.apply(nodes_at(a=7001), on_all_addresses, rules_changed=True)
        await until(lambda: is_listening(7001, "127.0.0.2"))
        listeners.close()

    loop.run(story)
    assert reports == ["a"]


def test_source_with_the_most_idle_connections_loses_its_oldest(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPENINGS", 3)
    openings, cut = Openings(Loop()), []
    pairs = [socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK) for _ in range(6)]
    for number, (sock, _) in enumerate(pairs):
        source = "flood" if number else "patient"
        openings.read(
            sock, source, ConnectParser(), lambda why, n=number: cut.append((n, why.flaw))
        )
    assert cut == [(number, Flaw.CROWDED) for number in (1, 2, 3)]
    openings.close()
    assert [sock.fileno() < 0 for sock, _ in pairs] == [True, False, False, False, True, True]
    for pair in pairs:
        for sock in pair:
            sock.close()


def test_a_client_whose_host_vanishes_is_probed(host):
    with bind_tcp(ONE) as listener, socket.create_connection((ONE.host, ONE.port)):
        listener.settimeout(30)
        with listener.accept()[0] as client:
            assert client.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert client.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) <= 60
