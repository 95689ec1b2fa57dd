"""Which addresses a relay binds for a node."""

from msgspec import Struct

from tunnel.address import Address, overlap
from tunnel.config.relay import RelaySettings
from tunnel.entrances.names import native_ports
from tunnel.events import Events
from tunnel.protocol.directory import Directory, Node, Target


class Layout(Struct, frozen=True):
    host: str  # of the virtual ports
    pool: range
    outliers: frozenset[int]  # virtual ports from a YAML or an earlier --ports
    listeners: frozenset[Address]  # the relay's own

    @classmethod
    def of(cls, directory: Directory, *settings: RelaySettings) -> "Layout":
        """Leaves room for the listeners of all `settings`."""
        pool = settings[0].ports
        ports = (service.port for node in directory.nodes.values() for service in node.services)
        return cls(
            settings[0].listen.host,
            pool,
            frozenset(port for port in ports if port not in pool),
            frozenset(own for each in settings for own in each.tcp_addresses),
        )

    def addresses_of(self, node: Node, events: Events) -> dict[Address, Target]:
        services = {Address(self.host, each.port): each.name for each in node.services}
        if node.address:
            for port, service in native_ports(node).items():
                address = Address(node.address, port)
                if services.get(Address(self.host, port)) == service:
                    continue
                # A node chooses these ports, and one among the virtual ports could block another's.
                if port in self.pool or port in self.outliers:
                    events.warn(
                        "port_unavailable",
                        f"{node.name}/{service} is not served at {address}, which is among the "
                        "virtual ports; use its own virtual port, or move it on its node",
                        node=node.name,
                    )
                elif not any(overlap(address, own) for own in self.listeners):
                    services[address] = service
        return {address: Target(node.name, service) for address, service in services.items()}
