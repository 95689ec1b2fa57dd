"""A running relay's registry: the rules, applied to the store that its settings name."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import trio
from msgspec.structs import replace

from tunnel.address import Address
from tunnel.errors import TunnelError, UsageError
from tunnel.events import Events
from tunnel.identity import Identity
from tunnel.io.tasks import Tasks
from tunnel.protocol.directory import Directory, Node, Role
from tunnel.registry import followers, nodes, ports, relays, requests, reusable
from tunnel.registry.ephemeral import Absences
from tunnel.registry.ledger import Ledger
from tunnel.registry.limits import (
    ABSENCE_CHECK_SECONDS,
    JOIN_WAIT_SECONDS,
    RETRY_SECONDS,
    SECRET_BYTES,
)
from tunnel.registry.nodes import Traits
from tunnel.registry.offers import OfferWriter
from tunnel.registry.records import TokenRecord
from tunnel.registry.replica import Replica
from tunnel.registry.replication import Replication
from tunnel.registry.reusable import TokenTerms
from tunnel.registry.sqlite import SqliteStore
from tunnel.registry.store import ReadOnly, Store, StoreUnavailable
from tunnel.registry.token import Token, TokenKind
from tunnel.registry.transfer import back_up

T = TypeVar("T")


class Registry:
    """`shared` is the etcd store, if there is one. `send` carries requests to other relays."""

    def __init__(
        self,
        own: relays.Declaration,
        key: Path,
        ledger: Ledger,
        local: SqliteStore,
        shared: Store | None,
        send: requests.Send,
        events: Events,
    ) -> None:
        self.directory = ledger.directory(own.address)
        self.on_change: Callable[[Directory], None] = lambda directory: None
        self.is_online: Callable[[str], bool] = lambda name: False
        self.own = own
        self._key = key
        self._registering = trio.Lock()
        self._unregistered = trio.Event()
        self._events = events
        self._absences = Absences()
        self._replica = Replica(ledger, local, shared, events, self._publish)
        self._offers = OfferWriter(self._replica, events, lambda: self.own.open_pool)
        self.replication = Replication(
            self._replica, lambda: self.own, Identity.load(key), self._absences, send, events
        )

    @property
    def ledger(self) -> Ledger:
        return self._replica.ledger

    @property
    def store_error(self) -> str | None:
        return self._replica.error

    async def invite(self, name: str, traits: Traits, lifetime: float) -> Token:
        pool, secret = self._pool(), secrets.token_bytes(SECRET_BYTES)
        expires = time.time() + lifetime
        node = await self._replica.change(
            lambda ledger: nodes.invite(ledger, pool, name, traits, secret, expires)
        )
        self._events.info("invited", f"invited {name} as a {node.role}", node=name)
        return self._token(name, secret, "client" if node.role is Role.CLIENT else "node")

    async def add_token(self, terms: TokenTerms) -> tuple[Token, TokenRecord]:
        self._pool()
        if terms.role == "relay":
            self._check_not_shared()
        secret, now = secrets.token_bytes(SECRET_BYTES), time.time()
        record = await self._replica.change(lambda ledger: reusable.add(ledger, terms, secret, now))
        self._events.info("invited", f"made the token {record.id} for the role {record.role}")
        kind: TokenKind = "ephemeral" if terms.ephemeral else "node"
        return self._token(terms.name, secret, "relay" if terms.role == "relay" else kind), record

    async def revoke_token(self, token_id: str) -> None:
        await self._replica.change(lambda ledger: reusable.revoke(ledger, token_id))
        self._events.info("revoked", f"revoked the token {token_id}")

    async def join(self, name: str, key: str, secret: bytes) -> None:
        with trio.move_on_after(JOIN_WAIT_SECONDS):  # the agent has dialled the writer too
            while self.replication.follows and not self._is_admitted(name, key):
                await self._replica.wait_past(self.ledger)
        if await self._change_for_stranger(lambda ledger: self._join(ledger, name, key, secret)):
            self._events.info("joined", f"{name} joined with the key {key}", node=name)

    def check_token(self, name: str, key: str, secret: bytes) -> None:
        """Raises what `join` would, and changes nothing."""
        self._join(self.ledger.draft(), name, key, secret)

    async def answer(self, key: str, body: bytes) -> bytes:
        """A request at the link port, from whoever holds `key`."""
        request = requests.decode_request(body)
        if isinstance(request, requests.CheckToken):
            self.check_token(request.name, key, request.secret)
            return b""
        self._check_not_shared()
        if isinstance(request, requests.Sync):
            return requests.encode(await self.replication.answer(key, request))
        own, at = self.own, request.address
        if key == own.keys[-1]:  # it has the key, but lost its copy
            await self._replica.change(lambda ledger: followers.add(ledger, own, at, key))
        else:
            enrol = partial(followers.enrol, own=own, address=at, secret=request.secret)
            await self._change_for_stranger(lambda ledger: enrol(ledger, now=time.time()))
        self._events.info("relay_joined", f"the relay {at} has the key, and follows this one")
        return requests.encode(await trio.to_thread.run_sync(back_up, self.ledger, self._key))

    def offer(self, name: str, services: Mapping[str, int], network: bool = False) -> None:
        """Gives new services their ports soon, or once the store is back."""
        self._offers.take(name, services, network)

    async def update(self, name: str, traits: Traits) -> None:
        pool = self.own.pool
        await self._replica.change(lambda ledger: nodes.update(ledger, pool, name, traits))
        self._events.info("node_changed", f"changed {name}", node=name)

    async def revoke(self, name: str) -> None:
        await self._replica.change(lambda ledger: nodes.revoke(ledger, name))
        self._events.info("revoked", f"revoked {name}", node=name)

    async def release(self, name: str) -> Node:
        node = await self._replica.change(lambda ledger: nodes.release(ledger, name))
        self._offers.forget(name)
        self._events.info("released", f"released the name and addresses of {name}", node=name)
        return node

    async def release_services(self, name: str, services: Sequence[str]) -> None:
        declared = {s.name for node in self.own.nodes if node.name == name for s in node.services}
        if named := declared.intersection(services):
            raise UsageError(f"{name}/{min(named)} is in the relay's YAML; remove it there first")
        in_use = self._offers.exposed(name).keys() & services
        if in_use and not self.ledger.find(name).node.revoked:
            raise TunnelError(
                f"{name} still exposes {min(in_use)}; take it out of the agent's --expose, "
                f"or run `tunnel revoke {name}` first"
            )
        await self._replica.change(lambda ledger: nodes.release_services(ledger, name, services))
        self._events.info("released", f"released {len(services)} ports of {name}", node=name)

    async def remove_relay(self, address: Address) -> None:
        await self._replica.change(lambda ledger: relays.remove(ledger, address, self.own.address))
        self._events.info("relay_removed", f"removed the relay {address}")

    async def refresh(self) -> None:
        """Takes in what other relays have just written, if the store can be reached."""
        with suppress(StoreUnavailable):
            await self._replica.change(lambda ledger: None)

    async def declare(self, nodes: Sequence[Node], relays: Sequence[Address]) -> None:
        """Takes an edited YAML whole, or raises and leaves the last one in force."""
        if (tuple(nodes), tuple(relays)) != (self.own.nodes, self.own.peers):
            await self._register(nodes=tuple(nodes), peers=tuple(relays))

    def reserve(self, own_ports: frozenset[int]) -> None:
        """Keeps the relay's own listeners, which a reload can change, from being given out."""
        self.own = replace(self.own, pool=replace(self.own.pool, reserved=own_ports))

    def set_identity(self, identity: Identity) -> None:
        """New tokens pin this key from now on, even if the store hears of it only later."""
        self.own = replace(self.own, keys=relays.lineage(identity))
        self.replication.identity = identity
        self._unregistered.set()

    async def start(self, nursery: trio.Nursery) -> None:
        tasks = Tasks(nursery, self._events)
        nursery.start_soon(self._replica.run)
        if not self.own.shared:
            if not self.replication.follows:  # it must not write if another was promoted meanwhile
                await self.replication.ask_others()
            tasks.keep_running(self.replication.run)
        try:
            await self._register()
        except StoreUnavailable:
            if not self.ledger.revision:  # an empty directory would turn every agent away
                raise
            self._unregistered.set()
        for task in (self._keep_registered, self._offers.run, self._release_absent):
            tasks.keep_running(task)

    async def _register(self, **edits: object) -> None:
        async with self._registering:
            own = replace(self.own, **edits)
            # A follower's YAML counts from its promotion.
            follows = self.replication.follows
            lost = [] if follows else await self._replica.change(partial(_register, own=own))
            for name in lost:
                text = f"{name} is cut off: the relay's YAML no longer declares its key"
                self._events.warn("revoked", text, node=name)
            self.own = replace(self.own, **edits)  # not `own`: it may have rotated meanwhile

    async def _keep_registered(self) -> None:
        while True:
            await self._unregistered.wait()
            self._unregistered = trio.Event()
            try:
                await self._register()
            except StoreUnavailable:
                self._unregistered.set()
                await trio.sleep(RETRY_SECONDS)
            except TunnelError as error:  # trying again would not help
                self._events.warn("relay_not_registered", str(error))

    async def _release_absent(self) -> None:
        absences = self._absences
        while True:
            await trio.sleep(ABSENCE_CHECK_SECONDS)
            now = trio.current_time()
            absences.observe(self.ledger, self.is_online, now)
            if not absences.is_watching:
                continue
            try:
                released = await self._replica.change(partial(absences.settle, now=now))
            except StoreUnavailable:
                absences.forget_marks()
                continue
            for name in released:
                self._offers.forget(name)
                self._events.info("released", f"released the ephemeral node {name}", node=name)

    async def _change_for_stranger(self, rule: Callable[[Ledger], T]) -> T:
        """Its errors name no paths or URLs."""
        try:
            return await self._replica.change(rule)
        except ReadOnly as error:
            raise ReadOnly("this relay is a follower; only its writer can admit a join") from error
        except StoreUnavailable as error:
            raise StoreUnavailable(
                "the relay cannot use its registry's store now; its log says why"
            ) from error

    def _is_admitted(self, name: str, key: str) -> bool:
        return name in self.directory.nodes and self.directory.nodes[name].key == key

    def _check_not_shared(self) -> None:
        if self.own.shared:
            raise UsageError(
                "this registry is in etcd, so another relay needs no token and follows nobody; "
                "give it the same --store and key file"
            )

    def _join(self, ledger: Ledger, name: str, key: str, secret: bytes) -> bool:
        if record := reusable.find(ledger, secret):
            return reusable.join(ledger, self._pool(), record, name, key, time.time())
        return nodes.join(ledger, name, key, secret, time.time())

    def _token(self, name: str, secret: bytes, kind: TokenKind) -> Token:
        nearest_first = sorted(self.directory.relays, key=lambda at: at != self.own.address)
        return Token(name, tuple(nearest_first), self.own.keys[-1], secret, kind)

    def _pool(self) -> ports.Pool:
        if not self.own.open_pool:
            raise UsageError(
                "these relays share no store, so the others would not know an invited node; "
                "declare it under `nodes` in their YAML, or give them one --store"
            )
        return self.own.open_pool

    def _publish(self) -> None:
        self.directory = self.ledger.directory(self.own.address)
        self.on_change(self.directory)


def _register(ledger: Ledger, own: relays.Declaration) -> list[str]:
    if not own.shared:
        followers.move_writer(ledger, own)
    return relays.register(ledger, own)
