"""One flow that is heavy in both directions."""

import pytest

from tests.simulation.cluster import Cluster, Conversation

SIZE = 5_000_000


@pytest.mark.parametrize("between_agents", [False, True])
def test_each_direction_gathers_speed_as_if_it_were_alone(between_agents):
    def seconds(down):
        cluster = Cluster(0, 1, ["auto"] * 2, delay=0.01).settle()
        relay, a, b = cluster.daemons
        a.dial = lambda service, _, done: done(cluster.conversations[service].serve())
        talk = Conversation(cluster, b if between_agents else relay, a, [SIZE], down, 0)
        assert cluster.clock.run_until(lambda: talk.over, 20)
        return cluster.clock.now - talk.began

    assert seconds([SIZE]) < 1.1 * seconds([])
