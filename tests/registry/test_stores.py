"""The contract that every store keeps."""

import pytest
import trio

from tests.registry.sites import enrol, invite, key_of, ports, until
from tunnel.errors import TunnelError
from tunnel.protocol.directory import Role
from tunnel.registry.etcd import open_etcd
from tunnel.registry.sqlite import SqliteStore
from tunnel.registry.store import Changes, replace_all


@pytest.fixture
async def stores(each_site):
    """Two handles on one store, as two processes would have."""
    settings = each_site.settings()
    if settings.store:
        async with open_etcd(settings) as one, open_etcd(settings) as other:
            yield one, other
    else:
        yield [SqliteStore(settings.state / "registry.db") for _ in range(2)]


async def test_a_commit_is_read_back_at_a_higher_revision(stores):
    writer, reader = stores
    assert await reader.read() == Changes(0, {})
    first = await writer.commit(0, {"node/a": b"\0\xff", "node/b": b"b"})
    second = await writer.commit(first, {"node/b": None}, at_least=2**60)
    assert 0 < first < second == 2**60
    assert await reader.read() == Changes(second, {"node/a": b"\0\xff"})
    assert await reader.read(second) == Changes(second, {}, whole=False)


async def test_of_racing_commits_exactly_one_is_written(stores):
    won = []

    async def race(store, expected, name):
        if await store.commit(expected, {name: b"x"}):
            won.append(name)

    for attempt in range(2):  # on an empty store, then on a written one
        expected = (await stores[0].read()).revision
        async with trio.open_nursery() as nursery:
            for number in range(6):
                nursery.start_soon(race, stores[number % 2], expected, f"{attempt}/{number}")
    assert len(won) == 2
    assert set((await stores[1].read()).records) == set(won)


async def test_a_reader_follows_additions_changes_and_removals(stores):
    writer, reader = stores
    revision, held = 0, {}
    for steps in ([{"a": b"1"}], [{"b": b"2"}, {"a": b"3"}], [{"b": None}, {"c": b"4"}]):
        for writes in steps:
            await writer.commit((await writer.read()).revision, writes)
        changes = await reader.read(revision)
        revision, held = changes.revision, ({} if changes.whole else held) | changes.records
        assert Changes(revision, held) == await writer.read()


async def test_a_store_takes_more_than_one_etcd_transaction_holds(stores):
    await stores[0].commit(0, {"old": b"gone"})
    records = {f"n{n}": b"x" for n in range(300)} | {f"big{n}": b"y" * 700_000 for n in range(3)}
    revision = await replace_all(stores[0], Changes(7, records))
    assert await stores[1].read() == Changes(revision, records)


async def test_keys_ports_revocations_and_invites_outlive_a_restart(each_site):
    async with each_site.open() as registry:
        await enrol(registry, "a", node_ips=("10.0.0.1",), address="203.0.113.9")
        await enrol(registry, "b", Role.WORKER)
        await registry.revoke("b")
        token = await invite(registry, "c")
        registry.offer("a", {"web": 80})
        await until(lambda: "web" in ports(registry, "a"))
        before = registry.directory
    async with each_site.open() as registry:
        assert registry.directory == before
        await registry.join("c", key_of("c"), token.secret)
        assert registry.directory.version > before.version


async def test_of_racing_joins_with_one_token_exactly_one_is_admitted(each_site):
    admitted, refusals = [], []

    async def race(registry, machine):
        try:
            await registry.join("a", key_of(machine), token.secret)
            admitted.append(key_of(machine))
        except TunnelError as refusal:
            refusals.append(str(refusal))

    async with each_site.open(1) as one, each_site.open(2) as two:
        token = await invite(one, "a")
        relays = (one, two) if each_site.settings().store else (one, one)
        async with trio.open_nursery() as nursery:
            for number in range(10):
                nursery.start_soon(race, relays[number % 2], f"machine{number}")
        await one.refresh()
        assert admitted == [one.directory.nodes["a"].key]
        assert ["already used" in refusal for refusal in refusals] == [True] * 9


async def test_a_thousand_nodes_join_and_offer_in_few_writes(each_site):
    async def arrive(name):
        await enrol(registry, name, Role.WORKER)
        registry.offer(name, {"kubelet": 10250, "web": 80})

    async with each_site.open() as registry:
        first = registry.directory.version
        async with trio.open_nursery() as nursery:
            for number in range(1000):
                nursery.start_soon(arrive, f"n{number}")
        nodes = lambda: registry.directory.nodes.values()  # noqa: E731
        await until(lambda: all(len(node.services) == 2 for node in nodes()))
        assert len({service.port for node in nodes() for service in node.services}) == 2000
        assert registry.directory.version - first < 60
