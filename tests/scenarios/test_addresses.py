"""A relay is reached however its address is written, and what it gives out never changes."""

import json
import stat

import pytest

from tests.lab.advice import found_cluster
from tests.lab.echo import echoes, serve_echo


@pytest.mark.parametrize("place", ["ipv6", "host name", "one-to-one nat"])
def test_etcd_forms_through_a_relay_at(lab, place):
    families = {"ipv4": False, "ipv6": True} if place == "ipv6" else {}
    hosts = [lab.hidden_host(name, **families) for name in "ab"]
    if place == "one-to-one nat":
        server = lab.hidden_host("relay", "one-to-one", subnet="172.31.0")
    else:
        server = lab.host("relay", **families)
    public = "relay.test" if place == "host name" else server.address6 or server.public_address
    for host in (server, *hosts):
        host.resolve("relay.test", server.public_address)
    relay = lab.relay(server, public=public)
    agents = [relay.join(hosts[0], "--transport=quic"), relay.join(hosts[1], "--transport=tls")]

    a, b = found_cluster(agents)

    a.put("key", place)
    assert b.get("key") == place
    assert relay.address_of("a", "etcd-peer").host == public


def test_virtual_addresses_survive_every_restart(lab):
    relay, host = lab.relay(), lab.hidden_host("a")
    agent = relay.join(host, "--expose", f"echo=127.0.0.1:{serve_echo(host)}")
    relay.invite("late")
    echo = relay.address_of("a", "echo")

    def addresses():
        nodes = json.loads(relay.cli("status", "--json").stdout)["nodes"]
        return {node["name"]: node["services"] for node in nodes}

    before = addresses()
    assert set(before["late"]) == {"etcd-peer", "etcd-client", "kubelet"}
    for end in ("stop", "kill"):
        for daemon in (agent, relay):
            getattr(daemon, end)()
        relay.start()
        agent.start()
        relay.wait_until_online("a")
        assert addresses() == before
        assert echoes(relay.host.connect(echo))


def test_keys_and_admin_sockets_are_their_owners_alone(loopback):
    relay = loopback.lab.relay(loopback)
    for daemon in (relay, relay.join(loopback)):
        assert {"key", "admin.sock"} <= {file.name for file in daemon.state.iterdir()}
        for file in (daemon.state, *daemon.state.iterdir()):
            assert not stat.S_IMODE(file.stat().st_mode) & 0o077, file
