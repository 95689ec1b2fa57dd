"""One end forgets another that goes on running, and then meets it again."""

from msgspec.structs import replace

from tests.simulation.cluster import Agent, Cluster, Conversation
from tests.simulation.world import Line
from tunnel.address import Address
from tunnel.protocol.directory import Directory


def wait(cluster, seconds):
    cluster.clock.run_until(lambda: False, seconds)


def settled(relays):
    cluster = Cluster(1, relays, ["auto"] * 2)
    wait(cluster, 5)
    return cluster, *cluster.agents, *cluster.relays.values()


def block(agent, relay, blocked=True):
    agent.lines[relay.address].blocks = dict.fromkeys(("quic", "tls"), blocked)


def outcomes(cluster, entrance, exit):
    talks = [Conversation(cluster, entrance, exit, [100], [100], 0.01) for _ in range(5)]
    cluster.clock.run_until(lambda: all(talk.over for talk in talks), 5)
    return {talk.client.outcome for talk in talks}


def revoking(cluster, agent):
    nodes = dict(cluster.directory.nodes)
    nodes[agent.name] = replace(nodes[agent.name], revoked=True)
    return Directory(2, nodes, cluster.directory.relays)


def test_flows_work_after_a_revocation_is_undone():
    cluster, a, b, _, second = settled(2)
    assert outcomes(cluster, a, b) == {"clean"}
    second.hub.set_directory(revoking(cluster, b))
    wait(cluster, 5)
    second.hub.set_directory(replace(cluster.directory, version=3))
    wait(cluster, 5)
    assert outcomes(cluster, a, b) == {"clean"}


def test_a_relay_that_was_out_of_touch_does_not_bring_back_a_dead_agent():
    cluster, a, b, first, second = settled(2)
    block(a, second)
    wait(cluster, 20)
    b.process.kill()
    b.start()
    wait(cluster, 20)
    talk = Conversation(cluster, a, b, [10] * 10, [10] * 10, 1)
    wait(cluster, 1)
    first.process.kill()
    wait(cluster, 1)
    block(a, second, False)
    assert cluster.clock.run_until(lambda: talk.over, 30)
    assert talk.client.outcome == "clean"


def test_an_agent_hears_a_revocation_after_a_clone_held_its_place():
    cluster, a, b, relay = settled(1)
    for _ in range(15):  # so that it has heard more messages than a new link would send
        b.process.kill()
        b.start()
        wait(cluster, 3)
    block(a, relay)
    wait(cluster, 15)
    clone = Agent(cluster, a.name, "auto")
    clone.identity = a.identity
    clone.start()
    wait(cluster, 5)
    clone.spoke.close()
    block(a, relay, False)
    wait(cluster, 10)
    relay.hub.set_directory(revoking(cluster, b))
    wait(cluster, 1)
    assert a.switch.directory.nodes[b.name].revoked


def test_an_agent_follows_a_running_relay_to_its_other_address():
    cluster, a, b, relay = settled(1)
    other = Address("other", 4433)
    cluster.relays[other] = relay
    for agent in cluster.agents:
        agent.lines[other] = Line(cluster.clock, 0.01)
    relay.hub.set_directory(Directory(2, cluster.directory.nodes, (other,)))
    wait(cluster, 5)
    block(a, relay)
    wait(cluster, 40)
    assert outcomes(cluster, b, a) == outcomes(cluster, relay, a) == {"clean"}
