"""The rules for inviting, admitting, changing and removing a node."""

import datetime
import hmac
from collections.abc import Sequence

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from tunnel.config.endpoints import parse_ip
from tunnel.config.nodes import check_hosts
from tunnel.errors import TunnelError, UsageError
from tunnel.protocol.directory import Node, Role
from tunnel.registry.ledger import Ledger
from tunnel.registry.numbers import give_back, with_number
from tunnel.registry.ports import Pool, with_role_services
from tunnel.registry.records import Invite, NodeRecord, hash_secret


class Traits(Struct, frozen=True):
    """What the operator says about a node. What is unset stays as it is."""

    role: Role | UnsetType = UNSET
    node_ips: tuple[str, ...] | UnsetType = UNSET
    address: str | UnsetType | None = UNSET


def invite(
    ledger: Ledger, pool: Pool, name: str, traits: Traits, secret: bytes, expires: float
) -> Node:
    """A node that has joined keeps its key until the new token is used."""
    node = _invited(ledger, name).node if name in ledger.nodes else Node(name, Role.WORKER)
    if node.revoked:
        node = replace(node, key=None, revoked=False, network=False)
    if node.key and traits.role not in (UNSET, node.role):
        raise UsageError(
            f"{name} has joined as a {node.role}; change that with "
            f"`tunnel node {name} --role {traits.role}`, or revoke it first"
        )
    node = with_addresses(ledger, pool, _with_traits(ledger, node, traits))
    ledger.put(NodeRecord(node, Invite(hash_secret(secret), expires)))
    return node


def join(ledger: Ledger, name: str, key: str, secret: bytes, now: float) -> bool:
    """Says whether this spent the invite.

    Whoever has neither the node's key nor its secret learns nothing, not even that it exists.
    """
    record = ledger.nodes.get(name)
    ticket = record.invite if record else None
    if ticket and not hmac.compare_digest(ticket.secret_hash, hash_secret(secret)):
        ticket = None
    if not record or not (ticket or record.node.key == key):
        raise TunnelError(
            "the relay does not know this token: a newer one replaced it, it was revoked, or it "
            "is for another registry; get a new one with `tunnel invite`"
            if secret
            else "the relay does not know this node by this key: it was replaced, released or "
            "never declared; join with a token from `tunnel invite`, or declare the key"
        )
    again = f"get a new one with `tunnel invite {name} --role {record.node.role}`"
    if record.node.revoked:
        raise TunnelError(f"{name} was revoked, and its token with it; {again}")
    keeps_key = record.node.key == key
    if not ticket or (keeps_key and (ticket.used or now >= ticket.expires)):
        return False
    if ticket.used:
        raise TunnelError(f"the token was already used by another machine; {again}")
    if now >= ticket.expires:
        raise TunnelError(f"the token expired at {spell_time(ticket.expires)}; {again}")
    check_key_is_free(ledger, name, key)
    ledger.put(NodeRecord(replace(record.node, key=key), replace(ticket, used=True)))
    return True


def update(ledger: Ledger, pool: Pool, name: str, traits: Traits) -> None:
    record = _invited(ledger, name)
    node = _with_traits(ledger, record.node, traits)
    if node.role != record.node.role:
        node = with_addresses(ledger, pool, node)
    if node.role is Role.MEMBER:  # etcd keeps its address
        record = replace(record, ephemeral=0.0, missing=False)
    ledger.put(replace(record, node=node))


def revoke(ledger: Ledger, name: str) -> None:
    _invited(ledger, name)
    ledger.edit(name, revoked=True)


def release(ledger: Ledger, name: str) -> Node:
    node = _invited(ledger, name).node
    if node.key and not node.revoked:
        raise TunnelError(f"{name} still belongs to the cluster; run `tunnel revoke {name}` first")
    ledger.remove(name)
    give_back(ledger, node.number)
    return node


def release_services(ledger: Ledger, name: str, services: Sequence[str]) -> None:
    held, unwanted = ledger.find(name).node.services, set(services)
    if unknown := unwanted - {service.name for service in held}:
        raise TunnelError(f"{name} has no service {min(unknown)!r}; see `tunnel node {name}`")
    ledger.edit(name, services=tuple(each for each in held if each.name not in unwanted))


def with_addresses(ledger: Ledger, pool: Pool, node: Node) -> Node:
    return with_number(ledger, with_role_services(ledger, pool, node))


def check_key_is_free(ledger: Ledger, name: str, key: str) -> None:
    if (owner := ledger.owners.get(key, name)) != name:
        raise TunnelError(
            f"this machine's key belongs to node {owner}; give {name} a --state directory of its "
            "own"
        )


def spell_time(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%d %H:%M:%S} UTC"


def _invited(ledger: Ledger, name: str) -> NodeRecord:
    record = ledger.find(name)
    if any(name in relay.declares for relay in ledger.relays.values()):
        raise UsageError(
            f"{name} is declared in the relay's YAML; change it there (`revoked: true` revokes "
            "it) and send the relay SIGHUP"
        )
    return record


def _with_traits(ledger: Ledger, node: Node, traits: Traits) -> Node:
    if traits.role is Role.CLIENT and (node.services or node.number):
        raise UsageError(
            f"{node.name} has addresses, and a client has none; free them with `tunnel revoke "
            f"{node.name}` and `tunnel node {node.name} --release`, then invite it as a client"
        )
    if traits.role is not UNSET:
        node = replace(node, role=traits.role)
    if traits.node_ips is not UNSET:
        node = replace(node, node_ips=tuple(dict.fromkeys(map(parse_ip, traits.node_ips))))
    if traits.address is not UNSET:
        node = replace(node, address=None if traits.address is None else parse_ip(traits.address))
    check_hosts(node, ledger.relay_addresses())
    return node
