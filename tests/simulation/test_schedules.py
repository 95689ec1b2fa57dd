"""Hundreds of fault schedules. Replay one by its seed: `pytest 'tests/simulation' -k '[17]'`."""

import os

import pytest

from tests.simulation.cluster import Cluster, Conversation
from tunnel.limits import KEEP_ALIVE, PROCESS_BUDGET, RESUME_WINDOW, SLOWEST_PACE

SCHEDULES = int(os.environ.get("SCHEDULES", "200"))


class Schedule:
    """Faults strike one after another, so that what a flow can survive is known."""

    def __init__(self, seed):
        transports = [("auto", "auto", "quic", "tls")[(seed + n) % 4] for n in range(2 + seed % 2)]
        self.cluster = Cluster(seed, 1 + seed // 4 % 2, transports)
        self.clock, self.rng = self.cluster.clock, self.cluster.clock.rng

    def wait(self, seconds):
        self.clock.run_until(lambda: False, seconds)

    def converse(self):
        cluster, rng = self.cluster, self.rng

        def messages():
            bulk = [rng.randint(20_000, 120_000) for _ in range(rng.randint(1, 4))]
            return rng.choice([[], [300], [rng.randint(1, 200)] * rng.randint(2, 30), bulk])

        entrance, exit = rng.choice(cluster.daemons), rng.choice(cluster.agents)
        pause = rng.choice([0.02, 0.1, 0.5])
        conversation = Conversation(cluster, entrance, exit, messages(), messages(), pause)
        conversation.doomed = self.clock.now < exit.may_be_unaware_until or not cluster.is_whole()

    def doom(self, hit):
        for each in self.cluster.conversations.values():
            each.doomed |= hit(each)

    def block(self, agent, lines, transports, seconds):
        for line in lines:
            for transport in transports:
                line.blocks[transport] += 1
        self.wait(seconds)
        for line in lines:
            for transport in transports:
                line.blocks[transport] -= 1
        # A flow is refused while its node is offline, and one of several relays does not wait.
        several = len(self.cluster.relays) > 1
        self.doom(
            lambda each: (
                agent in (each.entrance, each.exit)
                and (
                    seconds > RESUME_WINDOW - 2
                    or (seconds > 1 and each.began > self.clock.now - seconds - 1)
                    or (seconds > 1 and several and each.entrance not in self.cluster.agents)
                )
            )
        )

    def blackout(self, agent):
        seconds = self.rng.choice([0.05, 0.3, 0.9, 2, 2, 10, 25, 45])
        self.block(agent, list(agent.lines.values()), ("quic", "tls"), seconds)

    def block_one_transport(self, agent):
        transport = self.rng.choice(["quic", "tls"])
        self.block(agent, list(agent.lines.values()), [transport], self.rng.choice([0.5, 4]))

    def cut_one_line(self, agent):
        self.block(agent, [self.rng.choice(list(agent.lines.values()))], ("quic", "tls"), 3)

    def rebind(self, agent):
        for line in agent.lines.values():
            line.mapping += 1
        # Only the agent can mend this, and one with no flows finds out at its next keep-alive.
        agent.may_be_unaware_until = self.clock.now + KEEP_ALIVE + 1
        self.doom(lambda each: each.exit is agent and not each.server)

    def shake(self, agent):
        for line in agent.lines.values():
            line.jitter = self.rng.choice([0, 0.02, 0.1])

    def break_a_connection(self, agent):
        if connections := [each for each in agent.process.connections if not each.closed]:
            self.rng.choice(connections).fail(ConnectionResetError())

    def restart(self, _):
        daemon = self.rng.choice(self.cluster.daemons)
        daemon.process.kill()
        self.wait(self.rng.choice([0.1, 1, 5]))
        daemon.start()
        young = self.clock.now - 6
        self.doom(lambda each: daemon in (each.entrance, each.exit) or each.began > young)

    def run(self):
        cluster, rng = self.cluster, self.rng
        faults = [
            *(self.blackout, self.block_one_transport, self.cut_one_line, self.rebind),
            *(self.shake, self.break_a_connection, self.restart),
        ]
        for _ in range(rng.randint(2, 4)):
            assert self.clock.run_until(cluster.is_whole, KEEP_ALIVE + 3), "not back online"
            self.wait(rng.choice([0.5, 1]))
            for _ in range(rng.randint(1, 4)):
                self.converse()
            self.wait(rng.choice([0, 0.01, 0.1, 1.1, 1.5]))
            rng.choice(faults)(rng.choice(cluster.agents))
        conversations = cluster.conversations.values()
        assert self.clock.run_until(lambda: all(each.over for each in conversations), 60), "hangs"

    def story(self):
        return [
            (each.client.outcome, each.client.received, each.server and each.server.received)
            for each in self.cluster.conversations.values()
        ], self.clock.now


@pytest.mark.parametrize("seed", range(SCHEDULES))
def test_flows_arrive_exactly_or_are_reset_for_a_cause(seed):
    schedule = Schedule(seed)
    schedule.run()
    cluster = schedule.cluster

    for each in cluster.conversations.values():
        if not each.doomed:
            assert (each.client.outcome, each.server.outcome) == ("clean", "clean"), each.service
        if each.client.outcome == "clean":
            assert each.client.received == sum(each.down)
        if each.server and each.server.outcome == "clean":
            assert each.server.received == each.client.total

    def at_rest():
        return (
            cluster.is_whole()
            and not any(daemon.switch.flow_count for daemon in cluster.daemons)
            and all(
                relay.online and relay.transport == agent.transport.replace("auto", "quic")
                for agent in cluster.agents
                for relay in agent.spoke.relays()
            )
        )

    assert schedule.clock.run_until(at_rest, KEEP_ALIVE + SLOWEST_PACE)
    assert all(daemon.switch.budget.left == PROCESS_BUDGET for daemon in cluster.daemons)
    assert not cluster.fatal
    assert not {event for event, _ in cluster.counts()} & {"protocol_violation", "clone_refused"}


def test_a_seed_replays_the_same_story():
    first, second = Schedule(7), Schedule(7)
    first.run()
    second.run()
    assert first.story() == second.story()
