"""The registry's records in memory, indexed so that nothing is ever given to two nodes."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from tunnel.address import Address
from tunnel.errors import TunnelError, UsageError
from tunnel.protocol.directory import Directory, Node
from tunnel.registry.limits import MAX_NODES
from tunnel.registry.records import (
    NetworkRecord,
    NodeRecord,
    Record,
    RelayRecord,
    TokenRecord,
    WriterRecord,
)
from tunnel.registry.store import Changes

T = TypeVar("T")
_NETWORK, _WRITER = "network", "writer"
_decoder = msgspec.json.Decoder(Record)


class Ledger:
    def __init__(self) -> None:
        self.revision = 0
        self._records: dict[str, Record] = {}  # as the store names them; the rest index these
        self.nodes: dict[str, NodeRecord] = {}
        self.relays: dict[str, RelayRecord] = {}
        # By port, number, key, name and IP address. Names and addresses share one table because
        # CONNECT and SNI take either for a host.
        self.owners: dict[int | str, str] = {}
        self.numbers: set[int] = set()  # that nodes hold; quicker to search than `owners`
        self.at_least = 0  # a rule raises it to make this change outrank other relays' directories
        self._undo: list[tuple[str, Record | None]] = []

    def draft(self) -> "Ledger":
        """A copy for rules to change; `writes` then says what they did."""
        draft = Ledger()
        draft.revision = self.revision
        draft.nodes, draft.relays = self.nodes.copy(), self.relays.copy()
        draft._records, draft.owners = self._records.copy(), self.owners.copy()
        draft.numbers = self.numbers.copy()
        return draft

    def after(self, changes: Changes) -> "Ledger":
        ledger = Ledger() if changes.whole else self.draft()
        ledger.revision = changes.revision
        for name in changes.removed:
            ledger._set(name, None)
        for name, value in changes.records.items():
            try:
                ledger._set(name, _decoder.decode(value))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise TunnelError(
                    f"the registry's record {name!r} is damaged ({error}); restore a backup"
                ) from error
        return ledger

    def attempt(self, rule: Callable[["Ledger"], T]) -> T | TunnelError:
        """A rule that refuses leaves no trace."""
        mark, at_least = len(self._undo), self.at_least
        try:
            return rule(self)
        except TunnelError as refusal:
            while len(self._undo) > mark:
                self._set(*self._undo.pop())
            self.at_least = at_least
            return refusal

    def writes(self) -> dict[str, bytes | None]:
        """In the order of each record's first change."""
        before: dict[str, Record | None] = {}
        for name, old in self._undo:
            before.setdefault(name, old)
        return {
            name: msgspec.json.encode(new) if new else None
            for name, old in before.items()
            if (new := self._records.get(name)) != old
        }

    def export(self) -> Changes:
        records = {name: msgspec.json.encode(record) for name, record in self._records.items()}
        return Changes(self.revision, records)

    def since(self, earlier: "Ledger | None") -> Changes:
        """What brings a copy of `earlier` up to date; with None, any copy."""
        if not earlier:
            return self.export()
        old, new = earlier._records, self._records
        changed = {name: msgspec.json.encode(r) for name, r in new.items() if r != old.get(name)}
        return Changes(self.revision, changed, whole=False, removed=tuple(old.keys() - new.keys()))

    def directory(self, own: Address) -> Directory:
        nodes = {name: self.nodes[name].node for name in sorted(self.nodes)}
        relays = tuple(sorted({own, *self.relay_addresses()}))
        return Directory(self.revision, nodes, relays, ranges=self.network.ranges)

    @property
    def network(self) -> NetworkRecord:
        record = self._records.get(_NETWORK)
        return record if isinstance(record, NetworkRecord) else NetworkRecord()

    @property
    def writer(self) -> WriterRecord | None:
        record = self._records.get(_WRITER)
        return record if isinstance(record, WriterRecord) else None

    @property
    def founded(self) -> int:
        return min((relay.founded for relay in self.relays.values()), default=0)

    @property
    def is_in_use(self) -> bool:
        """Whether it has anything that an operator would miss."""
        return bool(self.nodes) or any(each.is_usable(time.time()) for each in self.tokens())

    def continues(self, earlier: "Ledger") -> bool:
        same = self.founded == earlier.founded or not earlier.nodes
        return same and self.revision >= earlier.revision

    def relay_addresses(self) -> set[Address]:
        return {at for relay in self.relays.values() for at in (relay.address, *relay.peers)}

    def tokens(self) -> list[TokenRecord]:
        return [record for record in self._records.values() if isinstance(record, TokenRecord)]

    def token(self, token_id: str) -> TokenRecord | None:
        record = self._records.get(f"token/{token_id}")
        return record if isinstance(record, TokenRecord) else None

    def find(self, name: str) -> NodeRecord:
        if name not in self.nodes:
            raise TunnelError(f"there is no node {name!r}; `tunnel status` lists the nodes")
        return self.nodes[name]

    def put(self, record: NodeRecord) -> None:
        name = record.node.name
        if name not in self.nodes and len(self.nodes) >= MAX_NODES:
            raise TunnelError(
                f"the registry is at its limit of {MAX_NODES} nodes; "
                "free a revoked one with `tunnel node NAME --release`"
            )
        for claim in claims(record.node):
            if (owner := self.owners.get(claim, name)) != name:
                what = f"port {claim}" if isinstance(claim, int) else claim
                raise UsageError(
                    f"{name} cannot have {what}, which belongs to node {owner}; "
                    f"choose another, or see `tunnel node {owner}`"
                )
        self._change(f"node/{name}", record)

    def edit(self, name: str, **fields: Any) -> None:
        """Changes these fields of a node, and nothing else in its record."""
        record = self.nodes[name]
        self.put(replace(record, node=replace(record.node, **fields)))

    def remove(self, name: str) -> None:
        self._change(f"node/{name}", None)

    def put_relay(self, record: RelayRecord) -> None:
        self._change(f"relay/{record.address}", record)

    def remove_relay(self, address: Address) -> None:
        self._change(f"relay/{address}", None)

    def put_network(self, record: NetworkRecord) -> None:
        self._change(_NETWORK, record)

    def put_writer(self, record: WriterRecord | None) -> None:
        self._change(_WRITER, record)

    def put_token(self, record: TokenRecord) -> None:
        self._change(f"token/{record.id}", record)

    def remove_token(self, token_id: str) -> None:
        self._change(f"token/{token_id}", None)

    def _change(self, name: str, record: Record | None) -> None:
        self._undo.append((name, self._records.get(name)))
        self._set(name, record)

    def _set(self, name: str, record: Record | None) -> None:
        key, old = name.partition("/")[2], self._records.pop(name, None)
        if isinstance(old, RelayRecord):
            self.relays.pop(key, None)
        elif isinstance(old, NodeRecord):
            self.nodes.pop(key, None)
            for claim in claims(old.node):
                if self.owners.get(claim) == key:
                    del self.owners[claim]
            if number_claim(old.node.number) not in self.owners:
                self.numbers.discard(old.node.number)
        if record:
            self._records[name] = record
        if isinstance(record, RelayRecord):
            self.relays[key] = record
        elif isinstance(record, NodeRecord):
            self.nodes[key] = record
            self.owners.update(dict.fromkeys(claims(record.node), key))
            self.numbers.add(record.node.number)


def claims(node: Node) -> Iterator[int | str]:
    yield from node.hosts()
    yield from (service.port for service in node.services)
    if node.key:
        yield node.key
    if node.number:
        yield number_claim(node.number)


def number_claim(number: int) -> str:
    return f"number {number}"
