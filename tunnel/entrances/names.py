"""Which node and service a host, a port or a TLS server name stands for."""

from functools import cached_property

from tunnel.address import Address, as_ip
from tunnel.protocol.directory import BUILT_IN_PORTS, Directory, Node, Target
from tunnel.protocol.reasons import Reason, Refused


def _is_ip(host: str) -> bool:
    return host[-1].isdigit() and as_ip(host) is not None


def native_ports(node: Node) -> dict[int, str]:
    """The service at each port of `node`. A built-in one also keeps its usual port, if free."""
    ports: dict[int, str] = {}
    for service in sorted(node.services, key=lambda each: each.name not in BUILT_IN_PORTS):
        if service.node_port:
            ports.setdefault(service.node_port, service.name)
    for service in node.services:
        if service.name in BUILT_IN_PORTS:
            ports.setdefault(BUILT_IN_PORTS[service.name], service.name)
    return ports


def node_for_server_name(directory: Directory, server_name: str) -> Node:
    """The node of that name, or else the only one named by its first labels. Raises Refused."""
    if node := directory.nodes.get(server_name):
        return node
    labels = server_name.split(".")
    starts = (".".join(labels[:count]) for count in range(1, len(labels)))
    match [directory.nodes[start] for start in starts if start in directory.nodes]:
        case [node]:
            return node
        case []:
            detail = f"no node is called {server_name} or {labels[0]}; dial it by its node's name"
        case several:
            names = " or ".join(node.name for node in several)
            detail = f"{server_name} could be {names}; dial it by its node's exact name"
    raise Refused(Reason.UNKNOWN_NODE, detail)


class AddressBook:
    """One directory, indexed on first use. Every host in it is the operator's word.

    Names must match whole: a node called `api` must not get the traffic for api.example.com.
    """

    def __init__(self, directory: Directory, extra_hosts: frozenset[str]) -> None:
        """The virtual ports are on every relay's host, and on `extra_hosts`."""
        self.directory = directory
        self._virtual_hosts = extra_hosts | {relay.host for relay in directory.relays}
        self._native: dict[str, dict[int, str]] = {}

    def virtual(self, address: Address) -> Target | None:
        on_virtual_host = address.host in self._virtual_hosts
        return self._by_virtual_port.get(address.port) if on_virtual_host else None

    def node(self, host: str) -> Node | None:
        """Raises Refused if several nodes have that address."""
        if not (owners := self._by_ip.get(host)):
            node = self.directory.nodes.get(host)
            return node if node and host != "localhost" and not _is_ip(host) else None
        if len(owners) > 1:
            names = " and ".join(node.name for node in owners)
            raise Refused(Reason.FORBIDDEN, f"{names} both have {host}; dial them by name")
        return owners[0]

    def service(self, node: Node, port: int) -> Target | None:
        if node.name not in self._native:
            self._native[node.name] = native_ports(node)
        name = self._native[node.name].get(port)
        return Target(node.name, name) if name else None

    def native(self, address: Address) -> Target | None:
        """The service at that port of a node's `--address`."""
        for node in self._by_ip.get(address.host, ()):
            if node.address == address.host:
                return self.service(node, address.port)
        return None

    @cached_property
    def has_addresses(self) -> bool:
        return any(node.address for node in self.directory.nodes.values())

    @cached_property
    def _by_virtual_port(self) -> dict[int, Target]:
        return {
            service.port: Target(node.name, service.name)
            for node in self.directory.nodes.values()
            for service in node.services
        }

    @cached_property
    def _by_ip(self) -> dict[str, list[Node]]:
        owners: dict[str, list[Node]] = {}
        for node in self.directory.nodes.values():
            for ip in {*node.node_ips, *filter(None, [node.address])}:
                owners.setdefault(ip, []).append(node)
        return owners
