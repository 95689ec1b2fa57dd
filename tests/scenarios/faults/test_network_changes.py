"""Addresses change, transports are blocked and packets vanish, and no connection is lost."""

import time

import pytest

from tests.lab.testbed import ALL_ROUTES, logged
from tests.lab.traffic import LIGHT_BULK
from tunnel.demo.processes import wait_for

BAD_LINE_SECONDS = 20


def carries_on(traffic):
    wait_for(traffic.caught_up(), "the traffic to go on")


@pytest.mark.parametrize("transport", ["auto", "quic", "tls"])
def test_connections_outlive_forgotten_mappings_and_new_addresses(bed, transport):
    traffic, site = bed.start("--transport", transport).traffic(), bed.site
    for change in (site.router.forget_mappings, site.change_public_address, site.change_address):
        if transport != "quic":
            bed.wait_for_lanes(2)
        source = bed.relay.node("a")["source"]
        change()
        carries_on(traffic)
        bed.relay.wait_until(
            lambda _, old=source: bed.relay.node("a")["source"] not in (old, None), "a new source"
        )
    assert bed.relay.node("a")["source"].startswith(f"{site.public_address}:")
    assert traffic.finish() == {"intact"}


def test_an_agent_with_nothing_to_send_repairs_its_mapping(bed):
    traffic = bed.start().traffic(["relay to a"], paces=[(1.0, (64,))])
    bed.site.router.forget_mappings()
    carries_on(traffic)
    assert traffic.finish() == {"intact"}
    assert not logged(bed.relay, "node_offline")


def test_with_udp_blocked_the_link_is_tls_and_it_returns_to_quic_when_it_can(bed):
    with bed.site.block_udp():
        traffic = bed.start().traffic()
        assert bed.uplink()["transport"] == "tls"
    bed.wait_for_transport("quic", timeout=60)
    carries_on(traffic)

    with bed.site.block_udp():
        bed.wait_for_transport("tls")
        carries_on(traffic)
    bed.wait_for_transport("quic", timeout=60)
    carries_on(traffic)
    assert traffic.finish() == {"intact"}


def test_with_tcp_blocked_quic_carries_everything(bed):
    with bed.site.block_tcp():
        traffic = bed.start().traffic()
        assert (bed.uplink()["transport"], bed.uplink()["lanes"]) == ("quic", 0)
    bed.wait_for_lanes(3)  # more than an idle link keeps, so bulk has moved to them
    carries_on(traffic)

    with bed.site.block_tcp():
        carries_on(traffic)
        assert all(map(bed.answers, ALL_ROUTES))
        assert traffic.finish() == {"intact"}


@pytest.mark.parametrize("transport", ["auto", "quic", "tls"])
def test_large_packets_may_vanish_from_the_start_or_midway(bed, transport):
    with bed.site.drop_packets_over(1280):
        assert bed.start("--transport", transport).traffic().finish() == {"intact"}

    bed.a.stop()
    bed.a.start()  # so that QUIC finds the larger size, and must give it up
    bed.wait_until_whole()
    traffic = bed.traffic()
    bulk = [stream for stream in traffic.streams if stream.pace is LIGHT_BULK]
    wait_for(lambda: all(stream.received > 200_000 for stream in bulk), "bulk to get going")
    with bed.site.drop_packets_over(1280):
        carries_on(traffic)
        assert traffic.finish() == {"intact"}


def test_loss_and_jitter_raise_no_alarm_and_change_no_transport(bed):
    traffic = bed.start().traffic()
    bed.wait_for_transport("quic")
    alarms = ("relay_online", "relay_offline", "node_online", "node_offline", "flow_reset")
    before = [logged(daemon, *alarms) for daemon in bed.daemons]

    bed.site.shape(rtt_ms=20, loss=0.05, jitter_ms=100)
    time.sleep(BAD_LINE_SECONDS)
    carries_on(traffic)

    assert [logged(daemon, *alarms) for daemon in bed.daemons] == before
    bed.site.shape(rtt_ms=20)
    assert traffic.finish() == {"intact"}
