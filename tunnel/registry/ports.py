"""Gives virtual ports to services."""

import errno
import socket
from collections.abc import Iterator, Mapping
from itertools import filterfalse

from msgspec import Struct
from msgspec.structs import replace

from tunnel.address import Address
from tunnel.errors import TunnelError, describe
from tunnel.io.listening import bind
from tunnel.limits import MAX_SERVICES
from tunnel.protocol.directory import BUILT_IN_PORTS, DEFAULT_SERVICES, Node, Service
from tunnel.registry.ledger import Ledger
from tunnel.registry.limits import BUILT_IN_SHARE


class Pool(Struct, frozen=True):
    host: str  # where the relay listens on them
    ports: range
    reserved: frozenset[int] = frozenset()  # the relay's own listeners

    def unowned(self, ledger: Ledger) -> Iterator[int]:
        unowned = filterfalse(ledger.owners.__contains__, self.ports)
        return filterfalse(self.reserved.__contains__, unowned)

    def can_listen(self, port: int) -> bool:
        """If another program held the port, it would get the service's connections."""
        try:
            bind(Address(self.host, port), socket.SOCK_STREAM).close()
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return False
            raise TunnelError(
                f"cannot try port {port} on {self.host} ({describe(error)}); "
                "check the relay's --listen and its limit on open files"
            ) from error
        return True


def with_role_services(ledger: Ledger, pool: Pool, node: Node) -> Node:
    free = filter(pool.can_listen, pool.unowned(ledger))
    added = []
    for name in DEFAULT_SERVICES[node.role]:
        if not node.service(name):
            if (port := next(free, None)) is None:
                raise TunnelError(
                    f"no port in {pool.ports[0]}-{pool.ports[-1]} is free for {node.name}/{name}; "
                    "widen --ports, or free some with `tunnel node NAME --release`"
                )
            added.append(Service(name, port, BUILT_IN_PORTS[name]))
    return replace(node, services=(*node.services, *added))


def with_node_ports(node: Node, offered: Mapping[str, int]) -> Node:
    """A service that is no longer offered keeps its virtual port, but not its port on the node."""
    taken = set(offered.values())

    def node_port(name: str) -> int:
        usual = BUILT_IN_PORTS.get(name, 0)
        return offered.get(name, 0 if usual in taken else usual)

    return replace(
        node, services=tuple(Service(s.name, s.port, node_port(s.name)) for s in node.services)
    )


def unplaced(node: Node, offered: Mapping[str, int]) -> list[str]:
    """The offered services that have no virtual port, built-in ones first."""
    known = {service.name for service in node.services}
    new = (name for name in offered if name not in known)
    return sorted(new, key=lambda name: name not in BUILT_IN_PORTS)


def take_offer(
    ledger: Ledger, pool: Pool | None, name: str, offered: Mapping[str, int], network: bool
) -> str:
    """Records what it can of an offer. Returns why some services got no port, if any did not."""
    record = ledger.nodes.get(name)
    if not record or record.node.revoked or not record.node.role.serves:
        return ""
    services = list(with_node_ports(record.node, offered).services)
    wanted = unplaced(record.node, offered)
    free = list(pool.unowned(ledger))[::-1] if pool and wanted else []
    own = sum(service.name not in BUILT_IN_PORTS for service in services)
    problem = ""
    for index, service in enumerate(wanted):
        own += service not in BUILT_IN_PORTS
        while pool and free and not pool.can_listen(free[-1]):
            free.pop()
        if why := _shortage(pool, len(free), 0 if service in BUILT_IN_PORTS else own):
            others = len(wanted) - index - 1
            problem = f"no port for {name}/{service}{f' and {others} more' * bool(others)}: {why}"
            break
        services.append(Service(service, free.pop(), offered[service]))
    ledger.edit(name, services=tuple(services), network=network)
    return problem


def _shortage(pool: Pool | None, free: int, own: int) -> str:
    """`own` counts the node's own services with the new one; it is 0 for a built-in service."""
    release = "free unused ones with `tunnel node NAME --release-service SERVICE`"
    if pool is None:
        return "relays that share no store give only the ports in their YAML; declare it there"
    if own > MAX_SERVICES:
        return f"a node may have {MAX_SERVICES} services of its own; {release}"
    if not free:
        return f"all of --ports are taken; widen it, or {release}"
    if own and free <= max(own, len(pool.ports) // BUILT_IN_SHARE):
        return f"the rest of --ports is kept for other nodes; widen it, or {release}"
    return ""
