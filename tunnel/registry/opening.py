"""Opens a relay's registry: on its own file, on etcd, or as a copy of another relay's."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from tunnel.config.relay import RelaySettings
from tunnel.errors import TunnelError, UsageError
from tunnel.events import Events
from tunnel.files import write_private
from tunnel.identity import Identity
from tunnel.registry import ports, relays, requests, token
from tunnel.registry.ledger import Ledger
from tunnel.registry.registry import Registry
from tunnel.registry.sqlite import FILE_NAME, SqliteStore
from tunnel.registry.transfer import Backup


@asynccontextmanager
async def open_registry(
    settings: RelaySettings, events: Events, send: requests.Send
) -> AsyncIterator[Registry]:
    local = SqliteStore(settings.state / FILE_NAME)
    if settings.join:
        await _join(settings, token.decode_for_relay(settings.join), local, send)
    ledger, is_copy = Ledger().after(await local.read()), await local.is_copy()
    _check_place(local, ledger, is_copy=is_copy, shared=bool(settings.store))
    if settings.store and not is_copy:  # or the file's records would pass for the store's
        ledger = Ledger()
    own = _declaration(settings, ledger, events)
    failure: Exception | None = None
    async with AsyncExitStack() as stack, trio.open_nursery() as nursery:
        try:
            shared = None
            if own.shared:
                from tunnel.registry.etcd import open_etcd  # only now is httpx needed

                shared = await stack.enter_async_context(open_etcd(settings))
            registry = Registry(own, settings.key, ledger, local, shared, send, events)
            if shared:
                nursery.start_soon(shared.watch, registry.refresh)
            elif writer := ledger.writer:
                # A backup that is restored at a follower's address does not make it the writer.
                was_follower = own.address != writer.address and str(own.address) in ledger.relays
                if is_copy or was_follower:
                    registry.replication.follow(writer, has_written=not is_copy)
            await registry.start(nursery)
            yield registry
        except Exception as error:  # raised below, where no nursery wraps it in a group
            failure = error
        nursery.cancel_scope.cancel()
    if failure:
        raise failure


async def _join(
    settings: RelaySettings, invite: token.Token, local: SqliteStore, send: requests.Send
) -> None:
    """Does nothing if this relay has joined, so a unit file can keep its --join."""
    has_key, ledger = settings.key.exists(), Ledger().after(await local.read())
    identity = Identity.load(settings.key) if has_key else Identity()
    if has_key and invite.pin not in relays.lineage(identity):
        raise UsageError(
            f"{settings.key} is not the key of the relay that made this token; move it and "
            f"{local.path} away to join that relay, or drop --join"
        )
    if ledger.writer and has_key:
        return
    if ledger.revision:
        raise UsageError(f"{local.path} holds a registry of its own; move it away, or drop --join")
    request = requests.encode(requests.Enrol(settings.public_address, invite.secret))
    try:
        reply = await send(invite.relays[0], invite.pin, identity, request)
    except TunnelError as error:
        raise TunnelError(f"cannot join the relay {invite.relays[0]}: {error}") from error
    backup = requests.decode(reply, Backup)
    write_private(settings.key, backup.key)
    await local.overwrite(backup.changes(), is_copy=True)


def _declaration(settings: RelaySettings, ledger: Ledger, events: Events) -> relays.Declaration:
    if not settings.key.exists() and any(record.node.key for record in ledger.nodes.values()):
        raise UsageError(
            f"there is no key {settings.key}, and the nodes in {settings.state} trust only the one "
            "that they joined with; pass its --key or --config, or restore it. To give every node "
            f"up, make a new key with `tunnel key --key {settings.key}`"
        )
    keys = relays.lineage(Identity.load_or_create(settings.key))
    if not settings.store and ledger.nodes and (former := relays.stranger_among(ledger, keys)):
        events.warn(
            "relay_key_changed",
            f"the nodes pinned the key {former.keys[-1]}, which {settings.key} does not hold; "
            "restore that key, or invite every node again",
        )
    return relays.Declaration(
        address=settings.public_address,
        keys=keys,
        nodes=tuple(settings.nodes),
        peers=tuple(settings.relays),
        pool=ports.Pool(settings.listen.host, settings.ports, settings.own_ports),
        shared=bool(settings.store),
        node_cidr=settings.node_cidr,
        pod_cidr=settings.pod_cidr,
    )


def _check_place(local: SqliteStore, ledger: Ledger, *, is_copy: bool, shared: bool) -> None:
    if is_copy and not shared and not ledger.writer:
        raise UsageError(
            f"{local.path} is a copy of a registry kept in etcd; pass its --store, "
            "or leave it with `tunnel move-registry --to sqlite`"
        )
    if shared and not is_copy and ledger.is_in_use:
        raise UsageError(
            f"{local.path} holds nodes or tokens that --store would leave behind; "
            "take them along with `tunnel move-registry --to etcd`, or move the file away"
        )
