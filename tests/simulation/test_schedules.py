"""Hundreds of fault schedules. Replay one by its seed: `pytest 'tests/simulation' -k '[17]'`."""

import os
from contextlib import contextmanager
from math import inf

import pytest

from tests.simulation.cluster import Cluster, Conversation
from tests.simulation.network import NAT_KINDS
from tunnel.limits import IDLE_OFFLINE_AFTER, PROCESS_BUDGET, RESUME_WINDOW, SLOWEST_PACE
from tunnel.link import lanes

SCHEDULES = int(os.environ.get("SCHEDULES", "200"))
MOVES_WITHIN = 20  # seconds from the end of a fault: an idle link's keep-alive, and a dial


class Schedule:
    """Faults strike one after another, so that what a flow can survive is known."""

    def __init__(self, seed):
        count = 2 + seed % 2
        transports = [("auto", "auto", "quic", "tls", "auto")[(seed + n) % 5] for n in range(count)]
        nats = [NAT_KINDS[(seed // 8 >> 2 * n) % 4] for n in range(count)]
        self.cluster = Cluster(seed, 1 + seed // 4 % 2, transports, nats=nats, direct=seed % 3 > 0)
        self.clock, self.rng = self.cluster.clock, self.cluster.clock.rng

    def converse(self):
        cluster, rng = self.cluster, self.rng

        def messages():
            bulk = [rng.randint(20_000, 120_000) for _ in range(rng.randint(1, 4))]
            return rng.choice([[], [300], [rng.randint(1, 200)] * rng.randint(2, 30), bulk])

        entrance, exit = rng.choice(cluster.daemons), rng.choice(cluster.agents)
        pause = rng.choice([0.02, 0.1, 0.5])
        conversation = Conversation(cluster, entrance, exit, messages(), messages(), pause)
        conversation.doomed = not cluster.is_whole()

    def doom(self, hit):
        for each in self.cluster.conversations.values():
            each.doomed |= hit(each)

    def some_lines(self, agent):
        lines = self.cluster.lines_of(agent)
        return self.rng.choice([lines, [self.rng.choice(lines)]])

    def outage(self, agent, seconds):
        """A flow is refused while its node is offline. A relay that has lost a node gives its
        flows up once another relay reaches it.
        """
        waiting = [each for each in self.cluster.conversations.values() if not each.server]
        self.clock.wait(seconds)
        several = len(self.cluster.relays) > 1
        self.doom(
            lambda each: (
                agent in (each.entrance, each.exit)
                and (
                    seconds > RESUME_WINDOW - 2
                    or (seconds > 1 and each.began > self.clock.now - seconds - 1)
                    or (seconds > 1 and each in waiting)  # for an idle agent
                    or (seconds > 1 and several and each.entrance not in self.cluster.agents)
                )
            )
        )

    @contextmanager
    def setting(self, lines, name, transports, value):
        before = [dict(getattr(line, name)) for line in lines]
        for line in lines:
            getattr(line, name).update(dict.fromkeys(transports, value))
        yield
        for line, old in zip(lines, before, strict=True):
            setattr(line, name, old)

    def blackout(self, agent):
        with self.setting(self.cluster.lines_of(agent), "blocks", ("quic", "tls"), 1):
            self.outage(agent, self.rng.choice([0.05, 0.3, 0.9, 2, 2, 10, 25, 45]))

    def block_one_transport(self, agent):
        transport = self.rng.choice(["quic", "tls"])
        with self.setting(self.cluster.lines_of(agent), "blocks", [transport], 1):
            self.outage(agent, self.rng.choice([0.5, 4]))

    def cut_one_line(self, agent):
        line = self.rng.choice(self.cluster.lines_of(agent))
        with self.setting([line], "blocks", ("quic", "tls"), 1):
            self.outage(agent, 3)

    def cut_one_way(self, agent):
        others = [host for host in self.cluster.hosts if host is not agent]
        others, outward = self.rng.choice([others, [self.rng.choice(others)]]), self.rng.random()
        for other in others:
            self.cluster.line(agent, other).mute[agent if outward < 0.5 else other] = self.clock.now
        self.outage(agent, self.rng.choice([0.3, 0.9, 3, 10]))
        for other in others:
            self.cluster.line(agent, other).mute.clear()

    def drop_large_packets(self, agent):
        transports = self.rng.choice([["quic"], ["quic", "tls"]])
        with self.setting(self.some_lines(agent), "largest", transports, 1100):
            self.outage(agent, 4)

    def lose_packets(self, agent):
        transports = self.rng.choice([["quic"], ["tls"], ["quic", "tls"]])
        with self.setting(self.some_lines(agent), "loss", transports, self.rng.choice([0.02, 0.3])):
            self.outage(agent, 0.9)

    def narrow(self, agent):
        for line in self.some_lines(agent):
            line.rate = self.rng.choice([inf, 250_000, 2_500_000])

    def rebind(self, agent):
        if agent.nat.kind != "none":
            agent.nat.forget()
        if self.rng.random() < 0.5:
            self.converse()  # before the agent can have noticed

    def shake(self, agent):
        for line in self.cluster.lines_of(agent):
            line.jitter = self.rng.choice([0, 0.02, 0.1])

    def break_a_connection(self, agent):
        if pipes := [each for each in agent.process.pipes if not each.closed]:
            self.rng.choice(pipes).fail(ConnectionResetError())

    def restart(self, _):
        daemon = self.rng.choice(self.cluster.daemons)
        daemon.process.kill()
        if [daemon] == list(self.cluster.relays.values()):
            self.doom(lambda each: not each.server)  # those that still wait for an idle agent
        self.clock.wait(self.rng.choice([0.1, 1, 5]))
        daemon.start()
        young = self.clock.now - 6
        self.doom(lambda each: daemon in (each.entrance, each.exit) or each.began > young)

    def every_flow_moves(self):
        """The fault is over, so whatever was sent by now must arrive, or be reset."""
        owed = [
            (talk, talk.client.sent, talk.server.sent if talk.server else 0)
            for talk in self.cluster.conversations.values()
        ]

        def arrived():
            return all(
                talk.over
                or (talk.server and talk.server.received >= up and talk.client.received >= down)
                for talk, up, down in owed
                if not talk.doomed
            )

        return self.clock.run_until(arrived, MOVES_WITHIN)

    def run(self):
        cluster, rng = self.cluster, self.rng
        faults = [
            *(self.blackout, self.block_one_transport, self.cut_one_line, self.cut_one_way),
            *(self.drop_large_packets, self.lose_packets, self.narrow, self.rebind, self.shake),
            *(self.break_a_connection, self.restart),
        ]
        for _ in range(rng.randint(2, 4)):
            assert self.clock.run_until(self.is_sound, IDLE_OFFLINE_AFTER + 3), "not back online"
            self.clock.wait(rng.choice([0.5, 1]))
            for _ in range(rng.randint(1, 4)):
                self.converse()
            self.clock.wait(rng.choice([0, 0.01, 0.1, 1.1, 1.5]))
            rng.choice(faults)(rng.choice(cluster.agents))
            assert rng.random() < 0.5 or self.every_flow_moves(), "stalls"
        conversations = cluster.conversations.values()
        assert self.clock.run_until(lambda: all(each.over for each in conversations), 60), "hangs"

    def is_sound(self):
        """A restarted agent's earlier run can look online for a moment, and takes no flows."""
        cluster = self.cluster
        runs = {daemon.core.incarnation for daemon in cluster.daemons}
        links = [link for relay in cluster.relays.values() for link in relay.core.links.values()]
        is_current = all(daemon.core.peers.keys() <= runs for daemon in cluster.daemons)
        return cluster.is_whole() and is_current and all(link.healthy for link in links)

    def story(self):
        return [
            (each.client.outcome, each.client.received, each.server and each.server.received)
            for each in self.cluster.conversations.values()
        ], self.clock.now


@pytest.mark.parametrize("seed", range(SCHEDULES))
def test_flows_arrive_exactly_or_are_reset_for_a_cause(seed, monkeypatch):
    monkeypatch.setattr(lanes, "FAST", lanes.HEAVY)  # so that these short transfers take datagrams
    schedule = Schedule(seed)
    schedule.run()
    cluster = schedule.cluster

    for each in cluster.conversations.values():
        if not each.doomed:
            assert each.outcomes == ("clean", "clean"), each.service
        if each.client.outcome == "clean":
            assert each.client.received == sum(each.down)
        if each.server and each.server.outcome == "clean":
            assert each.server.received == each.client.total

    def at_rest():
        return (
            cluster.is_whole()
            and not any(daemon.switch.driver.pumps for daemon in cluster.daemons)
            and not any(daemon.switch.flow_count for daemon in cluster.daemons)
            and all(
                relay.online and relay.transport == agent.transport.replace("auto", "quic")
                for agent in cluster.agents
                for relay in agent.core.relays()
            )
        )

    assert schedule.clock.run_until(at_rest, IDLE_OFFLINE_AFTER + SLOWEST_PACE)
    assert all(daemon.core.flows.budget.left == PROCESS_BUDGET for daemon in cluster.daemons)
    assert not cluster.fatal
    unwanted = {"protocol_violation", "clone_refused", "frame_dropped"}
    assert not {event for event, _ in cluster.counts()} & unwanted


def test_a_seed_replays_the_same_story():
    first, second = Schedule(7), Schedule(7)
    first.run()
    second.run()
    assert first.story() == second.story()
