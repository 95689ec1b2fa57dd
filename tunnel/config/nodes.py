"""Nodes that a relay's YAML declares by key, in place of inviting them."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Struct

from tunnel.address import parse_port
from tunnel.config.definition import Conflict, Setting
from tunnel.config.endpoints import parse_ip
from tunnel.config.values import parse_fingerprint, parse_name, parse_role, parse_switch
from tunnel.errors import UsageError
from tunnel.protocol.directory import BUILT_IN_PORTS, Node, Role, Service


def _parse_service(text: str) -> Service:
    name, equals, port = text.partition("=")
    if not equals:
        raise UsageError(f"{text!r} names no service and port; write SERVICE: PORT")
    name = parse_name(name)
    return Service(name, parse_port(port), BUILT_IN_PORTS.get(name, 0))


class Declaration(Struct, frozen=True, kw_only=True):
    key: Annotated[
        str, Setting("FINGERPRINT", parse_fingerprint, "What `tunnel key` prints on the node.")
    ]
    role: Annotated[Role, Setting("member|worker", parse_role, "What the node may reach.")]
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
    revoked: Annotated[
        bool, Setting("", parse_switch, "Refuse the node, and keep its ports reserved.", "false")
    ] = False


def declared_node(name: str, declared: Declaration) -> Node:
    return Node(
        parse_name(name),
        declared.role,
        declared.key,
        declared.revoked,
        declared.ports,
        declared.node_ip,
        declared.address,
    )


def check_nodes(nodes: Sequence[Node], relay_ports: frozenset[int]) -> None:
    """Whatever stands for a node stands for no other, so none can capture another's traffic."""
    owners = {f"port {port}": "the relay itself" for port in relay_ports}
    for node in nodes:
        for claim in _claims(node):
            if claim in owners:
                raise Conflict(
                    "nodes",
                    f"{claim} is already taken by {owners[claim]}; each may be used once",
                    entry=node.name,
                )
            owners[claim] = f"node {node.name}"


def _claims(node: Node) -> Iterator[str]:
    yield f"name {node.name}"
    yield f"key {node.key}"
    yield from (f"IP address {ip}" for ip in sorted({*node.node_ips, node.address or ""}) if ip)
    for service in node.services:
        yield f"service {node.name}/{service.name}"
        yield f"port {service.port}"
