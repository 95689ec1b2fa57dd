"""What the registry asks of the place where its records are kept."""

import time
from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from tunnel.errors import TunnelError

# Of the records, and of how a store or a backup lays them out. Format 2 only adds to 1, but a relay
# that knows only 1 would drop the additions when it writes, and so change nodes' addresses.
FORMAT = 2

Writes = Mapping[str, bytes | None]  # None removes a record


class StoreUnavailable(TunnelError):
    """The store cannot be read or written now. It may be later, so a joining agent waits."""

    retry = True


class ReadOnly(StoreUnavailable):
    """Only the relay that this one follows can make the change."""


class Changes(Struct, frozen=True):
    revision: int  # 0 for a store that was never written
    records: dict[str, bytes]
    whole: bool = True  # these are all the records; otherwise just the new and changed ones
    removed: tuple[str, ...] = ()


class Store(Protocol):
    async def read(self, since: int = 0) -> Changes:
        """What brings a reader at revision `since` up to date."""

    async def commit(self, expected: int, writes: Writes, at_least: int = 0) -> int | None:
        """The new revision once `writes` are durable; None if the store is not at `expected`."""


def fresh_revision() -> int:
    """Past every revision counted so far, in any store: commits are slower than microseconds."""
    return time.time_ns() // 1000


def check_format(found: int, place: object) -> None:
    if found > FORMAT:
        raise TunnelError(
            f"{place} was written by a newer tunnel (format {found}; this one reads {FORMAT}); "
            "upgrade this one"
        )


async def replace_all(store: Store, source: Changes) -> int:
    """Makes `store` hold exactly `source`, at a revision that agents take as the newest."""
    while True:
        old = await store.read()
        writes = dict.fromkeys(old.records) | source.records
        at_least = max(source.revision + 1, fresh_revision())
        if revision := await store.commit(old.revision, writes, at_least):
            return revision
