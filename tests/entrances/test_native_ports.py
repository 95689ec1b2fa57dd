"""A node's own address on the relay leads to that node, and takes nothing from another."""

import pytest

from tests.daemon.site import reload
from tests.entrances.clients import greet_on, greeting
from tunnel.demo.processes import wait_for


@pytest.fixture
def cloud(lab):
    host = lab.host("cloud")
    host.address_of_a = host.add_public_address()
    return host


def join_a(relay, *flags):
    host = relay.host.lab.hidden_host("a")
    greet_on(host, 10250, "a")
    greet_on(host, 20000, "a")
    invite = ["--address", relay.host.address_of_a]
    relay.join(host, "--expose=kubelet", *flags, role="worker", invite=invite)


def test_an_agent_beside_the_relay_does_not_take_another_nodes_port_for_its_own(lab, cloud):
    relay = lab.relay(cloud)
    relay.join(cloud, role="worker")
    join_a(relay)
    assert greeting(cloud, (cloud.address_of_a, 10250)) == "a"
    own = relay.address_of("cloud", "kubelet")
    wait_for(lambda: not greeting(cloud, own), "a refusal")


@pytest.mark.parametrize("ports", ["20000-20999", "21000-21999"])
def test_a_native_port_among_the_virtual_ones_is_reported_and_leads_nowhere(lab, cloud, ports):
    relay, b = lab.relay(cloud), lab.hidden_host("b")
    greet_on(b, 10250, "b")
    relay.join(b, role="worker")
    join_a(relay, "--expose=web=127.0.0.1:20000")
    relay.address_of("a", "web")
    relay.stop()
    relay.flags += ["--ports", ports]
    relay.start().wait_until_online("a", "b")
    assert "a/web is not served at" in relay.log()
    assert greeting(cloud, (cloud.address, 20000)) == "b"
    assert greeting(cloud, (cloud.address_of_a, 20000)) == ""


def test_a_reload_can_share_a_port_that_a_nodes_address_holds(lab, cloud):
    config = cloud.folder / "relay.yaml"
    config.write_text("log-level: info\n")
    join_a(relay := lab.relay(cloud, "--config", config))
    for text in ("sni: [':10250=kubelet']\n", "log-level: info\n"):
        config.write_text(text)
        reload(relay)
        assert greeting(cloud, (cloud.address_of_a, 10250)) == "a"


def test_a_reload_that_fails_leaves_a_nodes_address_served(lab, cloud):
    config = cloud.folder / "relay.yaml"
    config.write_text("log-level: info\n")
    join_a(relay := lab.relay(cloud, "--config", config))
    cloud.listen(7000)
    config.write_text("sni: [':10250=kubelet', ':7000=web']\n")
    reload(relay, "reload_failed")
    assert greeting(cloud, (cloud.address_of_a, 10250)) == "a"
