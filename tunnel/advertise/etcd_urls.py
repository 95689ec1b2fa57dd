"""Where an etcd member listens, and the URLs by which others reach it."""

from collections.abc import Iterable

from tunnel.address import Address, as_ip, parse_address
from tunnel.admin.status import Status
from tunnel.advertise.cluster import node_address, private_ip
from tunnel.errors import UsageError
from tunnel.protocol.directory import BUILT_IN_PORTS, Directory, Node, Role, Service

LOOPBACK = "127.0.0.1"
PEER, CLIENT = "etcd-peer", "etcd-client"


def advertised(directory: Directory, node: Node, service: str, via: str) -> list[Address]:
    virtual_port = _service(node, service).port
    if via == "mesh":
        return [Address(LOOPBACK, virtual_port)]
    if via == "network":
        return [Address(node_address(directory, node), _node_port(node, service))]
    if via == "proxy":
        return [Address(private_ip(node, "etcd"), _node_port(node, service))]
    if node.address:
        return [Address(node.address, BUILT_IN_PORTS[service])]
    if not directory.relays:
        raise UsageError("no relay is known yet; wait until `tunnel status` shows one online")
    # Sorted, because every member must write the same --initial-cluster.
    return [Address(host, virtual_port) for host in sorted({r.host for r in directory.relays})]


def listening(status: Status, node: Node, service: str, more_ips: Iterable[str]) -> list[Address]:
    """Where the node's agent will look for the service, and the same port of `more_ips`."""
    first = Address(LOOPBACK, _node_port(node, service))
    if status.agent and status.name == node.name and (given := status.agent.exposed.get(service)):
        if given.startswith("unix:") or not as_ip((first := parse_address(given)).host):
            raise UsageError(
                f"etcd listens on an IP address and a port, but the agent exposes {service} at "
                f"{given}; change its --expose"
            )
        if first.host in ("0.0.0.0", "::"):
            return [first]
    return list(dict.fromkeys([first, *(Address(ip, first.port) for ip in more_ips)]))


def _node_port(node: Node, service: str) -> int:
    return _service(node, service).node_port or BUILT_IN_PORTS[service]


def _service(node: Node, name: str) -> Service:
    if node.role is not Role.MEMBER:
        raise UsageError(
            f"{node.name} is a {node.role}, and only a member can run etcd; "
            f"on the relay, run `tunnel node {node.name} --role member`"
        )
    if not (service := node.service(name)):
        raise UsageError(f"{node.name} has no {name}; start its agent with --expose {name}")
    return service
