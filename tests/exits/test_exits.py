import socket

import psutil
import pytest

from tests.entrances.clients import greet_on, read_line
from tests.exits.dialling import running_exits
from tests.lab.echo import echoes
from tunnel.address import Address, UnixAddress
from tunnel.config.agent import Forward
from tunnel.demo.processes import wait_for
from tunnel.exits import limits
from tunnel.io import connect
from tunnel.io.listening import reset
from tunnel.protocol.directory import RESPONDER, Role, Target
from tunnel.protocol.reasons import Reason

LAN = "192.168.1.10"
WEB = {"web": Address("127.0.0.1", 8080)}


@pytest.fixture
def node(lab):
    host = lab.unplugged_host("node")
    host.ip(f"address add {LAN}/32 dev lo")
    return host


@pytest.mark.parametrize(
    ("expose", "role", "offered"),
    [
        (None, Role.MEMBER, {"etcd-peer": 2380, "etcd-client": 2379, "kubelet": 10250}),
        (None, Role.WORKER, {"kubelet": 10250}),
        (None, None, {}),
        (WEB | {"file": UnixAddress("/run/x")}, Role.MEMBER, {"web": 8080, "file": 0}),
    ],
)
def test_role_gives_the_services_unless_any_is_named(node, expose, role, offered):
    with running_exits(node, expose, role) as agent:
        assert agent.exits.offered() == offered


def test_nothing_is_dialled_but_what_is_exposed(node):
    greet_on(node, 2379, "etcd")
    with running_exits(node, role=Role.WORKER) as agent:
        for service in ("etcd-client", "127.0.0.1:2379"):
            assert agent.dial(service).reason is Reason.NOT_EXPOSED
        assert echoes(agent.dial(RESPONDER))


def test_built_in_service_is_found_again_wherever_it_moves(node):
    with running_exits(node) as agent:
        for address in (LAN, "::1", "127.0.0.1"):
            stop = greet_on(node, 2379, f"etcd at {address}", address)
            assert read_line(agent.dial("etcd-client")) == f"etcd at {address}"
            stop()
        assert "cannot reach etcd-client at 127.0.0.1:2379" in str(agent.dial("etcd-client"))


def test_dial_to_a_known_local_port_is_answered_at_once(node):
    greet_on(node, 8080, "web")
    with running_exits(node, WEB) as agent:
        agent.dial("web")
        assert read_line(agent.dial("web")) == "web"
        assert agent.answered_at_once


def test_given_address_is_never_replaced(node):
    greet_on(node, 2379, "etcd", LAN)
    with running_exits(node, {"etcd-client": Address("127.0.0.1", 2379)}) as agent:
        assert agent.dial("etcd-client").reason is Reason.UNREACHABLE


@pytest.mark.parametrize(("own", "service"), [("127.0.0.1", LAN), ("localhost", "::1")])
def test_search_passes_over_the_agents_own_forward(node, own, service):
    greet_on(node, 6443, "the forward")
    greet_on(node, 6443, "apiserver", service)
    forward = Forward(Address(own, 6443), (Target("node", "apiserver"),))
    with running_exits(node, {"apiserver": None}, forward=(forward,)) as agent:
        assert read_line(agent.dial("apiserver")) == "apiserver"


@pytest.mark.parametrize("address", [None, Address(LAN, 2380)])
def test_etcd_peer_on_this_host_is_dialled_from_loopback(node, address):
    listener = node.listen(2380, LAN)
    with running_exits(node, {"etcd-peer": address}) as agent:
        for _ in ("found", "remembered"):
            agent.dial("etcd-peer")
            connection, (source, _) = listener.accept()
            connection.close()
            assert source == "127.0.0.1"


def test_service_on_another_host_is_dialled_until_the_timeout(lab, monkeypatch):
    router = lab.nat()
    node, other = lab.host("node", router), lab.host("other", router)
    greet_on(other, 2380, "etcd", other.address)
    with running_exits(node, {"etcd-peer": Address(other.address, 2380)}) as agent:
        assert [read_line(agent.dial("etcd-peer")) for _ in range(2)] == ["etcd"] * 2
        other.nft("table ip t { chain c { type filter hook input priority 0; drop; }; }")
        monkeypatch.setattr(limits, "DIAL_TIMEOUT", 0.1)
        for _ in ("remembered", "forgotten"):
            assert "timed out" in str(agent.dial("etcd-peer"))


def test_socket_file_with_a_full_backlog_is_waited_for(node):
    path = str(node.folder / "service.sock")
    with (
        socket.socket(socket.AF_UNIX) as listener,
        running_exits(node, {"file": UnixAddress(path)}) as agent,
    ):
        assert "no such file" in str(agent.dial("file"))
        listener.bind(path)
        listener.listen(0)
        agent.dial("file")
        outcomes = []
        agent.token.run_sync_soon(agent.exits.dial, "file", False, outcomes.append)
        agent.dial(RESPONDER)  # by its answer, the dial before it has begun
        assert not outcomes
        listener.accept()[0].close()
        with wait_for(lambda: outcomes, "the second dial")[0] as sock:
            assert sock.getpeername() == path


def test_namespace_that_is_made_anew_is_entered_again(lab, node):
    name = node.folder / "pid"
    with running_exits(node, netns=str(name)) as agent:
        assert "cannot enter network namespace" in str(agent.dial("kubelet"))
        for run in ("first", "second"):
            inner = lab.unplugged_host(run)
            inner.ip(f"address add {LAN}/32 dev lo")
            greet_on(inner, 10250, run, LAN)
            name.write_text(f"{inner.pid}\n")
            dials = agent.dial_many("kubelet", False, 3 * limits.SOCKETS_PER_REQUEST)
            assert {read_line(sock) for sock in dials} == {run}


def test_file_that_is_no_namespace_is_named_as_the_cause(node):
    with running_exits(node, netns="/dev/null") as agent:
        assert "cannot enter network namespace /dev/null" in str(agent.dial("kubelet"))


@pytest.mark.parametrize("last_words", [b"", b"busy\n"])
def test_service_that_accepts_and_resets_is_not_dialled_again(node, monkeypatch, last_words):
    listener, progress, accepted = node.listen(2379), connect._progress, []

    def reset_before_the_exit_looks(sock):
        accepted.append(listener.accept()[0])
        accepted[-1].sendall(last_words)
        reset(accepted[-1])
        return progress(sock)

    monkeypatch.setattr(connect, "_progress", reset_before_the_exit_looks)
    with running_exits(node) as agent:
        for dials in (1, 2):
            outcome = agent.dial("etcd-client")
            assert read_line(outcome) == "busy" if last_words else outcome.reason is Reason.RESET
            assert len(accepted) == dials


def test_deleted_namespace_is_let_go_without_waiting_for_a_dial(lab, node):
    inner, name = lab.unplugged_host("inner"), node.folder / "netns"
    name.symlink_to(f"/proc/{inner.pid}/ns/net")
    greet_on(inner, 10250, "kubelet")
    before = set(psutil.Process().children())
    with running_exits(node, netns=str(name)) as agent:
        assert read_line(agent.dial("kubelet")) == "kubelet"
        (visitor,) = set(psutil.Process().children()) - before
        name.unlink()
        wait_for(lambda: not visitor.is_running(), "the child inside it to end")
