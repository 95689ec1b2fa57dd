"""Nodes that a relay's YAML declares by key, in place of inviting them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

from msgspec import Struct

from tunnel.address import Address, as_ip, parse_port
from tunnel.config.definition import Conflict, Setting
from tunnel.config.endpoints import parse_ip
from tunnel.config.limits import MAX_NODE_IPS
from tunnel.config.values import (
    parse_count,
    parse_fingerprint,
    parse_name,
    parse_role,
    parse_switch,
)
from tunnel.errors import UsageError
from tunnel.protocol.directory import BUILT_IN_PORTS, NAME_PATTERN, Node, Role, Service

_EVERY_HOST = ("localhost", "127.0.0.1", "::1")  # where --mesh answers, on every node


def _parse_service(text: str) -> Service:
    name, equals, port = text.partition("=")
    if not equals:
        raise UsageError(f"{text!r} names no service and port; write SERVICE: PORT")
    name = parse_name(name)
    return Service(name, parse_port(port), BUILT_IN_PORTS.get(name, 0))


class NodeSettings(Struct, frozen=True, kw_only=True):
    key: Annotated[
        str, Setting("FINGERPRINT", parse_fingerprint, "What `tunnel key` prints on the node.")
    ]
    role: Annotated[Role, Setting("|".join(Role), parse_role, "What the node may reach.")]
    ports: Annotated[
        tuple[Service, ...],
        Setting(
            "SERVICE=PORT",
            _parse_service,
            "The virtual port of a service, the same on every relay.",
            collect=tuple,
            pairs=True,
        ),
    ] = ()
    node_ip: Annotated[
        tuple[str, ...],
        Setting("IP", parse_ip, "A private address that the cluster knows it by.", collect=tuple),
    ] = ()
    address: Annotated[
        str | None,
        Setting("IP", parse_ip, "Its own IP on the relay, where services keep their native ports."),
    ] = None
    number: Annotated[
        int | None,
        Setting("N", parse_count, "It gets the Nth address of node-cidr and /24 of pod-cidr."),
    ] = None
    revoked: Annotated[
        bool, Setting("", parse_switch, "Refuse the node, and keep its ports reserved.", "false")
    ] = False


def declared_node(name: str, declared: NodeSettings) -> Node:
    return Node(
        parse_name(name),
        declared.role,
        declared.key,
        declared.revoked,
        declared.ports,
        declared.node_ip,
        declared.address,
        declared.number or 0,
    )


def check_hosts(node: Node, relays: Iterable[Address]) -> None:
    """Keeps a node from the hosts that are no node's."""
    if not re.match(NAME_PATTERN, node.name):
        raise UsageError(
            f"{node.name[:80]!r} is not a node name; use up to 253 lower-case letters, digits, "
            "'-' and '.', with a letter or digit at each end"
        )
    if len(node.node_ips) > MAX_NODE_IPS:
        raise UsageError(f"a node may have {MAX_NODE_IPS} node IPs; give {node.name} fewer")
    if not node.role.serves and (node.services or node.number or node.hosts()[1:]):
        raise UsageError(f"{node.name} is a client, which has no port, number or IP; give it none")
    relay_hosts = {address.host for address in relays}
    for host in node.hosts():
        ip = as_ip(host)
        if host in relay_hosts:
            raise UsageError(f"{node.name} cannot have {host}, which is a relay's; choose another")
        if host in _EVERY_HOST or (ip and (ip.is_unspecified or ip.is_multicast)):
            raise UsageError(f"{host} cannot stand for one node; choose another for {node.name}")


def check_nodes(
    nodes: Sequence[Node], relays: Sequence[Address], relay_ports: frozenset[int]
) -> None:
    """Whatever stands for a node stands for no other, so none can capture another's traffic."""
    owners = {f"port {port}": "the relay itself" for port in relay_ports}
    for node in nodes:
        try:
            check_hosts(node, relays)
            for claim in _claims(node):
                if owner := owners.get(claim):
                    raise UsageError(f"{claim} is already taken by {owner}; each may be used once")
                owners[claim] = f"node {node.name}"
        except UsageError as error:
            raise Conflict("nodes", str(error), entry=node.name) from error


def _claims(node: Node) -> Iterator[str]:
    yield f"name {node.name}"
    yield f"key {node.key}"
    yield from (f"IP address {ip}" for ip in sorted(set(node.hosts()[1:])))
    if node.number:
        yield f"number {node.number}"
    for service in node.services:
        yield f"service {node.name}/{service.name}"
        yield f"port {service.port}"
