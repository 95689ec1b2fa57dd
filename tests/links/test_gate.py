"""One busy source cannot keep others from their handshakes."""

from tests.simulation.world import Clock
from tunnel.address import Address
from tunnel.events import Events
from tunnel.identity import Identity
from tunnel.limits import MAX_HANDSHAKES, QUIC_HANDSHAKES_PER_SECOND
from tunnel.links.connection import Connection, ignore
from tunnel.links.gate import Gate


class Silent(Connection):
    transport = "tls"
    send = _let_go = ignore


def test_the_addresses_of_one_ipv6_network_count_as_one_source():
    gate = Gate(Clock(0), Events(), Identity(), 1, ignore)
    honest = Silent(Address("2001:db8:1::1", 1), 0)
    crowd = [Silent(Address(f"2001:db8:2::{number:x}", 1), 0) for number in range(2000)]
    for connection in (honest, *crowd):
        gate.take(connection)
    assert not honest.closed
    assert gate.has_time_for_tls(honest.remote.host)
    assert not gate.has_time_for_tls("2001:db8:2::ffff")
    assert sum(not each.closed for each in crowd) == MAX_HANDSHAKES - 1


def test_a_source_that_floods_quic_gets_only_the_time_that_others_leave():
    clock = Clock(0)
    gate = Gate(clock, Events(), Identity(), 1, ignore)
    flooder, honest = [], []
    for step in range(10_000):
        clock.now += 0.001
        flooder.append(gate.has_time_for_quic("192.0.2.1"))
        if step % 200 == 0:
            honest.append(gate.has_time_for_quic("192.0.2.2"))
    assert all(honest)
    assert 9 < sum(flooder + honest) / QUIC_HANDSHAKES_PER_SECOND < 10.5
