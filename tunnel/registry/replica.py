"""Keeps a ledger in step with a store, and commits many waiting changes in one write."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import trio

from tunnel.errors import TunnelError
from tunnel.events import Events
from tunnel.registry.ledger import Ledger
from tunnel.registry.limits import MAX_BATCH
from tunnel.registry.sqlite import SqliteStore
from tunnel.registry.store import Changes, ReadOnly, Store, StoreUnavailable

T = TypeVar("T")


class _Change(Generic[T]):
    outcome: T | TunnelError

    def __init__(self, rule: Callable[[Ledger], T]) -> None:
        self.rule = rule
        self.done = trio.Event()
        self.abandoned = False


class Replica:
    """`local` is the store, or else the copy of a `shared` one or of another relay's."""

    def __init__(
        self,
        ledger: Ledger,
        local: SqliteStore,
        shared: Store | None,
        events: Events,
        on_change: Callable[[], None],
    ) -> None:
        self.ledger = ledger
        self.error: str | None = None
        self.read_only: str | None = None  # why, while this relay follows another
        self._store = shared or local
        self._local = local
        self._is_shared = shared is not None
        self._writing = trio.Lock()
        self._adopted = trio.Event()
        self._copied: Ledger | None = None  # what the copy is known to hold
        self._events = events
        self._on_change = on_change
        self._queue: deque[_Change[object]] = deque()
        self._queued = trio.Event()

    async def change(self, rule: Callable[[Ledger], T]) -> T:
        """Runs `rule` on the store's newest records, again if another relay wrote meanwhile."""
        change = _Change(rule)
        self._queue.append(change)  # type: ignore[arg-type]
        self._queued.set()
        try:
            await change.done.wait()
        finally:
            change.abandoned = True
        if isinstance(change.outcome, TunnelError):
            raise change.outcome
        return change.outcome

    async def wait_past(self, ledger: Ledger) -> None:
        while self.ledger is ledger:
            await self._adopted.wait()

    async def take(self, changes: Changes) -> None:
        """Takes what the relay that this one follows has sent."""
        async with self._writing:
            if not self.read_only:
                return
            self.set_error(None)
            if changes.whole or changes.revision != self.ledger.revision:
                await self._adopt(self.ledger.after(changes))

    async def take_over(self, rule: Callable[[Ledger], None]) -> None:
        """Makes the copy the store, and runs `rule` on it, in one write."""
        async with self._writing:
            draft = self.ledger.draft()
            rule(draft)
            draft.revision = draft.at_least
            with trio.CancelScope(shield=True):  # the file and the process must not differ
                await self._local.overwrite(draft.export(), is_copy=False)
                self.read_only = None
                self.set_error(None)
                await self._adopt(draft)

    async def run(self) -> None:
        while True:
            await self._queued.wait()
            self._queued = trio.Event()
            while self._queue:
                await self._settle_batch()

    async def _settle_batch(self) -> None:
        batch = [self._queue.popleft() for _ in range(min(len(self._queue), MAX_BATCH))]
        try:
            async with self._writing:
                await self._commit([change for change in batch if not change.abandoned])
        except TunnelError as error:
            self.set_error(str(error))
            batch += self._queue  # they would each wait as long, for the same answer
            self._queue.clear()
            for change in batch:
                change.outcome = StoreUnavailable(str(error))
        for change in batch:
            change.done.set()

    async def _commit(self, batch: list[_Change[object]]) -> None:
        if self.read_only:
            for change in batch:
                draft = self.ledger.draft()
                change.outcome = draft.attempt(change.rule)
                if draft.writes():
                    change.outcome = ReadOnly(self.read_only)
            return
        if self._is_shared:  # even a refusal must not rest on old records
            await self._catch_up()
            self.set_error(None)
        while True:
            draft = self.ledger.draft()
            for change in batch:
                change.outcome = draft.attempt(change.rule)
            if not (writes := draft.writes()) and draft.at_least <= draft.revision:
                return
            if revision := await self._store.commit(draft.revision, writes, draft.at_least):
                draft.revision = revision
                self.set_error(None)
                await self._adopt(draft)
                return
            await self._catch_up()

    async def _catch_up(self) -> None:
        changes = await self._store.read(self.ledger.revision)
        if changes.revision == self.ledger.revision:
            return
        ledger = self.ledger.after(changes)
        if not ledger.continues(self.ledger):
            raise StoreUnavailable(
                "the store has lost what this relay's copy holds; stop this relay, then put the "
                "copy back with `tunnel move-registry --to etcd --force`, or give it up by "
                f"deleting {self._local.path}"
                if self._is_shared
                else "the registry's file was removed or replaced while in use; run `tunnel "
                "backup` now, then stop the relay and run `tunnel restore --force`"
            )
        await self._adopt(ledger)

    async def _adopt(self, ledger: Ledger) -> None:
        self.ledger = ledger
        copied, self._copied = self._copied, None
        self._on_change()
        self._adopted.set()
        self._adopted = trio.Event()
        if not (self._is_shared or self.read_only):
            return
        try:
            if copied and (await self._local.read(copied.revision)).revision != copied.revision:
                copied = None  # the file has been removed or replaced
            await self._local.overwrite(ledger.since(copied), is_copy=True)
            self._copied = ledger
        except TunnelError as error:
            self._events.warn("store_copy_failed", str(error))

    def set_error(self, error: str | None) -> None:
        if error and error != self.error:
            self._events.warn("store_unavailable", error)
        elif self.error and not error:
            self._events.info("store_available", "the registry's store works again")
        self.error = error
