"""The faults that take long. Each has a lab of its own, and they all wait at the same time."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.lab.echo import echoes
from tests.lab.lab import Lab
from tests.lab.testbed import ALL_ROUTES, Testbed, logged
from tunnel.demo.processes import wait_for
from tunnel.limits import KEEP_ALIVE, RESUME_WINDOW

NAT_TIMEOUT = round(1.2 * KEEP_ALIVE)  # harsher than real ones, which start at 30 s
SUSPENDED_SECONDS = 60


def an_idle_link_outlasts_ten_nat_timeouts(bed):
    bed.site.router.forget_idle_mappings_after(NAT_TIMEOUT)
    bed.start().wait_for_transport("quic")
    source = bed.relay.node("a")["source"]

    time.sleep(10 * NAT_TIMEOUT)

    assert all(map(bed.answers, ALL_ROUTES))
    assert bed.relay.node("a")["source"] == source
    assert not logged(bed.relay, "node_offline")


def idle_connections_outlast_ten_nat_timeouts(bed):
    bed.site.router.forget_idle_mappings_after(NAT_TIMEOUT)
    old = [host.connect(address) for host, address in bed.start().routes().values()]
    assert all(map(echoes, old))

    time.sleep(10 * NAT_TIMEOUT)

    bed.site.router.forget_mappings()  # only the agent can mend this, and it has nothing to send
    assert all(map(echoes, old))
    assert all(map(bed.answers, ALL_ROUTES))
    assert not logged(bed.relay, "node_offline")


def connections_outlive_blackouts_within_the_window(bed):
    traffic = bed.start().traffic()
    for seconds in (2, 10, 25):
        with bed.site.blackout():
            time.sleep(seconds)
        wait_for(traffic.caught_up(), f"the traffic to go on after {seconds} s")
    assert traffic.finish() == {"intact"}


def a_blackout_past_the_window_resets_both_ends_and_frees_all(bed):
    traffic = bed.start().traffic()
    bed.wait_for_lanes(2)

    with bed.site.blackout():
        began = time.monotonic()
        assert traffic.endings(RESUME_WINDOW + 15) == {"reset"}
        assert min(stream.ended_at for stream in traffic.streams) - began > RESUME_WINDOW - 1
        for service in bed.services:
            wait_for(lambda s=service: set(s.endings) == {"reset"}, "the service's resets")
        bed.wait_until_no_flows()
        # The relay lets go of the link's connections too, and of what waits in them.
        sockets = ("ss", "-Htnp", "dst", bed.site.public_address)
        wait_for(lambda: "pid=" not in bed.public.run(*sockets).stdout, "the lanes to close")

    bed.wait_until_whole()
    assert bed.traffic().finish() == {"intact"}


def a_suspended_daemon_recovers(bed, daemon):
    def suspend(seconds):
        daemon.process.signal(signal.SIGSTOP)
        time.sleep(seconds)
        daemon.process.signal(signal.SIGCONT)

    traffic = bed.traffic()
    suspend(5)
    wait_for(traffic.caught_up(), "the traffic to go on")
    assert {stream.ending for stream in traffic.streams} == {"open"}

    suspend(SUSPENDED_SECONDS)
    assert traffic.endings(15) == {"reset"}
    bed.wait_until_no_flows()
    bed.wait_until_whole()
    assert bed.traffic().finish() == {"intact"}


def an_agent_recovers_from_a_minute_of_suspension(bed):
    a_suspended_daemon_recovers(bed.start(), bed.a)


def a_relay_recovers_from_a_minute_of_suspension(bed):
    a_suspended_daemon_recovers(bed.start(), bed.relay)


STORIES = (
    an_idle_link_outlasts_ten_nat_timeouts,
    idle_connections_outlast_ten_nat_timeouts,
    an_agent_recovers_from_a_minute_of_suspension,
    a_relay_recovers_from_a_minute_of_suspension,
    connections_outlive_blackouts_within_the_window,
    a_blackout_past_the_window_resets_both_ends_and_frees_all,
)


@pytest.mark.lab
@pytest.mark.waits
def test_faults_that_take_long(subtests):
    with ExitStack() as labs, ThreadPoolExecutor(len(STORIES)) as pool:
        beds = [Testbed(labs.enter_context(Lab())) for _ in STORIES]
        outcomes = [pool.submit(story, bed) for story, bed in zip(STORIES, beds, strict=True)]
        for story, bed, outcome in zip(STORIES, beds, outcomes, strict=True):
            with subtests.test(story.__name__):
                outcome.result()
                assert not bed.internal_errors()
