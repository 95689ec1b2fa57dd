"""The registry in an etcd that several relays share."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager

import trio
from msgspec import Struct

from tunnel.config.relay import RelaySettings
from tunnel.errors import TunnelError
from tunnel.registry.gateway import Gateway, make_client
from tunnel.registry.limits import ETCD_MAX_BYTES, ETCD_MAX_WRITES, POLL_SECONDS
from tunnel.registry.store import FORMAT, Changes, Writes, check_format

_PREFIX = b"/tunnel/"
_PREFIX_END = b"/tunnel0"
_RECORDS = _PREFIX + b"records/"
_FORMAT = _PREFIX + b"format"
_REVISION = _PREFIX + b"revision"  # our own count, which outlives a move to another store
_REMOVED = _PREFIX + b"removed"  # rewritten with each removal, which no later read would show
_ABSENT: dict[str, object] = {"target": "VERSION", "version": 0}


class _Pair(Struct):
    key: bytes
    value: bytes = b""


class _Range(Struct, frozen=True):
    kvs: tuple[_Pair, ...] = ()


class _Response(Struct):
    response_range: _Range = _Range()


class _Header(Struct):
    revision: str


class _Outcome(Struct):
    header: _Header
    succeeded: bool = False
    responses: tuple[_Response, ...] = ()


class EtcdStore:
    """The watch only says when to read. Reads need no history, so a compaction loses nothing."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._known = (0, 0)  # our revision at the last read or commit, and etcd's at that time

    async def read(self, since: int = 0) -> Changes:
        after = self._known[1] if since and since == self._known[0] else 0
        changed = {"key": _PREFIX, "range_end": _PREFIX_END, "min_mod_revision": after + 1}
        outcome = await self._transact(since, [], [{"request_range": changed}])
        if outcome.succeeded:
            self._known = (since, int(outcome.header.revision))
            return Changes(since, {}, whole=not since)
        found = {kv.key: kv.value for each in outcome.responses for kv in each.response_range.kvs}
        if after and (_REMOVED in found or _REVISION not in found):
            return await self.read()
        check_format(_number(found, _FORMAT), "the registry in etcd")
        revision = _number(found, _REVISION)
        self._known = (revision, int(outcome.header.revision))
        records = {
            key.removeprefix(_RECORDS).decode(errors="replace"): value
            for key, value in found.items()
            if key.startswith(_RECORDS)
        }
        return Changes(revision, records, whole=not after)

    async def commit(self, expected: int, writes: Writes, at_least: int = 0) -> int | None:
        """More than etcd takes at once goes in parts, in order, each a revision of its own."""
        parts = list(_parts(writes))
        for part in parts:
            revision = max(expected + 1, at_least if part is parts[-1] else 0)
            pairs = {_RECORDS + name.encode(): value for name, value in part.items()}
            pairs |= {_FORMAT: b"%d" % FORMAT, _REVISION: b"%d" % revision}
            if None in part.values():
                pairs[_REMOVED] = pairs[_REVISION]
            outcome = await self._transact(expected, [_operation(*p) for p in pairs.items()], [])
            if not outcome.succeeded:
                return None
            expected = revision
        self._known = (expected, int(outcome.header.revision))
        return expected

    async def watch(self, catch_up: Callable[[], Awaitable[None]]) -> None:
        """Runs `catch_up` as soon as there is news, and polls in case the watch has stalled."""
        news = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._gateway.watch, _REVISION, lambda: news.set())
            while True:
                with trio.move_on_after(POLL_SECONDS):
                    await news.wait()
                news = trio.Event()
                await catch_up()

    async def _transact(
        self, revision: int, then: list[object], otherwise: list[object]
    ) -> _Outcome:
        test = {"target": "VALUE", "value": b"%d" % revision} if revision else _ABSENT
        request = {
            "compare": [{"key": _REVISION, "result": "EQUAL", **test}],
            "success": then,
            "failure": otherwise,
        }
        return await self._gateway.call("/v3/kv/txn", request, _Outcome)


@asynccontextmanager
async def open_etcd(settings: RelaySettings) -> AsyncIterator[EtcdStore]:
    async with make_client(settings) as client:
        yield EtcdStore(Gateway(client, settings.store))


def _parts(writes: Writes) -> Iterator[dict[str, bytes | None]]:
    part: dict[str, bytes | None] = {}
    size = 0
    for name, value in writes.items():
        cost = len(name) + len(value or b"")
        if part and (len(part) == ETCD_MAX_WRITES or size + cost > ETCD_MAX_BYTES):
            yield part
            part, size = {}, 0
        part[name] = value
        size += cost
    yield part


def _operation(key: bytes, value: bytes | None) -> object:
    if value is None:
        return {"request_delete_range": {"key": key}}
    return {"request_put": {"key": key, "value": value}}


def _number(found: dict[bytes, bytes], key: bytes) -> int:
    try:
        return int(found.get(key, b"0"))
    except ValueError:
        raise TunnelError(
            f"{key.decode()} in the store is not tunnel's; give the relays an etcd of their own"
        ) from None
