"""A real etcd cluster does not notice that its members' NATs forget them."""

import pytest

from tests.lab.advice import found_cluster
from tests.lab.etcd import WriteLoad
from tunnel.demo.processes import wait_for

REBINDINGS = 20
WRITES_BETWEEN = 5


@pytest.mark.heavy
def test_twenty_rebindings_change_no_leader_and_lose_no_write(lab):
    relay = lab.relay()
    hosts = [lab.hidden_host(name) for name in "abc"]
    for host in hosts:
        host.shape(rtt_ms=20)
    agents = [relay.join(host, "--mesh", "--no-direct") for host in hosts]
    members = found_cluster(agents, "--via", "mesh")
    leader = wait_for(
        lambda: next(filter(lambda each: each.is_leader(), members), None), "a leader"
    )
    changes = [member.leader_changes() for member in members]
    follower = next(member for member in members if member is not leader)

    with WriteLoad(leader) as one, WriteLoad(follower) as other:
        for number in range(REBINDINGS):
            victim = members[number % len(members)]
            source = relay.node(victim.name)["source"]
            victim.host.router.forget_mappings()
            relay.wait_until(
                lambda _, v=victim, old=source: relay.node(v.name)["source"] != old, "a new port"
            )
            goal = len(other.acknowledged) + WRITES_BETWEEN
            wait_for(lambda goal=goal: len(other.acknowledged) >= goal, "writes")

    assert [member.leader_changes() for member in members] == changes
    for load in (one, other):
        assert len(load.acknowledged) == load.attempts
        assert not any(map(load.lost, members))
