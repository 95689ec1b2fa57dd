"""Fast flows on a link that has only QUIC."""

import pytest

from tests.simulation.cluster import Cluster, Conversation

SIZE = 5_000_000
RATE = 100e6 / 8


def start(between_agents=False, transport="quic"):
    cluster = Cluster(0, 1, [transport] * 2, delay=0.01).settle()
    relay, a, b = cluster.daemons
    line = cluster.line(a, relay)
    line.rate = RATE
    return cluster, line, Conversation(cluster, b if between_agents else relay, a, [SIZE], [], 0)


def finish(cluster, talk):
    assert cluster.clock.run_until(lambda: talk.over, 20)
    assert (talk.outcomes, talk.server.received) == (("clean", "clean"), SIZE)
    took = cluster.clock.now - talk.began
    links = [link for each in cluster.daemons for link in each.core.links.values()]
    connections = [connection for link in links for connection in link.connections]
    assert cluster.clock.run_until(lambda: not any(each.held for each in connections), 1)
    return took


@pytest.mark.parametrize("between_agents", [False, True])
def test_a_fast_flow_takes_datagrams_and_sends_each_byte_once(between_agents):
    cluster, line, talk = start(between_agents)
    finish(cluster, talk)
    assert line.carried["datagrams"] > 0.7 * SIZE
    assert line.carried.total() < 1.05 * SIZE


def test_a_lane_is_preferred():
    cluster, line, talk = start(transport="auto")
    finish(cluster, talk)
    assert not line.carried["datagrams"]


@pytest.mark.parametrize("between_agents", [False, True])
@pytest.mark.parametrize("loss", [0.01, 0.1, 0.5, 1.0])
def test_only_what_was_lost_is_sent_again_and_lasting_loss_ends_the_datagrams(loss, between_agents):
    cluster, line, talk = start(between_agents)
    line.loss["datagrams"] = loss
    assert finish(cluster, talk) < 3
    assert line.carried.total() < 1.2 * SIZE
    assert (line.carried["datagrams"] < SIZE / 2) == (loss > 0.01)


def test_a_transfer_outlives_a_blackout_and_a_new_mapping():
    cluster, line, talk = start()
    assert cluster.clock.run_until(lambda: line.carried["datagrams"] > SIZE / 4, 5)
    line.blocks["quic"] = 1
    cluster.agents[0].nat.forget()
    cluster.clock.wait(3)
    line.blocks["quic"] = 0
    finish(cluster, talk)
