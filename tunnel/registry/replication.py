"""Keeps followers' copies in step with the writer's registry, and agrees on who the writer is.

Each Sync carries the writer that its sender knows, and each answer the one that its receiver
knows. Whichever has the lower epoch takes the other's, and an outranked writer steps down.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import accumulate, takewhile
from math import inf

import trio

from tunnel.address import Address
from tunnel.errors import TunnelError, UsageError
from tunnel.events import Events
from tunnel.identity import Identity
from tunnel.registry import followers, relays, requests
from tunnel.registry.ephemeral import Absences, clear_marks
from tunnel.registry.ledger import Ledger
from tunnel.registry.limits import (
    LONG_POLL_SECONDS,
    MAX_PRESENT_BYTES,
    PEER_PATIENCE_SECONDS,
    RETRY_SECONDS,
)
from tunnel.registry.records import WriterRecord
from tunnel.registry.replica import Replica
from tunnel.registry.requests import Send, Sync, Synced
from tunnel.registry.store import Changes


class Replication:
    def __init__(
        self,
        replica: Replica,
        own: Callable[[], relays.Declaration],
        identity: Identity,
        absences: Absences,
        send: Send,
        events: Events,
    ) -> None:
        self.identity = identity
        self.follows: WriterRecord | None = None  # None while this relay is the writer
        self._replica = replica
        self._own = own
        self._absences = absences
        self._send = send
        self._events = events
        self._has_written = False  # since it last took a whole copy
        self._sent: dict[Address, Ledger] = {}  # to each follower
        self._heard_at: dict[Address, float] = {}

    @property
    def writer(self) -> WriterRecord | None:
        return self.follows or self._replica.ledger.writer

    def follow(self, writer: WriterRecord, *, has_written: bool) -> None:
        self.follows = writer
        self._has_written |= has_written
        self._sent.clear()
        self._replica.read_only = (
            f"this relay follows {writer.address}, which takes the changes; run this there, or if "
            "that relay is gone, run `tunnel relays --promote` here"
        )

    async def promote(self) -> None:
        await self.ask_others()  # so that the epoch is above any that they know
        if not (old := self.follows):
            raise UsageError("this relay takes changes already; run --promote on a follower")
        own = self._own()

        def take_over(ledger: Ledger) -> None:
            followers.promote(ledger, own, old.epoch + 1)
            relays.register(ledger, own)

        await self._replica.take_over(take_over)
        self.follows = None
        self._events.info("promoted", f"this relay now takes changes, in place of {old.address}")
        await self.ask_others()

    async def run(self) -> None:
        while True:
            if not (self.follows and await self._pull(self.follows)):
                await self.ask_others(heard_before=trio.current_time() - 2 * LONG_POLL_SECONDS)
                await trio.sleep(RETRY_SECONDS)

    async def ask_others(self, heard_before: float = inf) -> None:
        """Finds out whether another relay was promoted, or tells it that this one was."""

        async def ask(address: Address) -> None:
            with suppress(TunnelError), trio.move_on_after(PEER_PATIENCE_SECONDS):
                await self._ask(address)

        skipped = (self._own().address, self.follows and self.follows.address)
        async with trio.open_nursery() as nursery:
            for relay in self._replica.ledger.relays.values() if self.writer else ():
                is_silent = self._heard_at.get(relay.address, -inf) < heard_before
                if is_silent and relay.address not in skipped:
                    nursery.start_soon(ask, relay.address)

    async def answer(self, key: str, request: Sync) -> Synced:
        own, ledger = self._own(), self._replica.ledger
        if key not in followers.relay_keys(ledger, own):
            raise TunnelError("that is not this relay's key; join again with a new relay token")
        if request.address == own.address:
            raise TunnelError(f"two relays are at {own.address}; give each its own --public")
        if request.founded != ledger.founded:
            raise TunnelError(
                f"{own.address} holds another registry; promote the relay that has the right one, "
                "and join the other to it with an empty --state"
            )
        await self._learn(request.writer)
        writer = self.writer or request.writer
        if self.follows or writer != request.writer:
            return Synced(writer)
        await self._replica.change(lambda ledger: self._take_in(ledger, key, request))
        self._heard_at[request.address] = trio.current_time()
        sent = self._sent.get(request.address)
        if sent and sent.revision == request.revision:
            with trio.move_on_after(LONG_POLL_SECONDS):
                await self._replica.wait_past(sent)
        else:
            sent = None
        if self.follows:
            return Synced(self.follows)
        ledger = self._sent[request.address] = self._replica.ledger
        return Synced(writer, ledger.since(sent))

    def _take_in(self, ledger: Ledger, key: str, request: Sync) -> None:
        if request.revision > ledger.revision:
            if request.is_copy:
                raise TunnelError(
                    f"{self._own().address} has lost changes that this copy holds; run `tunnel "
                    "relays --promote` here, or `tunnel backup` and `restore --force` there"
                )
            ledger.at_least = request.revision + 1  # agents may have seen that revision
        followers.add(ledger, self._own(), request.address, key)
        clear_marks(ledger, request.present)

    async def _pull(self, writer: WriterRecord) -> bool:
        try:
            synced = await self._ask(writer.address)
            if not synced.changes:
                raise TunnelError("it takes no changes; run `tunnel relays --promote` on one relay")
            if self.follows == synced.writer:
                await self._take(synced.changes)
        except TunnelError as error:
            if self.follows == writer:
                self._replica.set_error(f"cannot follow the relay {writer.address}: {error}")
                return False
        return True

    async def _take(self, changes: Changes) -> None:
        before = self._replica.ledger
        await self._replica.take(changes)
        if self._has_written and (names := list(_let_in(before, self._replica.ledger))):
            text = f"the new writer had not heard of the revocation of {relays.some(names)}"
            self._events.warn("revocation_lost", f"{text}; revoke again there")
        self._has_written = False

    async def _ask(self, address: Address) -> Synced:
        own, ledger, writer = self._own(), self._replica.ledger, self.writer
        assert writer
        present = self._absences.present(ledger, trio.current_time())
        sizes = accumulate(len(name) + 2 for name in present)
        fitting = sum(1 for _ in takewhile(MAX_PRESENT_BYTES.__ge__, sizes))
        is_copy = not self._has_written and ledger.writer == writer
        request = Sync(
            own.address, ledger.founded, writer, ledger.revision, is_copy, tuple(present[:fitting])
        )
        pin = relay.keys[-1] if (relay := ledger.relays.get(str(address))) else own.keys[-1]
        reply = await self._send(address, pin, self.identity, requests.encode(request))
        synced = requests.decode(reply, Synced)
        await self._learn(synced.writer)
        return synced

    async def _learn(self, writer: WriterRecord) -> None:
        if self.writer and writer.rank <= self.writer.rank:
            return
        if self.follows or writer.address != self._own().address:
            text = f"the relay {writer.address} was promoted, and this one now follows it"
            self._events.info("following", text, epoch=writer.epoch)
            self.follow(writer, has_written=not self.follows)
        else:  # this relay was restored from a backup that is older than its own epoch
            await self._replica.change(lambda ledger: ledger.put_writer(writer))


def _let_in(before: Ledger, after: Ledger) -> Iterable[str]:
    for name, record in before.nodes.items():
        now = after.nodes.get(name)
        if record.node.revoked and now and not now.node.revoked and now.node.key == record.node.key:
            yield name
