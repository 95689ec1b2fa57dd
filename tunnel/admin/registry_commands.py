"""The requests by which commands read and change a running relay's registry."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import trio
from msgspec import Struct

from tunnel.address import Address
from tunnel.admin.client import ask
from tunnel.admin.server import Handlers
from tunnel.admin.state import find_state
from tunnel.errors import UsageError
from tunnel.identity import Identity
from tunnel.protocol.directory import Node
from tunnel.registry import token
from tunnel.registry.ledger import Ledger
from tunnel.registry.nodes import Traits
from tunnel.registry.records import TokenRecord, token_id
from tunnel.registry.registry import Registry
from tunnel.registry.relays import lineage
from tunnel.registry.reusable import TokenTerms
from tunnel.registry.transfer import Backup, back_up

T = TypeVar("T")


class InviteNode(Struct, frozen=True):
    name: str
    traits: Traits
    lifetime: float


class IssueToken(Struct, frozen=True):
    terms: TokenTerms


class ListTokens(Struct, frozen=True):
    revoke: str | None = None


class ShowNode(Struct, frozen=True):
    name: str


class ChangeNode(Struct, frozen=True):
    name: str
    traits: Traits


class RevokeNode(Struct, frozen=True):
    name: str


class ReleaseNode(Struct, frozen=True):
    name: str


class ReleaseServices(Struct, frozen=True):
    name: str
    services: tuple[str, ...]


class ListRelays(Struct, frozen=True):
    remove: Address | None = None
    promote: bool = False


class TakeBackup(Struct, frozen=True):
    pass


class RotateKey(Struct, frozen=True):
    source: str | None = None  # a key file that another relay rotated; None to make a new key


class NodeReport(Struct, frozen=True):
    node: Node
    relays: tuple[Address, ...]
    ip: str | None = None
    pod_cidr: str | None = None
    declared: bool = False
    invite_expires: float | None = None  # of a token that nobody has used
    ephemeral: float = 0.0


class Invitation(Struct, frozen=True):
    token: str
    report: NodeReport


class TokenReport(Struct, frozen=True):
    id: str
    role: str
    name: str | None  # None if it is reusable
    expires: float
    used: int = 0
    uses: int | None = 1  # None for any number
    ephemeral_s: float | None = None


class IssuedToken(Struct, frozen=True):
    token: str
    report: TokenReport


class RelayReport(Struct, frozen=True):
    address: str
    key: str | None  # as it last registered; None for a relay known only from YAML
    name: str | None = None
    follows: str | None = None


class Rotation(Struct, frozen=True):
    key: str
    file: str
    other_relays: tuple[str, ...]


def ask_relay(state: Path | None, request: Struct, reply_type: type[T]) -> T:
    return ask(state or find_state("relay"), request, reply_type)


def registry_handlers(
    registry: Registry, key: Path, set_identity: Callable[[Identity], None]
) -> Handlers:
    """`key` is the relay's key file; `set_identity` makes its links use a new key."""
    rotating = trio.Lock()

    def report(name: str) -> NodeReport:
        record = registry.ledger.find(name)
        expires = record.unused_invite.expires if record.unused_invite else None
        node, directory = record.node, registry.directory
        ip, pod_cidr = directory.ip_of(node), directory.pod_cidr_of(node)
        return NodeReport(
            node, directory.relays, ip, pod_cidr, record.declared, expires, record.ephemeral
        )

    async def invite(request: InviteNode) -> Invitation:
        made = await registry.invite(request.name, request.traits, request.lifetime)
        return Invitation(token.encode(made), report(request.name))

    async def issue_token(request: IssueToken) -> IssuedToken:
        made, record = await registry.add_token(request.terms)
        return IssuedToken(token.encode(made), _token_report(record))

    async def list_tokens(request: ListTokens) -> list[TokenReport]:
        await (registry.revoke_token(request.revoke) if request.revoke else registry.refresh())
        return sorted(_usable_tokens(registry.ledger, time.time()), key=lambda each: each.expires)

    async def show(request: ShowNode) -> NodeReport:
        await registry.refresh()
        return report(request.name)

    async def change(request: ChangeNode) -> NodeReport:
        await registry.update(request.name, request.traits)
        return report(request.name)

    async def revoke(request: RevokeNode) -> NodeReport:
        await registry.revoke(request.name)
        return report(request.name)

    async def release(request: ReleaseNode) -> NodeReport:
        return NodeReport(await registry.release(request.name), registry.directory.relays)

    async def release_services(request: ReleaseServices) -> NodeReport:
        await registry.release_services(request.name, request.services)
        return report(request.name)

    async def list_relays(request: ListRelays) -> list[RelayReport]:
        if request.promote:
            await registry.replication.promote()
        await (registry.remove_relay(request.remove) if request.remove else registry.refresh())
        return [_relay_report(registry, address) for address in registry.directory.relays]

    async def take_backup(_: TakeBackup) -> Backup:
        await registry.refresh()
        return await trio.to_thread.run_sync(back_up, registry.ledger, key)

    async def rotate(request: RotateKey) -> Rotation:
        async with rotating:
            await registry.refresh()
            new = await trio.to_thread.run_sync(_next_key, registry, key, request.source)
            with trio.CancelScope(shield=True):  # the file and the process must not differ
                await trio.to_thread.run_sync(new.save, key)
                set_identity(new)
                registry.set_identity(new)
        others = (str(at) for at in registry.directory.relays if at != registry.own.address)
        return Rotation(new.fingerprint, str(key), tuple(others))

    return {
        InviteNode: invite,
        IssueToken: issue_token,
        ListTokens: list_tokens,
        ShowNode: show,
        ChangeNode: change,
        RevokeNode: revoke,
        ReleaseNode: release,
        ReleaseServices: release_services,
        ListRelays: list_relays,
        TakeBackup: take_backup,
        RotateKey: rotate,
    }


def _relay_report(registry: Registry, address: Address) -> RelayReport:
    record, writer = registry.ledger.relays.get(str(address)), registry.replication.writer
    if not record:
        return RelayReport(str(address), None)
    follows = str(writer.address) if writer and writer.address != address else None
    return RelayReport(str(address), record.keys[-1], record.name or None, follows)


def _usable_tokens(ledger: Ledger, now: float) -> Iterator[TokenReport]:
    yield from (_token_report(record) for record in ledger.tokens() if record.is_usable(now))
    for name, record in ledger.nodes.items():
        if (invite := record.unused_invite) and now < invite.expires:
            yield TokenReport(token_id(invite.secret_hash), record.node.role, name, invite.expires)


def _token_report(token: TokenRecord) -> TokenReport:
    name, ephemeral = token.name or None, token.ephemeral or None
    return TokenReport(token.id, token.role, name, token.expires, token.used, token.uses, ephemeral)


def _next_key(registry: Registry, key: Path, source: str | None) -> Identity:
    """Two relays that each made a successor would split the agents between two keys."""
    present = registry.own.keys[-1]
    take_theirs = "copy its key file here, and run `tunnel key rotate --from FILE`"
    if source:
        new = Identity.load(Path(source))
        if present not in lineage(new):
            raise UsageError(f"{source} is not a successor of this relay's key; pick that file")
        return new
    for relay in registry.ledger.relays.values():
        if present in relay.keys[:-1]:
            raise UsageError(f"the relay {relay.address} has already rotated; {take_theirs}")
    if writer := registry.replication.follows:
        raise UsageError(f"rotate on {writer.address}, which this relay follows; {take_theirs}")
    stored = Identity.load(key)
    if stored.fingerprint != present:
        raise UsageError(
            f"{key} changed since the relay read it; take it with `tunnel key rotate --from {key}`"
        )
    return stored.successor()
