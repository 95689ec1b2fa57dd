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


def on_agent(name, **settings):
    details = AgentDetails(role=Role.MEMBER, transport="auto", direct=True, **settings)
    return replace(ON_RELAY, role="agent", name=name, agent=details)


def flags(plan):
    return dict(flag.removeprefix("--").split("=", 1) for flag in plan.flags)


def test_every_founder_gets_one_initial_cluster_with_a_url_for_each_relay():
    cluster = directory(relays=(Address("relay.test", 4433), Address("2001:db8::1", 443)))
    a = flags(advise(ON_RELAY, cluster, "a", "relay", members=["a", "b"]))
    b = flags(advise(ON_RELAY, cluster, "b", "relay", members=["b", "a"]))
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


@pytest.mark.parametrize(
    ("status", "relays", "way"),
    [
        (on_agent("b"), 1, "relay"),
        (on_agent("b", proxy=("unix:/proxy.sock",)), 1, "relay"),
        (on_agent("b", mesh=True), 1, "mesh"),
        (on_agent("a", mesh=True), 1, "mesh"),
        (on_agent("b", proxy=("127.0.0.1:3128",)), 2, "proxy"),
        (on_agent("b"), 2, "mesh"),
        (ON_RELAY, 2, "mesh"),
    ],
)
def test_the_default_way_follows_the_agent_and_outlives_one_of_several_relays(status, relays, way):
    cluster = directory(relays=(RELAY, Address("203.0.113.2", 4433))[:relays])
    assert advise(status, cluster, "b", None, members=["b"]).via == way


@pytest.mark.parametrize("network", [False, True])
def test_plain_http_goes_by_the_mesh_whatever_the_agent_runs(network):
    cluster = directory(member("c", 20006, network=network, number=3))
    assert advise(on_agent("c"), cluster, "c", None, members=["c"], tls=False).via == "mesh"


def test_the_old_relay_is_redirected_on_etcds_ports_alone_even_to_a_name(lab):
    cluster = directory(relays=(Address("relay.test", 4433),))
    redirect = advise(ON_RELAY, cluster, "a", None, old_relay="192.0.2.9").steps[0].shell
    host = lab.host("a")
    host.resolve("relay.test", "203.0.113.7")
    host.run("sh", "-ec", f"systemctl() {{ :; }}\n{redirect}")
    rule = "ip daddr 192.0.2.9 tcp dport { 20000, 20001, 20003, 20004 } dnat ip to 203.0.113.7"
    assert rule in host.run("nft", "list", "ruleset").stdout


def test_the_old_relay_is_redirected_only_to_an_address_of_its_ip_version():
    six = Address("2001:db8::1", 4433)
    plan = advise(ON_RELAY, directory(relays=(six, RELAY)), "a", None, old_relay="192.0.2.9")
    assert f"dnat ip to {RELAY.host}" in plan.steps[0].shell
    with pytest.raises(UsageError, match="same IP version"):
        advise(ON_RELAY, directory(relays=(six,)), "a", None, old_relay="192.0.2.9")


@pytest.mark.parametrize("host", ["::", "0.0.0.0", "10.0.2.8"])
def test_etcds_gateway_reaches_its_own_listen_address_without_the_proxy(host):
    status = on_agent("b", exposed={"etcd-client": str(Address(host, 2379))})
    plan = advise(status, directory(), "b", "proxy", members=["b"])
    assert f"https://{Address(host, 2379)}" in flags(plan)["listen-client-urls"]
    assert host in plan.environment["NO_PROXY"].split(",")


def test_a_client_gets_every_members_endpoint_and_no_server_certificate():
    cluster = directory(Node("laptop", Role.CLIENT, "key"))
    plan = advise(ON_RELAY, cluster, "laptop", None)
    endpoints = plan.environment["ETCDCTL_ENDPOINTS"]
    assert endpoints == "https://127.0.0.1:20001,https://127.0.0.1:20004"
    assert "extendedKeyUsage=clientAuth" in plan.text() and "subjectAltName" not in plan.text()
    assert "laptop" not in advise(ON_RELAY, cluster, "b", None, existing=True).text()


def test_a_replacement_keeps_its_data_when_the_cluster_does_not_answer(tmp_path):
    steps = {s.name: s.shell for s in advise(ON_RELAY, directory(), "b", None, replace=True).steps}
    (tmp_path / "b.etcd").mkdir()
    script = f"etcdctl() {{ false; }}; systemctl() {{ :; }}\n{steps['remove']}"
    assert subprocess.run(["sh", "-c", script], cwd=tmp_path).returncode
    assert (tmp_path / "b.etcd").is_dir()


def test_etcd_listens_where_its_agent_will_look():
    status = on_agent("a", exposed={"etcd-peer": "192.168.1.10:12380", "etcd-client": None})
    plan = advise(status, directory(), "a", None, members=["a"])
    assert flags(plan)["listen-peer-urls"] == "https://192.168.1.10:12380"
    assert flags(plan)["listen-client-urls"] == "https://127.0.0.1:2379"


def test_a_learner_joins_only_members_that_have_joined_and_are_not_revoked():
    absent = [member("c", 20006, key=None), member("d", 20009, revoked=True)]
    plan = advise(ON_RELAY, directory(*absent), "b", None, existing=True)
    assert [entry[0] for entry in flags(plan)["initial-cluster"].split(",")] == ["a", "b"]
    assert [step.name for step in plan.steps] == [
        *("request", "certificate", "add", "configure", "start", "promote", "health")
    ]


def test_a_moving_member_keeps_its_private_address_and_cannot_found_a_cluster_by_mistake():
    plan = advise(ON_RELAY, directory(), "b", None)
    assert "10.0.2.7" in plan.certificate_hosts
    assert "https://10.0.2.7:2380" in flags(plan)["listen-peer-urls"]
    assert flags(plan)["initial-cluster-state"] == "existing"


@pytest.mark.parametrize("name", ["c", "ca", "long." * 20 + "name"])
def test_the_text_runs_in_a_shell_and_a_second_paste_keeps_the_keys(tmp_path, name):
    cluster = directory(
        member(name, 20006), relays=(Address("2001:db8::1", 1), Address("r.test", 1))
    )
    plan = advise(ON_RELAY, cluster, name, "relay", members=[name, "a"])
    (tmp_path / "etcd").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "etcd").chmod(0o755)
    script = plan.text().partition(f"\n\n{plan.steps[-2].text()}")[0] + "\nsh start-etcd"
    keys = set()
    for _ in range(2):
        env = {"PATH": f"{tmp_path}:{programs.path('openssl')}"}
        done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True)
        assert done.returncode == 0 and b"Warning" not in done.stderr
        keys.add(tuple(key.read_text() for key in sorted(tmp_path.glob("pki/*.key"))))
    assert [len(each) for each in keys] == [2]
    assert tuple(shlex.split(done.stdout.decode())) == plan.flags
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
        ("a", None, {"members": ["a", "z"]}, "no node called 'z'.*invite"),
        ("a", None, {"members": ["b"]}, "must include a"),
        ("a", None, {"members": ["a", "b", "a"]}, "twice"),
        ("a", None, {"members": ["a"], "existing": True}, "no other member"),
        ("a", None, {"restore": "file"}, "with --members"),
        ("a", None, {"restore": "file", "replace": True}, "only one of"),
        ("a", None, {"renew": True, "members": ["a"]}, "take no --members"),
        ("a", None, {"renew": True, "tls": False}, "no certificate"),
        ("a", None, {"old_relay": RELAY.host}, "still listed"),
        ("a", "network", {"members": ["a"]}, "start it with --network"),
        ("w", None, {}, "--role member"),
        ("a", "proxy", {}, "--node-ip"),
        ("b", "proxy", {"tls": False}, "--via mesh"),
        ("b", "network", {"tls": False}, "pods.*--via mesh"),
    ],
)
def test_a_request_that_cannot_work_names_the_fix(name, via, options, message):
    with pytest.raises(UsageError, match=message):
        advise(ON_RELAY, directory(Node("w", Role.WORKER)), name, via, **options)
