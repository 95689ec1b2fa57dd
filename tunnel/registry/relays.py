"""The rules by which a relay enters itself, and the nodes of its YAML, into the registry."""

import hashlib

import msgspec
from msgspec.structs import asdict, replace

from tunnel.address import Address
from tunnel.config.nodes import check_hosts
from tunnel.errors import TunnelError, UsageError
from tunnel.identity import Identity, fingerprint
from tunnel.limits import MAX_RELAYS
from tunnel.protocol.directory import BUILT_IN_PORTS, Node, Service
from tunnel.registry import numbers
from tunnel.registry.ledger import Ledger, claims, number_claim
from tunnel.registry.ports import Pool, with_role_services
from tunnel.registry.records import NodeRecord, RelayRecord
from tunnel.registry.store import fresh_revision


class Declaration(msgspec.Struct, frozen=True):
    """What one relay's settings and key say."""

    address: Address
    keys: tuple[str, ...]
    nodes: tuple[Node, ...]
    peers: tuple[Address, ...]
    pool: Pool
    shared: bool  # other relays may write to its store
    node_cidr: str | None = None
    pod_cidr: str | None = None

    @property
    def open_pool(self) -> Pool | None:
        """None beside relays with stores of their own, which would each choose other ports."""
        return self.pool if self.shared or set(self.peers) <= {self.address} else None


def lineage(identity: Identity) -> tuple[str, ...]:
    return (*(fingerprint(word.retired) for word in identity.endorsements), identity.fingerprint)


def stranger_among(ledger: Ledger, keys: tuple[str, ...]) -> RelayRecord | None:
    """A relay whose key is neither this one, nor came before or after it."""
    relays = ledger.relays.values()
    return next((r for r in relays if r.keys[-1] not in keys and keys[-1] not in r.keys), None)


def register(ledger: Ledger, own: Declaration) -> list[str]:
    """Returns the nodes that this cut off by leaving them out.

    Writes nothing unless `own` changed, so a restart with a stale file undoes nothing.
    """
    if own.shared and (other := stranger_among(ledger, own.keys)):
        raise UsageError(
            f"this relay's key ({own.keys[-1]}) is not that of the store's relay {other.address} "
            f"({other.keys[-1]}); copy that relay's key file here, or point --key at it"
        )
    if own.shared:
        ledger.put_writer(None)  # it came along with `move-registry`
    numbers.set_ranges(ledger, own.node_cidr, own.pod_cidr)
    admitted = _declared_keys(ledger)
    _enter(ledger, own)
    if own.open_pool:
        numbers.number_all(ledger)
    return _losses(ledger, admitted, own.nodes)


def _enter(ledger: Ledger, own: Declaration) -> None:
    nodes = sorted(own.nodes, key=lambda node: node.name)
    peers = tuple(sorted(set(own.peers)))
    digest = _digest(nodes, peers)
    founded, names = ledger.founded or fresh_revision(), tuple(node.name for node in nodes)
    before = ledger.relays.get(str(own.address))
    name = before.name if before else ""
    record = RelayRecord(own.address, founded, own.keys, peers, names, digest, name)
    several = own.shared or ledger.writer is not None
    others = [r for r in ledger.relays.values() if r.address != own.address]
    for node in nodes:
        if node.number and node.number not in (possible := ledger.network.ranges.numbers):
            raise UsageError(
                f"{node.name} cannot have number {node.number}: node-cidr and pod-cidr have room "
                f"for {len(possible)} nodes; lower it, or widen them"
            )
    if before and before.digest == digest and (several or not others):
        ledger.put_relay(record)
        return
    if not several:  # this relay under an earlier --public, or those of a store it left
        for relay in others:
            ledger.remove_relay(relay.address)
        others = []
    _retire_undeclared(ledger, [record, *others])
    _declare(ledger, nodes, own)
    # Last, so that a store which takes a long change in parts never shows it done too early.
    ledger.put_relay(record)
    check_together(ledger, own)
    # Relays on one registry keep to its count, by which they see that it was rolled back.
    if not (several and ledger.revision):
        ledger.at_least = fresh_revision()


def remove(ledger: Ledger, address: Address, own: Address) -> None:
    if address == own:
        raise UsageError(f"{address} is this relay; stop it, and remove it through another one")
    if address not in ledger.relay_addresses():
        raise TunnelError(f"there is no relay {address}; `tunnel relays` lists them")
    ledger.remove_relay(address)
    if address in ledger.relay_addresses():
        raise UsageError(f"{address} is listed under `relays` in a relay's YAML; remove it there")
    admitted = _declared_keys(ledger)
    _retire_undeclared(ledger, list(ledger.relays.values()))
    if lost := [admitted[key] for key in admitted.keys() - _declared_keys(ledger)]:
        raise UsageError(
            f"only the YAML of {address} declares {some(lost)}; first declare them in this "
            "relay's YAML, with `revoked: true` if they are to go"
        )


def _declared_keys(ledger: Ledger) -> dict[str, str]:
    """The name for each key that a YAML admits."""
    nodes = (record.node for record in ledger.nodes.values() if record.declared)
    return {node.key: node.name for node in nodes if node.key and not node.revoked}


def _losses(ledger: Ledger, admitted: dict[str, str], nodes: tuple[Node, ...]) -> list[str]:
    """A missing, wrong or half-written file must not pass for a wish to revoke its nodes."""
    kept = _declared_keys(ledger).keys() | {node.key for node in nodes}
    meant = {node.name for node in nodes if node.revoked}
    lost = [name for key, name in admitted.items() if key not in kept and name not in meant]
    if lost and not nodes:
        raise UsageError(
            f"the relay's YAML declared {some(lost)}, and these settings declare no node; pass "
            "that file with --config. To revoke them, keep their entries with `revoked: true`"
        )
    if len(lost) > 1:
        raise UsageError(
            f"these settings would cut off {some(lost)}, whose keys the relay's YAML declared; "
            "check --config. To revoke several nodes, keep their entries with `revoked: true`"
        )
    return lost


def some(names: list[str]) -> str:
    first, more = sorted(names)[:5], len(names) - 5
    return ", ".join(first) + (f" and {more} more" if more > 0 else "")


def _digest(nodes: list[Node], peers: tuple[Address, ...]) -> str:
    """Fields that format 1 lacked count only when set, or an upgrade would pass for an edit."""
    later = ("number", "network")
    fields = [{k: v for k, v in asdict(node).items() if v or k not in later} for node in nodes]
    return hashlib.sha256(msgspec.json.encode((fields, peers))).hexdigest()


def _retire_undeclared(ledger: Ledger, relays: list[RelayRecord]) -> None:
    declared = {name for relay in relays for name in relay.declares}
    for name, record in list(ledger.nodes.items()):
        if record.declared and name not in declared:
            ledger.edit(name, revoked=True)


def _declare(ledger: Ledger, nodes: list[Node], own: Declaration) -> None:
    # All leave before any returns, so that one edit can move an address between two of them.
    previous = {node.name: ledger.nodes[node.name] for node in nodes if node.name in ledger.nodes}
    for name in previous:
        ledger.remove(name)
    named = {claim for node in nodes for claim in claims(node)}
    for record in list(ledger.nodes.values()):
        if record.declared and record.node.revoked:
            ledger.put(replace(record, node=_without(record.node, named)))
    for node in nodes:
        ledger.put(NodeRecord(_merged(node, previous.get(node.name), own), declared=True))
    if pool := own.open_pool:
        for node in nodes:
            placed = with_role_services(ledger, pool, ledger.nodes[node.name].node)
            ledger.put(NodeRecord(placed, declared=True))


def _without(node: Node, named: set[int | str]) -> Node:
    """A node that left the YAML gives up what the YAML now names for another, and only that."""
    return replace(
        node,
        key=None if node.key in named else node.key,
        services=tuple(service for service in node.services if service.port not in named),
        node_ips=tuple(ip for ip in node.node_ips if ip not in named),
        address=None if node.address in named else node.address,
        number=0 if number_claim(node.number) in named else node.number,
    )


def _merged(node: Node, previous: NodeRecord | None, own: Declaration) -> Node:
    old = previous.node if previous else Node(node.name, node.role)
    if previous and not previous.declared and not old.revoked and old.key not in (None, node.key):
        raise UsageError(
            f"node {node.name} is declared with another key than it joined with ({old.key}); "
            f"declare that key, or run `tunnel revoke {node.name}` first"
        )
    if not node.role.serves:
        return node
    known = {service.name: service for service in old.services}
    services = dict(known) if own.open_pool else {}
    for service in node.services:
        usual = service.node_port or BUILT_IN_PORTS.get(service.name, 0)
        node_port = known[service.name].node_port if service.name in known else usual
        services[service.name] = Service(service.name, service.port, node_port)
    ports = [service.port for service in services.values()]
    if len(set(ports)) < len(ports):
        raise UsageError(
            f"two services of {node.name} would have one port; declare a port for each"
        )
    if taken := own.pool.reserved.intersection(ports):
        raise UsageError(f"{node.name} cannot have port {min(taken)}, which the relay listens on")
    number = node.number or (old.number if own.open_pool else 0)
    if old.network and old.number and not number:
        raise UsageError(
            f"{node.name} would lose its address, which relays that share no store take only "
            f"from their YAML; declare `number: {old.number}` for it"
        )
    return replace(node, services=tuple(services.values()), number=number, network=old.network)


def check_together(ledger: Ledger, own: Declaration) -> None:
    relays = ledger.relay_addresses()
    if len(relays) > MAX_RELAYS:
        raise UsageError(
            f"a registry may have {MAX_RELAYS} relays; remove one with `tunnel relays --remove`"
        )
    for name, record in ledger.nodes.items():
        check_hosts(record.node, relays)
        if not (own.open_pool or record.declared or record.node.revoked):
            raise UsageError(
                f"{name} was invited on this relay, so the other `relays` cannot know it; "
                "declare it under `nodes`, revoke it, or give the relays one --store"
            )
