"""Checks, from a relay, each service of its nodes and the port that leads to it."""

from functools import partial
from ipaddress import ip_network

import psutil
import trio
from cryptography import x509

from tunnel.address import Address, as_ip, parse_address
from tunnel.admin.status import RelayDetails
from tunnel.advertise.etcd_urls import advertised
from tunnel.doctor import limits
from tunnel.doctor.addresses import check_address
from tunnel.doctor.anonymous import check_anonymous
from tunnel.doctor.certificates import check_expiry, check_hosts, covers, names_in
from tunnel.doctor.context import ETCD, RunningProcess
from tunnel.doctor.finding import Check, Finding
from tunnel.doctor.probe import Behaviour, Reply, fetch_certificate
from tunnel.doctor.together import each_of, findings_of
from tunnel.entrances.virtual import MESH_HOST
from tunnel.errors import TunnelError
from tunnel.exits.listeners import find_listeners
from tunnel.protocol.directory import BUILT_IN_PORTS, Role, Service, Target
from tunnel.protocol.reasons import Reason, Refused

# `is_private` also counts the ranges that documentation uses for public addresses.
_PRIVATE = [
    ip_network(each)
    for each in ("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "::1", "fc00::/7")
]
_ADMIT_STRANGERS = {"members", "0.0.0.0/0", "::/0"}  # a member may share its public address


class RelayServiceChecks:
    def __init__(self, running: RunningProcess, details: RelayDetails) -> None:
        self._running = running
        self._details = details
        self._replies: dict[Target, Reply | TunnelError] = {}
        self._listen = parse_address(details.listen)
        self._bound = _served_ports(running.status.pid, self._listen, parse_address(details.public))

    async def run(self) -> list[Finding]:
        known = self._running.directory.nodes  # it was asked for later, and a node may have gone
        online = [node for node in self._running.status.nodes if node.online and node.name in known]
        online.sort(key=lambda node: node.role is not Role.MEMBER)
        targets = [Target(node.name, service) for node in online for service in node.services]
        tried = targets[: limits.MOST_SERVICES]
        self._replies = dict(zip(tried, await each_of(tried, self._probe), strict=True))
        findings = await findings_of(tried, self._check_service)
        if left_out := len(targets) - len(tried):
            findings.append(Check("exit").skip(f"{left_out} more services were not tried"))
        return findings

    async def _probe(self, target: Target) -> Reply | TunnelError:
        try:
            with await self._running.open_flow(target) as flow:
                return await fetch_certificate(flow) if target.service in BUILT_IN_PORTS else None
        except TunnelError as error:
            return error

    async def _check_service(self, target: Target) -> list[Finding]:
        name, subject, reply = target.service, str(target), self._replies[target]
        service = self._running.directory.nodes[target.node].service(name)
        if not service:
            return []
        if self._listen.port in self._bound and service.port not in self._bound:
            return [await _taken(target, service.port)]
        if isinstance(reply, TunnelError):
            return self._explain(target, service, reply)
        if reply is Behaviour.SILENT:
            cause = "it accepts connections, but does not answer"
            return [Check("exit", subject).fail(cause, f"run `tunnel doctor` on {target.node}")]
        host = self._listen.host  # a connection to a wildcard goes to loopback
        local = Address("127.0.0.1" if host == "::" else host, service.port)
        findings = [await check_address(target, local, reply, admitted=True)]
        if isinstance(reply, x509.Certificate):
            findings += [check_expiry(subject, name, reply), *self._check_hosts(target, reply)]
        if reply:
            allow = self._details.allow
            consequence = (
                f"Any host at an address that --allow {','.join(allow)} admits can use it"
                if allow
                else "Nodes' connections to its port on this relay are refused"
            )
            fatal = name in ETCD and not _ADMIT_STRANGERS.isdisjoint(allow)
            connect = partial(self._running.open_flow, target)
            findings.append(await check_anonymous(subject, name, connect, consequence, fatal=fatal))
        return findings

    def _explain(self, target: Target, service: Service, error: TunnelError) -> list[Finding]:
        check, elsewhere = Check("exit", str(target)), f"run `tunnel doctor` on {target.node}"
        reason = error.reason if isinstance(error, Refused) else None
        # A service keeps its port when it is withdrawn, and most ports of a range are unused.
        if reason is Reason.NOT_EXPOSED or service.name.endswith(f"-{service.node_port}"):
            return []
        if service.name not in BUILT_IN_PORTS or reason is not Reason.UNREACHABLE:
            return [check.fault(str(error), elsewhere, fatal=service.name not in BUILT_IN_PORTS)]
        node = self._running.status.node(target.node)
        if node and node.services[service.name].state in ("up", "down"):  # "up" until just now
            return [check.fail("it has stopped: its agent can no longer reach it", elsewhere)]
        # Every node offers its role's services, whether or not it runs them.
        cause = "not running, or not where its agent looks for it"
        replies = (reply for each, reply in self._replies.items() if each.node == target.node)
        if all(isinstance(reply, TunnelError) for reply in replies):
            return [check.warn(cause, elsewhere)]
        return [check.skip(cause)]

    def _check_hosts(self, target: Target, certificate: x509.Certificate) -> list[Finding]:
        directory = self._running.directory
        node = directory.nodes[target.node]
        if target.service not in ETCD or node.role is not Role.MEMBER:
            return []
        hosts = [each.host for each in advertised(directory, node, target.service, "relay")]
        names = names_in(certificate)
        if not all(covers(names, host) for host in hosts):
            # Only the node knows what etcd advertises, so any way that the certificate fits passes.
            mesh = [] if any(map(_is_public_ip, names)) else [MESH_HOST]
            others = filter(None, (directory.ip_of(node), *node.node_ips, *mesh))
            hosts = [host for host in others if covers(names, host)][:1] or hosts
        return [check_hosts(str(target), node.name, certificate, hosts, certain=False)]


def _is_public_ip(name: str) -> bool:
    ip = as_ip(name)
    return bool(ip and not any(ip in network for network in _PRIVATE))


def _served_ports(pid: int, listen: Address, public: Address) -> set[int]:
    """Empty, or another process's, if the relay is in another process namespace."""
    try:
        sockets = psutil.Process(pid).net_connections("tcp")
    except psutil.Error:
        return set()

    def serves(host: str) -> bool:
        # With its wildcard taken, a relay binds whichever single addresses are left.
        ip = as_ip(host)
        outward = ip and not (ip.is_loopback or ip.is_link_local)
        return host == listen.host or bool(outward and (":" in host) == (":" in public.host))

    bound = (each.laddr for each in sockets if each.status == psutil.CONN_LISTEN)
    return {address.port for address in bound if address and serves(address.ip)}


async def _taken(target: Target, port: int) -> Finding:
    search = partial(find_listeners, port, suspects=set(), budget=limits.SEARCH_BUDGET)
    holder = next((e for e in await trio.to_thread.run_sync(search) if e.here and e.program), None)
    who = f"{holder.program} (pid {holder.pid})" if holder else "another program"
    return Check("address", str(target)).fail(
        f"the relay cannot listen on its port {port}: {who} holds it",
        "stop that program or move it; the relay takes the port by itself once it is free",
    )
