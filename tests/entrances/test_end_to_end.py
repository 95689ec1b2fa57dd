"""Every entrance of real daemons, across NAT. The tests share one cluster."""

import contextlib
import os
import socket
import stat
import struct
import threading

import pytest

from tests.entrances.clients import (
    ask_proxy,
    client_hello,
    greet_on,
    greeting,
    in_records,
    read_all,
    read_line,
    read_status,
    serve_greeting,
)
from tests.entrances.cluster import PROXY, via_proxy
from tests.lab.echo import echoes
from tunnel.demo.processes import wait_for
from tunnel.entrances import limits

pytestmark = pytest.mark.lab


def via_sni(cluster, host, port, hello):
    try:
        with host.connect((cluster.relay.host.address, port)) as sock:
            sock.sendall(hello)
            return read_line(sock)
    except ConnectionError:
        return ""


def wait_for_problem(daemon, text):
    daemon.wait_until(lambda status: text in str(status["problems"]), f"{text!r} in the status")


def test_relays_own_host_reaches_virtual_and_native_ports(cluster):
    relay = cluster.relay
    assert greeting(relay.host, relay.address_of("b", "kubelet")) == "b/kubelet"
    assert greeting(relay.host, (cluster.address_of_a, 2379)) == "a/etcd-client"
    assert greeting(relay.host, (cluster.address_of_a, 10250)) == "a/kubelet"  # also an SNI port


def test_stranger_reaches_nothing_and_the_operator_is_told_how_to_admit_it(cluster):
    stranger = cluster.lab.host("stranger")
    assert greeting(stranger, cluster.relay.address_of("a", "apiserver")) == ""
    assert greeting(stranger, (cluster.address_of_a, 6443)) == ""
    assert via_sni(cluster, stranger, 10250, client_hello("a")) == ""
    wait_for_problem(cluster.relay, f"--allow {stranger.address}")


def test_neighbour_of_a_member_reaches_no_unguarded_service(cluster):
    neighbour = cluster.lab.host("neighbour", cluster.b.router)
    assert greeting(neighbour, cluster.relay.address_of("a", "etcd-client")) == ""
    assert greeting(neighbour, cluster.relay.address_of("a", "web")) == ""
    assert greeting(neighbour, (cluster.address_of_a, 2379)) == ""
    assert via_sni(cluster, neighbour, 2379, client_hello("a")) == ""
    wait_for_problem(cluster.relay, "--client-cert-auth")


def test_neighbour_that_routes_to_loopback_gets_neither_proxy_nor_mesh(cluster):
    neighbour = cluster.lab.host("router-of-loopback", cluster.b.router)
    for host in (neighbour, cluster.b):
        host.sysctl("net.ipv4.conf.all.route_localnet", 1)
    neighbour.ip(
        "address delete 127.0.0.1/8 dev lo", f"route add 127.0.0.1 via {cluster.b.address}"
    )
    for port in (PROXY[1], cluster.relay.address_of("a", "etcd-client").port):
        assert greeting(neighbour, ("127.0.0.1", port)) == ""
    wait_for_problem(cluster.agents["b"], "only this host may use its --proxy")
    wait_for_problem(cluster.agents["b"], "only this host may use its --mesh")


def test_member_reaches_etcd_through_each_entrance_of_its_agent(cluster):
    virtual = cluster.relay.address_of("a", "etcd-client")
    assert greeting(cluster.b, ("127.0.0.1", 7000)) == "a/etcd-client"
    for host in (cluster.a, cluster.b):
        assert greeting(host, ("127.0.0.1", virtual.port)) == "a/etcd-client"
    for target in (
        *("a:2379", "A.:2379", f"{cluster.a.address}:2379", f"{cluster.address_of_a}:2379"),
        *(virtual, f"127.0.0.1:{virtual.port}"),
    ):
        assert via_proxy(cluster.b, target) == "a/etcd-client"


def test_worker_reaches_apiserver_but_etcd_through_no_entrance(cluster):
    worker, virtual = cluster.worker, cluster.relay.address_of("a", "etcd-client")
    assert greeting(worker, ("127.0.0.1", 7002)) == "a/apiserver"
    assert greeting(worker, ("127.0.0.1", cluster.relay.address_of("a", "apiserver").port))
    assert via_proxy(worker, "a:6443") == "a/apiserver"

    for address in (virtual, (cluster.address_of_a, 2379)):
        assert greeting(worker, address) == ""
    assert via_sni(cluster, worker, 2379, client_hello("a")) == ""
    wait_for_problem(cluster.relay, "only a worker is linked")
    for port in (virtual.port, 7000, 7001):
        assert greeting(worker, ("127.0.0.1", port)) == ""
    for target in ("a:2379", f"{cluster.a.address}:2379", virtual, f"127.0.0.1:{virtual.port}"):
        assert via_proxy(worker, target).startswith("403")


def test_node_captures_nothing_by_taking_anothers_address_or_port(cluster):
    cluster.worker.ip(f"address add {cluster.a.address}/32 dev lo")
    greet_on(cluster.worker, 20000, "worker/grab")
    relay = cluster.relay
    assert greeting(relay.host, relay.address_of("worker", "grab")) == "worker/grab"
    assert via_proxy(relay.host, f"{cluster.a.address}:10250") == "a/kubelet"
    assert via_proxy(relay.host, f"{relay.host.address}:20000") != "worker/grab"
    for claim in (["--node-ip", cluster.a.address], ["--address", cluster.address_of_a]):
        assert relay.cli("invite", "thief", "--role=worker", *claim, check=False).returncode


def test_socket_files_host_names_and_port_ranges_are_services(cluster):
    file = cluster.a.socket(socket.AF_UNIX)
    file.bind(f"{cluster.a.folder}/s")
    file.listen()
    serve_greeting(file, "file")
    greet_on(cluster.a, 8080, "web")
    greet_on(cluster.a, 30001, "range-30001")
    for service in ("file", "web", "range-30001"):
        assert greeting(cluster.relay.host, cluster.relay.address_of("a", service)) == service
    assert via_proxy(cluster.b, "a:30001") == "range-30001"
    file.shutdown(socket.SHUT_RDWR)


def test_egress_selector_reaches_a_kubelet_through_a_private_socket_file(cluster):
    assert stat.S_IMODE(os.stat(cluster.socket_file).st_mode) == 0o600
    sock = cluster.egress()
    assert ask_proxy(sock, f"{cluster.worker.address}:10250", early=b"early\n")[0] == 200
    assert [read_line(sock), read_line(sock)] == ["worker/kubelet", "early"]


@pytest.mark.parametrize(
    ("target", "answer"),
    [
        ("a:22", "403 a exposes nothing on port 22"),
        ("a:2380", "502 cannot reach etcd-peer at 127.0.0.1:2380"),
        ("127.0.0.1:9", "502 cannot reach 127.0.0.1:9 directly (connection refused)"),
        ("nowhere.invalid:443", "502 cannot reach nowhere.invalid:443"),
        ("127.0.0.1:3128", "403 127.0.0.1:3128 is this proxy itself"),
        ("0.0.0.0:3128", "403 0.0.0.0:3128 is this proxy itself"),
    ],
)
def test_connect_that_fails_says_why(cluster, target, answer):
    assert via_proxy(cluster.b, target).startswith(answer)


def test_another_name_for_a_node_still_goes_through_the_tunnel(cluster):
    cluster.b.resolve("etcd.example", cluster.a.address)
    assert via_proxy(cluster.b, "etcd.example:2379") == "a/etcd-client"


def test_own_node_is_dialled_directly_on_any_port(cluster):
    greet_on(cluster.worker, 9100, "exporter", "0.0.0.0")
    for host in (cluster.worker.address, "worker", "0.0.0.0"):
        assert via_proxy(cluster.worker, f"{host}:9100") == "exporter"
    assert via_proxy(cluster.worker, "worker:10250") == "worker/kubelet"


def test_direct_target_gets_exact_bytes_and_a_half_close(cluster):
    greet_on(cluster.relay.host, 9443, "webhook")
    payload, sock = os.urandom(8 << 20), cluster.egress()
    assert ask_proxy(sock, "127.0.0.1:9443", early=b"early")[0] == 200
    sender = threading.Thread(target=lambda: (sock.sendall(payload), sock.shutdown(socket.SHUT_WR)))
    sender.start()
    assert read_all(sock) == b"webhook\nearly" + payload
    sender.join()


def test_direct_targets_reset_arrives_as_a_reset(cluster):
    listener, sock = cluster.b.listen(9444), cluster.b.connect(PROXY)
    assert ask_proxy(sock, "127.0.0.1:9444")[0] == 200
    with listener.accept()[0] as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    with pytest.raises(ConnectionResetError):
        sock.recv(1)


@pytest.mark.parametrize("name", ["b", "B.nodes.example.com"])
def test_sni_passes_on_a_hello_split_over_records_and_packets(cluster, name):
    hello = in_records(client_hello(name), 100)
    sock = cluster.relay.host.connect((cluster.relay.host.address, 10250))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for start in range(0, len(hello), 70):
        sock.sendall(hello[start : start + 70])
        cluster.relay.status()  # by its answer, the relay has read that piece by itself
    assert read_line(sock) == "b/kubelet"
    sock.shutdown(socket.SHUT_WR)
    assert read_all(sock) == hello


def test_sni_refuses_an_unknown_name_and_says_so(cluster):
    assert via_sni(cluster, cluster.relay.host, 10250, client_hello("nobody.example")) == ""
    wait_for_problem(cluster.relay, "no node is called nobody.example")


def test_oversized_and_slow_openings_are_cut_off(cluster):
    host = cluster.relay.host
    slow_head, big_head = host.connect(PROXY), host.connect(PROXY)
    slow_hello = host.connect((host.address, 10250))
    slow_head.sendall(b"CONNECT a:10250 HTTP/1.1\r\n")
    slow_hello.sendall(client_hello("a")[:-1])
    with contextlib.suppress(ConnectionError):
        big_head.sendall(b"CONNECT a:10250 HTTP/1.1\r\nX: " + b"x" * limits.MAX_REQUEST_HEAD)
    assert read_status(big_head)[0] == 431
    assert via_sni(cluster, host, 10250, b"\x16\x03\x01\xff\xff") == ""
    assert read_status(slow_head)[0] == 408
    with pytest.raises(ConnectionResetError):
        slow_hello.recv(1)


def test_offline_or_revoked_node_is_never_dialled_directly(cluster):
    relay, reachable = cluster.relay, cluster.lab.host("reachable")
    greet_on(reachable, 10250, "kubelet", "0.0.0.0")
    agent = relay.join(reachable, invite=["--node-ip", reachable.address])
    virtual, target = relay.address_of("reachable", "kubelet"), f"{reachable.address}:10250"
    assert via_proxy(relay.host, target) == "kubelet"

    agent.stop()
    wait_for(lambda: via_proxy(relay.host, target).startswith("503"), "a 503")

    agent.start()
    relay.wait_until_online("reachable")
    open_flow = relay.host.connect(virtual)
    assert read_line(open_flow) == "kubelet"
    relay.cli("revoke", "reachable")
    assert not echoes(open_flow)
    assert greeting(relay.host, virtual) == ""
    assert via_proxy(relay.host, target).startswith("403")
    assert via_proxy(relay.host, f"{reachable.address}:22").startswith("403")
