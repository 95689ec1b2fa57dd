"""Takes a whole registry to a backup, back from one, or to the other kind of store."""

import os
import time
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tunnel.config.relay import RelaySettings
from tunnel.errors import TunnelError, UsageError
from tunnel.files import write_private
from tunnel.identity import Identity
from tunnel.registry.ledger import Ledger
from tunnel.registry.limits import MAX_BACKUP_BYTES
from tunnel.registry.relays import lineage, stranger_among
from tunnel.registry.sqlite import FILE_NAME, SqliteStore
from tunnel.registry.store import FORMAT, Changes, check_format, fresh_revision, replace_all


class _BackupFormat(Struct, frozen=True):
    tunnel_backup: int  # the format


class Backup(_BackupFormat, frozen=True):
    key: bytes  # the key file
    revision: int
    records: dict[str, bytes]

    def changes(self) -> Changes:
        return Changes(self.revision, self.records)

    def ledger(self) -> Ledger:
        return Ledger().after(self.changes())


def back_up(ledger: Ledger, key: Path) -> Backup:
    Identity.load(key)  # a backup of a damaged key would be found out too late
    return Backup(FORMAT, key.read_bytes(), ledger.revision, ledger.export().records)


async def back_up_stopped(state: Path, key: Path) -> Backup:
    return back_up(Ledger().after(await _existing(state).read()), key)


def read_backup(path: Path) -> Backup:
    with path.open("rb") as file:
        content = file.read(MAX_BACKUP_BYTES)
    try:
        text = content.decode("utf-8-sig")
        check_format(msgspec.json.decode(text, type=_BackupFormat).tunnel_backup, path)
        backup = msgspec.json.decode(text, type=Backup)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(
            f"{path} is cut short or is not a backup; give a file that `tunnel backup` wrote"
        ) from error
    backup.ledger()
    return backup


async def restore(backup: Backup, state: Path, key: Path, *, force: bool) -> list[Path]:
    """Returns the new names of the files that were in the way."""
    registry, draft = state / FILE_NAME, state / "key.restoring"
    write_private(draft, backup.key)
    try:
        wanted = Identity.load(draft)
    except TunnelError as error:
        raise UsageError("the key in this backup is damaged; use another backup") from error
    finally:
        draft.unlink()
    keep_key = _descends(key, wanted)
    in_the_way = [registry, Path(f"{registry}-journal"), *([] if keep_key else [key])]
    in_the_way = [path for path in in_the_way if path.exists()]
    if in_the_way and not force:
        raise TunnelError(f"{in_the_way[0]} exists; pass --force to set it aside and restore")
    suffix = f".replaced-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    set_aside = [path.rename(f"{path}{suffix}") for path in in_the_way]
    if not keep_key:
        wanted.save(key)
    await _take_over(SqliteStore(registry), backup.changes())
    return set_aside


async def move_to_etcd(settings: RelaySettings, *, force: bool) -> Ledger:
    """The local file stays, as the relay's copy for the times when etcd is down."""
    from tunnel.registry.etcd import open_etcd

    local = _existing(settings.state)
    source = await local.read()
    ledger = Ledger().after(source)
    async with open_etcd(settings) as store:
        there = Ledger().after(await store.read())
        if there.is_in_use and not _is_within(there, ledger) and not force:
            raise TunnelError(
                f"the store already holds another registry ({len(there.nodes)} nodes and "
                f"{len(there.tokens())} tokens); "
                "pass --force to replace it"
            )
        running = Ledger()  # relays that are already on the store stay registered
        for relay in there.relays.values():
            if not stranger_among(ledger, relay.keys):
                running.put_relay(replace(relay, founded=ledger.founded))
        records = running.export().records | source.records
        revision = await replace_all(store, Changes(source.revision, records))
    await local.overwrite(Changes(revision, records), is_copy=True)
    return ledger


async def move_to_sqlite(settings: RelaySettings, *, force: bool) -> Ledger:
    """The etcd is left as it is."""
    from tunnel.registry.etcd import open_etcd

    local = SqliteStore(settings.state / FILE_NAME)
    async with open_etcd(settings) as store:
        source = await store.read()
    if not source.revision:
        raise TunnelError("the store holds no registry; check --store")
    here = Ledger().after(await local.read())
    ledger = Ledger().after(source)
    if here.is_in_use and not (await local.is_copy() and ledger.continues(here)) and not force:
        raise TunnelError(f"{local.path} holds what the store lacks; pass --force to replace it")
    await _take_over(local, source)
    return ledger


def _is_within(part: Ledger, whole: Ledger) -> bool:
    return part.nodes in ({}, whole.nodes) and all(whole.token(each.id) for each in part.tokens())


async def _take_over(local: SqliteStore, source: Changes) -> None:
    revision = max(source.revision + 1, fresh_revision())
    await local.overwrite(Changes(revision, source.records), is_copy=False)


def _existing(state: Path) -> SqliteStore:
    if not (state / FILE_NAME).exists():
        raise TunnelError(f"there is no registry in {state}; pass the relay's --state")
    return SqliteStore(state / FILE_NAME)


def _descends(key: Path, backed_up: Identity) -> bool:
    """A key rotated since the backup must stay: agents that pinned it refuse the older one."""
    try:
        return backed_up.fingerprint in lineage(Identity.load(key))
    except TunnelError:
        return False
