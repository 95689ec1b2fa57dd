"""What is sent twice, and what that buys."""

import pytest

from tests.simulation.cluster import Cluster, Conversation
from tunnel.limits import COPIES_PER_SECOND, LATE_FRAMES_WAIT


def one_relay(delay=0.02):
    cluster = Cluster(0, 1, ["auto"] * 2, delay=delay).settle()
    return cluster, cluster.daemons[0], *cluster.agents


@pytest.mark.parametrize("between_agents", [False, True])
@pytest.mark.parametrize("lossy", ["quic", "tls"])
def test_a_burst_of_loss_on_one_pipe_delays_no_heartbeat(lossy, between_agents):
    cluster, relay, a, b = one_relay()
    talk = Conversation(cluster, b if between_agents else relay, a, [64] * 60, [64] * 60, 0.1)
    for _ in range(3):
        cluster.clock.wait(1.5)
        cluster.line(a, relay).blocks[lossy] = 1
        cluster.clock.wait(0.15)
        cluster.line(a, relay).blocks[lossy] = 0
    assert cluster.clock.run_until(lambda: talk.over, 10)
    assert talk.longest_silence() < 0.1 + 0.02


def test_the_copy_over_tls_has_the_line_to_itself_and_the_one_over_quic_follows():
    cluster, relay, a, _ = one_relay()
    talk = Conversation(cluster, relay, a, [64] * 30, [], 0.1)
    assert cluster.clock.run_until(lambda: talk.client.sent == 20 * 64, 5)
    (link,) = (each for each in relay.core.links.values() if each.incarnation == a.core.incarnation)
    before = link.quic.liveness.bytes_sent
    cluster.clock.wait(LATE_FRAMES_WAIT / 2)
    assert link.quic.liveness.bytes_sent == before
    cluster.clock.wait(LATE_FRAMES_WAIT)
    assert link.quic.liveness.bytes_sent > before + 64


@pytest.mark.parametrize("lossy", ["quic", "tls"])
def test_loss_on_one_pipe_delays_no_close(lossy):
    cluster, relay, a, _ = one_relay()
    talk = Conversation(cluster, relay, a, [64] * 10, [], 0.1)
    assert cluster.clock.run_until(lambda: talk.client.sent == 640 - 64, 5)
    cluster.clock.wait(0.05)
    cluster.line(a, relay).blocks[lossy] = 1
    assert cluster.clock.run_until(lambda: talk.server.at_end, 0.05 + 0.02 + 2 * LATE_FRAMES_WAIT)


@pytest.mark.parametrize("between_agents", [False, True])
@pytest.mark.parametrize("stops", [False, True])
def test_a_flows_last_ack_leaves_late_but_even_if_its_process_stops(between_agents, stops):
    cluster, relay, a, b = one_relay()
    entrance = b if between_agents else relay
    talk = Conversation(cluster, entrance, a, [64], [64, 64], 0.5)
    assert cluster.clock.run_until(lambda: talk.client.outcome, 5)
    line = cluster.line(entrance, relay if between_agents else a)
    before = line.carried.total()
    cluster.clock.wait(LATE_FRAMES_WAIT / 2)
    assert line.carried.total() == before
    if stops:
        entrance.switch.close()
    assert cluster.clock.run_until(lambda: not a.switch.flow_count, 0.05)
    assert not any(event == "flow_reset" for event, _ in a.events.counts)


@pytest.mark.parametrize(
    ("flows", "size", "pause", "delay"),
    [(1, 60_000, 0.05, 0.02), (1, 900, 0.001, 0.02), (1, 900, 0.1, 0.0002)],
    ids=["bulk", "chatty", "nearby"],
)
def test_only_quiet_flows_on_a_real_line_are_doubled(flows, size, pause, delay):
    assert carried_over_sent(flows, size, pause, delay) < 1.3 + 0.5 * (delay < 0.001)
    assert carried_over_sent(1, 900, 0.1, 0.02) > 2


def test_the_copies_of_many_quiet_flows_are_bounded():
    flows = 4 * COPIES_PER_SECOND // 10
    assert carried_over_sent(flows, 900, 0.1, 0.02) < 1.5


def test_copies_stop_while_a_queue_builds():
    cluster, relay, a, _ = one_relay()
    line = cluster.line(a, relay)
    Conversation(cluster, relay, a, [900] * 200, [], 0.05)
    cluster.clock.wait(2)
    line.rate = 30_000  # enough for one copy of each, and not for two
    worst = 0
    for _ in range(80):
        cluster.clock.wait(0.1)
        worst = max(worst, line.arrival(relay, 0) - cluster.clock.now)
    assert worst < 0.5


def carried_over_sent(flows, size, pause, delay):
    cluster, relay, a, _ = one_relay(delay)
    line, count = cluster.line(a, relay), round(3 / pause)
    before = line.carried.total()
    talks = [Conversation(cluster, relay, a, [size] * count, [], pause) for _ in range(flows)]
    assert cluster.clock.run_until(lambda: talks[-1].over, 20)
    return (line.carried.total() - before) / (flows * size * count)
