"""A fault at a service or at its address is blamed on its true cause, and on nothing else."""

import re

import pytest

from tests.doctor.visits import ALONE, doctor, join_with_echo, start_etcd

PORT = 23791  # no other test listens on it, in any namespace
RELAY = "203.0.113.1"


@pytest.fixture
def relay(lab):
    relay = lab.relay()
    assert relay.host.address == RELAY
    return relay


@pytest.fixture
def agent(lab, relay):
    return relay.join(lab.hidden_host("a"))


def test_a_service_that_is_down_and_then_on_another_address(lab, relay):
    host = lab.hidden_host("a")
    agent = relay.join(host, "--expose", f"web=127.0.0.1:{PORT}")
    visit = doctor(agent).blames("exit", f"cannot reach web at 127.0.0.1:{PORT}", "start it")
    assert "namespace" not in visit.said("exit", "fail")
    doctor(relay).blames("exit", "a/web", "connection refused")

    with host.listen(PORT, host.address):
        doctor(agent).blames("exit", f"--expose web={host.address}:{PORT}")


def test_etcd_in_another_network_namespace_and_the_fix_for_it(lab, agent):
    member = start_etcd(agent, host=lab.unplugged_host("nested"))
    doctor(agent).blames("exit", "in another network namespace", "etcd (pid", "--netns")

    agent.stop()
    agent.flags += ["--netns", member.process.pid]
    visit = doctor(agent.start()).passes()
    assert f"in network namespace {member.process.pid}" in visit.said("exit", "ok")


def test_a_namespace_that_is_gone(lab, relay):
    agent = relay.join(lab.hidden_host("a"), "--netns", lab.folder / "gone")
    doctor(agent).blames("netns", "cannot enter network namespace")


def test_a_firewall_that_opens_the_link_but_not_the_virtual_ports(relay, agent):
    start_etcd(agent)
    relay.host.drop("tcp dport 20000-29999")
    peer = relay.address_of("a", "etcd-peer")
    doctor(agent).blames("address", f"TCP to {peer} is blocked", "--ports")


def test_a_virtual_port_that_another_program_holds(lab, relay):
    join_with_echo(relay, lab.hidden_host("a"))
    port = relay.address_of("a", "echo").port
    relay.stop()
    relay.host.listen(port)
    relay.start().wait_until_online("a")
    doctor(relay).blames("address", f"cannot listen on its port {port}", "(pid ")


def test_a_certificate_without_the_advertised_host(relay, agent):
    start_etcd(agent, names=["127.0.0.1", agent.host.address])
    doctor(agent).blames("names", f"etcd-peer: its certificate does not name {RELAY}")
    assert "names 127.0.0.1" in doctor(relay).said("names", "ok")  # which would fit the mesh


def test_a_peer_certificate_without_the_exits_source_address(agent):
    start_etcd(agent, names=[RELAY, agent.host.address])
    doctor(agent).blames("source", "does not name 127.0.0.1", "add IP:127.0.0.1")


def test_an_expired_certificate(relay, agent):
    start_etcd(agent, names=[RELAY, "localhost"], days_left=-1)
    doctor(agent).blames("expiry", "etcd-peer: its certificate expired")
    doctor(relay).blames("expiry", "a/etcd-peer")


def test_an_etcd_that_answers_without_client_certificates(agent):
    start_etcd(agent, "--client-cert-auth=false", "--trusted-ca-file=")
    visit = doctor(agent).blames("anonymous", "etcd-client", "with 200", "--client-cert-auth")
    assert "etcd-peer" in visit.said("anonymous", "ok")


def test_a_round_trip_too_long_for_etcds_timeouts_and_the_fix_for_it(lab, relay):
    host = lab.hidden_host("a")
    host.shape(rtt_ms=130)
    agent = relay.join(host)
    member = start_etcd(agent, timeouts=())
    visit = doctor(agent).blames("timeouts", "election timeout of 1000 ms")
    values = re.search(r"interval=(\d+) --election-timeout=(\d+)", visit.said("timeouts", "fail"))
    assert int(values[1]) >= 130 and int(values[2]) >= 1300

    member.process.kill()
    member.env = {"ETCD_HEARTBEAT_INTERVAL": "500", "ETCD_ELECTION_TIMEOUT": "5000"}
    member.start()
    host.wait_for_port(2380)
    assert "election timeout of 5000 ms" in doctor(agent).said("timeouts", "ok")


def test_a_forward_to_a_node_that_does_not_exist(lab, relay):
    host = lab.hidden_host("w")
    flags = ("--forward", "127.0.0.1:6443=typo/apiserver")

    agent = join_with_echo(relay, host, *flags, role="worker")
    doctor(agent).blames("forward", "no node is called typo")


def test_another_nodes_address_on_the_relays_host_is_not_taken_for_a_local_service(lab, relay):
    address = relay.host.add_public_address()
    start_etcd(relay.join(lab.hidden_host("a"), invite=["--address", address]))
    beside = relay.join(relay.host, name="beside")
    beside.wait_until_online("a")
    visit = doctor(beside, under=ALONE).passes(warning={"exit"})
    assert "etcd-peer: not running" in visit.said("exit", "warn")
