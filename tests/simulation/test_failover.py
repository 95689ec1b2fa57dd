"""What the loss of one of two relays costs, on a clock that no busy machine can slow."""

from itertools import pairwise

import pytest

from tests.simulation.cluster import Cluster, Conversation

MOST_STALL = 0.5


def kill(cluster, relay):
    relay.process.kill()


def cut_off(cluster, relay):
    for agent in cluster.agents:
        agent.lines[relay.address].blocks = {"quic": 1, "tls": 1}


def restart(cluster, relay):
    relay.hub.drain()
    relay.hub.close()
    relay.process.kill()
    cluster.clock.call_later(0.3, relay.start)


@pytest.mark.parametrize("transport", ["auto", "quic", "tls"])
@pytest.mark.parametrize("fault", [kill, cut_off, restart])
def test_flows_stall_for_under_half_a_second_on_a_20_ms_link(fault, transport):
    stalls = [longest_silence(seed, fault, transport) for seed in range(3)]
    assert max(stalls) <= MOST_STALL


def longest_silence(seed, fault, transport):
    cluster = Cluster(seed, 2, [transport] * 2)
    clock, (a, b) = cluster.clock, cluster.agents
    for line in (*a.lines.values(), *b.lines.values()):
        line.delay = 0.01
    clock.run_until(lambda: False, 3)
    heartbeats, bulk = [64] * 40, [6000] * 80
    talks = [
        Conversation(cluster, a, b, heartbeats, heartbeats, 0.1),
        Conversation(cluster, b, a, bulk, bulk, 0.05),
    ]
    clock.run_until(lambda: False, 1.5 + clock.rng.random() / 5)
    used = max(cluster.relays.values(), key=lambda relay: relay.hub.states()[a.name].bytes_received)
    talkers = [talker for talk in talks for talker in (talk.client, talk.server)]
    heard = {talker: {talker.received: clock.now} for talker in talkers}

    def over():
        for talker, times in heard.items():
            times.setdefault(talker.received, clock.now)
        return all(talk.over for talk in talks)

    fault(cluster, used)
    assert clock.run_until(over, 30)
    assert {talker.outcome for talker in talkers} == {"clean"}
    return max(
        later - earlier for times in heard.values() for earlier, later in pairwise(times.values())
    )
