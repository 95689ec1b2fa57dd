"""Entrances of real daemons that share a host, start early, or lose a target."""

import pytest

from tests.entrances.clients import greet_on, greeting, read_line
from tests.entrances.cluster import via_proxy
from tests.lab.echo import echoes
from tunnel.demo.daemons import Agent
from tunnel.demo.processes import wait_for


def test_mesh_shares_a_host_with_a_relay_whichever_starts_first(lab):
    host = lab.host("cloud")
    visitor = lab.host("visitor")
    relay = lab.relay(host, "--allow", visitor.address)
    greet_on(host, 10250, "kubelet")
    agent = relay.join(host, "--mesh")
    port = agent.address_of("cloud", "kubelet").port
    assert greeting(host, ("127.0.0.1", port)) == "kubelet"

    relay.stop()
    wait_for(lambda: greeting(host, ("127.0.0.1", port)) == "kubelet", "the agent's own port")
    relay.start().wait_until_online("cloud")
    assert greeting(host, ("127.0.0.1", port)) == "kubelet"
    assert greeting(visitor, (host.public_address, port)) == "kubelet"


def test_mesh_leaves_a_service_the_port_that_it_is_exposed_at(loopback):
    relay = loopback.lab.relay(loopback, "--listen=127.0.0.2:4433", public="127.0.0.2")
    token = relay.invite("a")
    port = relay.address_of("a", "etcd-peer").port
    Agent(loopback, "--join", token, "--mesh", f"--expose=etcd-peer=127.0.0.1:{port}").start()
    greet_on(loopback, port, "etcd")
    assert greeting(loopback, ("127.0.0.2", port)) == "etcd"


def test_proxy_dials_nothing_until_it_knows_the_nodes(loopback):
    relay = loopback.lab.relay(loopback)
    token = relay.invite("a")
    relay.stop()
    greet_on(loopback, 8080, "web")
    Agent(loopback, "--join", token, "--proxy=127.0.0.1:3128").start(wait=False)
    loopback.wait_for_port(3128)
    assert via_proxy(loopback, "127.0.0.1:8080").startswith("503 this agent has yet to reach")
    relay.start()
    wait_for(lambda: via_proxy(loopback, "127.0.0.1:8080") == "web", "the directory")


def test_forward_moves_on_when_a_target_dies_or_its_node_goes_dark(lab):
    relay = lab.relay()
    one, two, worker = (lab.hidden_host(name) for name in ("one", "two", "worker"))
    stop = {host.name: greet_on(host, 6443, host.name) for host in (one, two)}
    for host in (one, two):
        relay.join(host, "--expose=apiserver", wait=False)
    forward = "--forward=127.0.0.1:6443=one/apiserver,two/apiserver"
    relay.join(worker, forward, role="worker").wait_until_online("one", "two")

    def served_by():
        return {greeting(worker, ("127.0.0.1", 6443)) for _ in range(4)}

    wait_for(lambda: served_by() == {"one", "two"}, "both targets")
    stop["one"]()
    assert served_by() == {"two"}
    greet_on(one, 6443, "one")
    wait_for(lambda: served_by() == {"one", "two"}, "both targets again")

    socks = [worker.connect(("127.0.0.1", 6443), timeout=15) for _ in range(2)]
    open_to = {read_line(sock): sock for sock in socks}
    with two.blackout():
        assert served_by() == {"one"}
        with pytest.raises(ConnectionResetError):  # well before the resume window ends
            open_to["two"].recv(1)
        assert echoes(open_to["one"])
