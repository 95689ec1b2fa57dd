import socket
import ssl
import threading
from contextlib import suppress

import pytest

from tests.entrances.clients import greet_on
from tests.exits.dialling import running_exits
from tests.lab.etcd import start_member
from tunnel.address import Address
from tunnel.demo.pki import Authority
from tunnel.demo.processes import wait_for
from tunnel.exits import limits
from tunnel.protocol.reasons import Reason

ETCD = ("etcd-peer", "etcd-client")
QUICK_ELECTION = ("--heartbeat-interval=10", "--election-timeout=100")


class Kubelet:
    """Answers every HTTPS request with one status, and counts them."""

    def __init__(self, host, status, address="127.0.0.1"):
        self.status, self.requests = status, 0
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(*Authority(host.folder / "pki").issue("kubelet"))
        self._listener = host.listen(10250, address)
        host.lab.cleanup.callback(self.stop)
        threading.Thread(target=self._accept, daemon=True).start()

    def stop(self):
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                threading.Thread(target=self._answer, args=(sock,), daemon=True).start()

    def _answer(self, sock):
        with suppress(OSError), sock, self._context.wrap_socket(sock, server_side=True) as tls:
            tls.recv(4096)
            self.requests += 1
            tls.sendall(b"HTTP/1.1 %d Status\r\n\r\n" % self.status)


def admits(agent, service):
    outcome = agent.dial(service, guarded=True)
    assert isinstance(outcome, socket.socket) or outcome.reason is Reason.UNGUARDED, outcome
    return isinstance(outcome, socket.socket)


@pytest.fixture
def node(lab):
    return lab.unplugged_host("node")


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "0.0.0.0"])
def test_many_dials_share_one_check(node, address, monkeypatch):
    monkeypatch.setattr(limits, "UNSEEN_VERDICT_LIFE", 0)
    kubelet = Kubelet(node, 401, address)
    with running_exits(node) as agent:
        assert all(isinstance(sock, socket.socket) for sock in agent.dial_many("kubelet", True, 20))
        assert admits(agent, "kubelet") and agent.answered_at_once
    assert kubelet.requests == 1


@pytest.mark.parametrize("nested", [False, True])
def test_verdict_ends_with_the_listening_socket(lab, node, nested):
    inner = lab.unplugged_host("inner") if nested else node
    guarded = Kubelet(inner, 401)
    with running_exits(node, netns=str(inner.pid) if nested else None) as agent:
        assert admits(agent, "kubelet") and admits(agent, "kubelet")
        guarded.stop()
        Kubelet(inner, 200)
        assert not admits(agent, "kubelet")


def test_listener_here_does_not_vouch_for_one_on_another_host(lab, monkeypatch):
    monkeypatch.setattr(limits, "UNSEEN_VERDICT_LIFE", 0)
    router = lab.nat()
    node, other = lab.host("node", router), lab.host("other", router)
    Kubelet(node, 401, "0.0.0.0")
    kubelet = Kubelet(other, 401, other.address)
    with running_exits(node, {"kubelet": Address(other.address, 10250)}) as agent:
        assert admits(agent, "kubelet")
        kubelet.status = 200
        assert not admits(agent, "kubelet")


def test_service_that_becomes_guarded_is_admitted(node):
    kubelet = Kubelet(node, 200)
    with running_exits(node) as agent:
        assert "--anonymous-auth=false" in str(agent.dial("kubelet", guarded=True))
        kubelet.status = 403
        wait_for(lambda: admits(agent, "kubelet"), "a new check")


def test_users_own_service_is_never_taken_for_guarded(node):
    greet_on(node, 8080, "web")
    with running_exits(node, {"web": Address("127.0.0.1", 8080)}) as agent:
        assert not admits(agent, "web")


@pytest.mark.parametrize("version", ["3.4", "3.5"])
def test_real_etcd_is_admitted_only_while_it_demands_certificates(node, version):
    authority = Authority(node.folder / "pki")

    def run_etcd(name, *flags, authority=authority):
        url = f"{'https' if authority else 'http'}://127.0.0.1:2380"
        member = start_member(
            node, name, {name: url}, *QUICK_ELECTION, *flags, version=version, authority=authority
        )
        member.wait_until_healthy()
        admitted = [service for service in ETCD if admits(agent, service)]
        member.process.kill()
        return admitted

    # No dial happens while it is down, so only the new listening socket shows the restart.
    with running_exits(node) as agent:
        assert run_etcd("mutual") == list(ETCD)
        no_certificates = [
            f"--{side}{flag}"
            for side in ("", "peer-")
            for flag in ("client-cert-auth=false", "trusted-ca-file=")
        ]
        assert run_etcd("open-tls", *no_certificates) == []
        both = "--listen-client-urls=https://0.0.0.0:2379,http://0.0.0.0:2379"
        assert run_etcd("both-schemes", both) == ["etcd-peer"]
        assert run_etcd("plain", authority=None) == []
