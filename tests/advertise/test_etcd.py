"""What `advertise --for etcd` says, for a given directory."""

import shlex
import ssl
import subprocess

import pytest
from cryptography import x509
from msgspec.structs import replace

from tests.lab import programs
from tunnel.address import Address
from tunnel.admin.status import AgentDetails, Status
from tunnel.advertise.etcd import advise
from tunnel.errors import UsageError
from tunnel.protocol.directory import Directory, Node, Role, Service

RELAY = Address("203.0.113.1", 4433)
ON_RELAY = Status(
    role="relay", name=str(RELAY), version="", pid=1, key="", uptime_s=1, ready=True, flows=0,
    directory_version=1,
)  # fmt: skip


def member(name, port, **changes):
    services = (Service("etcd-peer", port, 2380), Service("etcd-client", port + 1, 2379))
    return replace(Node(name, Role.MEMBER, "key", services=services), **changes)


def directory(*more, relays=(RELAY,)):
    nodes = [member("a", 20000), member("b", 20003, node_ips=("10.0.2.7",)), *more]
    return Directory(1, {node.name: node for node in nodes}, relays)


def on_agent(name, exposed):
    details = AgentDetails(role=Role.MEMBER, transport="auto", direct=True, exposed=exposed)
    return replace(ON_RELAY, role="agent", name=name, agent=details)


def flags(plan):
    return dict(flag.removeprefix("--").split("=", 1) for flag in plan.flags)


def test_every_founder_gets_one_initial_cluster_with_a_url_for_each_relay():
    cluster = directory(relays=(Address("relay.test", 4433), Address("2001:db8::1", 443)))
    a = flags(advise(ON_RELAY, cluster, "a", None, members=["a", "b"]))
    b = flags(advise(ON_RELAY, cluster, "b", None, members=["b", "a"]))
    assert (
        a["initial-advertise-peer-urls"] == "https://[2001:db8::1]:20000,https://relay.test:20000"
    )
    assert a["initial-cluster"] == b["initial-cluster"]
    assert b["initial-cluster"].endswith("b=https://[2001:db8::1]:20003,b=https://relay.test:20003")


@pytest.mark.parametrize(
    ("via", "changes", "url"),
    [
        ("relay", {}, "https://203.0.113.1:20006"),
        ("relay", {"address": "203.0.113.9"}, "https://203.0.113.9:2380"),
        ("mesh", {}, "https://127.0.0.1:20006"),
        ("proxy", {"node_ips": ("10.0.3.7",)}, "https://10.0.3.7:2380"),
    ],
)
def test_the_peer_url_follows_the_entrance(via, changes, url):
    plan = advise(ON_RELAY, directory(member("c", 20006, **changes)), "c", via, members=["c"])
    assert plan.peer_urls == (url,)
    assert ("HTTPS_PROXY" in plan.environment) == (via == "proxy")


def test_etcd_listens_where_its_agent_will_look():
    status = on_agent("a", {"etcd-peer": "192.168.1.10:12380", "etcd-client": None})
    plan = advise(status, directory(), "a", None, members=["a"])
    assert flags(plan)["listen-peer-urls"] == "https://192.168.1.10:12380"
    assert flags(plan)["listen-client-urls"] == "https://127.0.0.1:2379"


def test_a_learner_joins_only_members_that_have_joined_and_are_not_revoked():
    absent = [member("c", 20006, key=None), member("d", 20009, revoked=True)]
    plan = advise(ON_RELAY, directory(*absent), "b", None, existing=True)
    assert [entry[0] for entry in flags(plan)["initial-cluster"].split(",")] == ["a", "b"]
    assert [step.name for step in plan.steps] == ["certificate", "add", "start", "promote"]


def test_a_moving_member_keeps_its_private_address_and_cannot_found_a_cluster_by_mistake():
    plan = advise(ON_RELAY, directory(), "b", None)
    assert "10.0.2.7" in plan.certificate_hosts
    assert "https://10.0.2.7:2380" in flags(plan)["listen-peer-urls"]
    assert flags(plan)["initial-cluster-state"] == "existing"


@pytest.mark.parametrize("name", ["c", "ca", "long." * 20 + "name"])
def test_the_text_runs_in_a_shell_and_a_second_paste_keeps_the_authority(tmp_path, name):
    cluster = directory(
        member(name, 20006), relays=(Address("2001:db8::1", 1), Address("r.test", 1))
    )
    plan = advise(ON_RELAY, cluster, name, None, members=[name, "a"])
    script = 'etcd() { printf "%s\\n" "$@"; }\n' + plan.text()
    authorities = set()
    for _ in range(2):
        env = {"PATH": programs.path("openssl")}
        printed = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=env, text=True)
        authorities.add((tmp_path / "pki/ca.crt").read_text())
    assert len(authorities) == 1
    assert tuple(shlex.split(printed)) == plan.flags
    file, key = (tmp_path / flags(plan)[flag] for flag in ("cert-file", "key-file"))
    ssl.create_default_context().load_cert_chain(file, key)
    extensions = x509.load_pem_x509_certificate(file.read_bytes()).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {str(each.value) for each in names} == {"2001:db8::1", "r.test", "127.0.0.1"}
    assert not extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    assert not key.stat().st_mode & 0o077


@pytest.mark.parametrize(
    ("name", "via", "options", "message"),
    [
        ("z", None, {}, "no node called 'z'"),
        ("a", None, {"members": ["a", "z"]}, "no node called 'z'"),
        ("a", None, {"members": ["b"]}, "must include a"),
        ("a", None, {"members": ["a", "b", "a"]}, "twice"),
        ("a", None, {"members": ["a"], "existing": True}, "no other member"),
        ("w", None, {}, "--role member"),
        ("a", "proxy", {}, "--node-ip"),
        ("b", "proxy", {"tls": False}, "--via mesh"),
    ],
)
def test_a_request_that_cannot_work_names_the_fix(name, via, options, message):
    with pytest.raises(UsageError, match=message):
        advise(ON_RELAY, directory(Node("w", Role.WORKER)), name, via, **options)
