"""What the demo does, from the first namespace to the last measurement."""

import os
import secrets
import shutil
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import closing

import httpx
import msgspec
from msgspec import Struct

from tunnel.address import Address
from tunnel.advertise.etcd import Runbook
from tunnel.demo.daemons import Agent, Relay
from tunnel.demo.etcd import Member
from tunnel.demo.pki import Authority
from tunnel.demo.processes import PATIENCE_SECONDS, ProcessGroup
from tunnel.demo.topology import NODES, Site, behind_nat, on_loopback
from tunnel.errors import TunnelError

SAMPLES = 50

Say = Callable[[str], None]


class NodeOutcome(Struct, frozen=True):
    name: str
    private_address: str
    public_address: str
    virtual_address: str
    transport: str
    rtt_ms: float | None


class Outcome(Struct, frozen=True):
    written: str
    read: str | None
    median_ms: dict[str, float]


class Report(Struct, frozen=True):
    network: str  # nat or loopback
    service: str  # etcd or echo
    nodes: list[NodeOutcome]
    outcome: Outcome


def run_demo(say: Say, *, loopback: bool) -> Report:
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
    etcd = shutil.which("etcd", path=path)
    with closing(ProcessGroup(path)) as group:
        try:
            hosts = on_loopback(group) if loopback else behind_nat(group)
        except (TunnelError, OSError) as error:
            say(f"NAT cannot be built here: {str(error).splitlines()[0]}")
            hosts, loopback = on_loopback(group), True
        if loopback:
            say("Everything runs on loopback, with no NAT.")
        else:
            say("Nodes a, b and c each sit behind a real NAT of their own, in network namespaces.")
        if not etcd:
            say("There is no etcd on PATH, so a built-in echo service takes its place.")

        # An echo service answers anyone, so the relay must be told to let members reach it.
        flags = [*hosts.relay_flags, *([] if etcd else ["--allow", "members"])]
        say(f"$ tunnel relay --public {' '.join([hosts.relay.address, *flags])}")
        relay = Relay(hosts.relay, "--public", hosts.relay.address, *flags).start()
        sites = dict(zip(NODES, hosts.sites, strict=True))
        agents = {}
        for name, site in sites.items():
            say(f"$ tunnel agent --join $(tunnel invite {name} --role member)")
            agents[name] = relay.join(site.host, *_expose(site, bool(etcd)), name=name)

        service = "etcd-peer" if etcd else "echo"
        addresses = {name: relay.address_of(name, service) for name in NODES}
        try:
            if etcd:
                outcome = _carry_etcd(say, etcd, sites, agents)
            else:
                outcome = _carry_echo(say, sites["a"], sites["c"], addresses["c"])
        except (httpx.HTTPError, OSError) as error:
            raise TunnelError(f"a request through the tunnel failed: {error}") from error
        if outcome.read != outcome.written:
            raise TunnelError(f"wrote {outcome.written!r}, but read {outcome.read!r}")
        nodes = [
            NodeOutcome(
                name,
                site.host.address,
                site.public_address,
                str(addresses[name]),
                relay.node(name)["transport"],
                relay.node(name)["rtt_ms"],
            )
            for name, site in sites.items()
        ]
    return Report("loopback" if loopback else "nat", "etcd" if etcd else "echo", nodes, outcome)


def _expose(site: Site, etcd: bool) -> list[str]:
    ports = {"etcd-peer": site.peer_port, "etcd-client": site.client_port}
    exposed = ports if etcd else {"echo": site.client_port}
    return [f"--expose={service}=127.0.0.1:{port}" for service, port in exposed.items()]


def _carry_etcd(say: Say, etcd: str, sites: dict[str, Site], agents: dict[str, Agent]) -> Outcome:
    authority = Authority(sites["a"].host.group.folder / "pki")
    plans = {}
    for name, agent in agents.items():
        agent.wait_until_online(*set(NODES) - {name})
        command = ["advertise", name, "--for", "etcd", "--members", ",".join(NODES)]
        say(f"$ tunnel {' '.join(command)}")
        plans[name] = msgspec.json.decode(agent.cli(*command, "--json").stdout, type=Runbook)
    say(f"Starting {etcd} with those flags on each node, with mutual TLS.")
    members = {}
    for name, plan in plans.items():
        host, port = sites[name].host, sites[name].client_port
        authority.issue(name, *plan.certificate_hosts)
        (host.folder / "pki").symlink_to(authority.folder)
        members[name] = Member(host, name, etcd, *plan.flags, port=port, pki=authority.folder)
    for member in members.values():
        member.wait_until_healthy()

    value = f"hello-{secrets.token_hex(3)}"
    members["a"].put("greeting", value)
    say(f"Wrote {value} through a.")
    read = members["c"].get("greeting")
    say(f"Read  {read} through c.")
    medians = {
        "put through a": _median_ms(lambda: members["a"].put("greeting", value)),
        "linearizable read through c": _median_ms(lambda: members["c"].get("greeting")),
    }
    return Outcome(value, read, medians)


def _carry_echo(say: Say, client: Site, server: Site, address: Address) -> Outcome:
    with server.host.inside():
        listener = socket.create_server(("127.0.0.1", server.client_port))
    with client.host.inside():
        near = socket.create_connection((address.host, address.port), PATIENCE_SECONDS)
    value = f"hello-{secrets.token_hex(3)}".encode()
    listener.settimeout(PATIENCE_SECONDS)
    with listener, near, listener.accept()[0] as far:
        far.settimeout(PATIENCE_SECONDS)

        def round_trip() -> bytes:
            near.sendall(value)
            far.sendall(far.recv(len(value)))
            return near.recv(len(value))

        read = round_trip().decode()
        say(f"Sent {value.decode()} from a to the service on c, and got back {read}.")
        return Outcome(value.decode(), read, {"echo from a to c": _median_ms(round_trip)})


def _median_ms(request: Callable[[], object]) -> float:
    def once() -> float:
        started = time.perf_counter()
        request()
        return time.perf_counter() - started

    return round(1000 * statistics.median(once() for _ in range(SAMPLES)), 2)
