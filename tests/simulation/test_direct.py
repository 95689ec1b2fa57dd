"""Which NATs direct links cross, what they carry, and what the search for one costs."""

import itertools

import pytest

from tests.simulation.cluster import Cluster, Conversation
from tests.simulation.network import NAT_KINDS
from tunnel.limits import BIRTHDAY_PROBES, BIRTHDAY_PROBES_PER_SECOND


def talking(*nats, seed=0):
    cluster = Cluster(seed, 1, ["auto"] * len(nats), nats=nats, direct=True, delay=0.01)
    first, *others = cluster.settle().agents
    for other in others:
        Conversation(cluster, first, other, [10] * 200, [], 1)
    return cluster, first, *others


@pytest.mark.parametrize("nats", list(itertools.product(NAT_KINDS, repeat=2)), ids="-".join)
def test_only_two_symmetric_nats_stay_on_the_relay(nats):
    cluster, a, b = talking(*nats)
    is_direct = cluster.clock.run_until(lambda: a.path_to(b) == b.path_to(a) == "direct", 30)
    assert is_direct == (set(nats) != {"symmetric"})


def test_a_symmetric_nat_meets_a_restricted_one_that_changes_ports_too():
    cluster = Cluster(0, 1, ["auto"] * 2, nats=["symmetric", "port-restricted"], direct=True)
    a, b = cluster.agents
    b.nat.forget()
    cluster.settle()
    Conversation(cluster, a, b, [10] * 200, [], 1)
    assert cluster.clock.run_until(lambda: a.path_to(b) == "direct", 190)


def test_birthday_probes_are_paced_go_to_one_peer_at_a_time_and_back_off():
    cluster, a, *others = talking("port-restricted", "symmetric", "symmetric")
    for other in others:
        other.network.keep_spare = lambda *_: None  # so that no search ends early
    cluster.clock.wait(180)
    probed = a.network.probed
    assert {target.host for _, target in probed} == {other.ip for other in others}
    assert min(target.port for _, target in probed) >= 1024
    second = probed[BIRTHDAY_PROBES_PER_SECOND + 10 :]
    assert all(
        later - earlier >= 1 - 1e-6
        for (earlier, _), (later, _) in zip(probed, second, strict=False)
    )
    runs = [len(list(run)) for _, run in itertools.groupby(probed, lambda each: each[1].host)]
    assert len(runs) <= 12 and len(probed) <= 12 * BIRTHDAY_PROBES


def test_a_peer_cannot_aim_the_probes_at_another_address():
    cluster = Cluster(0, 1, ["auto"] * 2, nats=["port-restricted", "symmetric"], direct=True)
    a, b = cluster.settle().agents
    b.ip = "203.0.113.99"  # what it will be told, and tell, while the relay sees its link elsewhere
    Conversation(cluster, a, b, [10] * 30, [], 1)
    cluster.clock.wait(30)
    assert a.events.counts["direct_failed", ""] and not a.network.probed


@pytest.mark.parametrize("nats", [("none", "symmetric"), ("symmetric", "none"), ("none", "none")])
@pytest.mark.parametrize("udp", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_bulk_takes_tls_on_a_direct_link_when_either_side_can_dial(nats, udp, seed):
    cluster = Cluster(seed, 1, ["auto"] * 2, nats=nats, direct=True, delay=0.01)
    a, b = cluster.settle().agents
    line, to_relay = cluster.line(a, b), cluster.line(a, cluster.daemons[0])
    line.blocks["quic"] = not udp
    Conversation(cluster, a, b, [10] * 30, [], 1)
    cluster.clock.wait(3)
    before = to_relay.carried.total()

    talk = Conversation(cluster, a, b, [2_000_000], [2_000_000], 0)

    assert cluster.clock.run_until(lambda: talk.over, 10)
    assert line.carried["tls"] > 4_000_000
    assert to_relay.carried.total() - before < 20_000


@pytest.mark.parametrize("seed", range(12))
def test_hosts_with_many_addresses_keep_one_quic_connection(seed):
    cluster = Cluster(seed, 1, ["auto"] * 2, nats=["none"] * 2, direct=True, delay=0.01)
    a, b = cluster.settle().agents
    host_at, cluster.line(a, b).jitter = cluster.host_at, 0.005
    aliases = {f"10.{each.lan}.0.{n}": each for each in (a, b) for n in range(1, 8)}
    cluster.host_at = lambda address: aliases.get(address.host) or host_at(address)
    for each in (a, b):
        each.more_ips = [ip for ip, owner in aliases.items() if owner is each]
    Conversation(cluster, a, b, [10] * 10, [], 1)
    cluster.clock.wait(3)
    [link] = [each.link for each in a.core.directs.by_incarnation.values()]
    assert len(link.sound("quic")) == 1


def test_a_transfer_is_intact_from_a_relays_lanes_to_a_direct_link_and_back():
    cluster = Cluster(0, 1, ["auto"] * 2, nats=["none"] * 2, direct=True, delay=0.01)
    a, b = cluster.settle().agents
    direct, relayed = cluster.line(a, b), cluster.line(a, cluster.daemons[0])
    direct.rate = relayed.rate = 250_000
    talk = Conversation(cluster, a, b, [5_000_000], [], 0)
    for line in (relayed, direct, relayed):
        direct.blocks = dict.fromkeys(direct.blocks, line is relayed)
        goal = line.carried["tls"] + 500_000
        assert cluster.clock.run_until(lambda: line.carried["tls"] > goal, 10)  # noqa: B023
    assert cluster.clock.run_until(lambda: talk.over, 30)
    assert (talk.outcomes, talk.server.received) == (("clean", "clean"), 5_000_000)
