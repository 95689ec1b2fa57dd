"""Several relays on one real etcd."""

import signal

import pytest
import trio

from tests.lab.lab import free_port
from tests.registry.sites import (
    Site,
    enrol,
    invite,
    key_of,
    ports,
    start_store,
    store_settings,
    until,
)
from tunnel.address import Address
from tunnel.demo.etcd import encode
from tunnel.demo.pki import Authority
from tunnel.errors import TunnelError, UsageError
from tunnel.identity import Identity
from tunnel.protocol.directory import Node, Role
from tunnel.registry import etcd as etcd_store
from tunnel.registry import gateway
from tunnel.registry.reusable import TokenTerms
from tunnel.registry.store import StoreUnavailable
from tunnel.registry.transfer import move_to_etcd, move_to_sqlite

pytestmark = pytest.mark.lab


async def test_the_watch_alone_brings_a_revocation_to_the_other_relay(shared, monkeypatch):
    monkeypatch.setattr(etcd_store, "POLL_SECONDS", 3600)
    monkeypatch.setattr(gateway, "WATCH_SECONDS", 3600)
    async with shared.open(1) as one, shared.open(2) as two:
        token = await invite(one, "a")
        assert [relay.host for relay in token.relays] == ["203.0.113.1", "203.0.113.2"]
        await two.join("a", key_of("a"), token.secret)
        await until(lambda: one.directory.nodes["a"].key)
        await one.revoke("a")
        await until(lambda: two.directory == one.directory)


async def test_a_watch_that_stalls_in_silence_hides_no_change(shared, monkeypatch):
    async def stall(*_):
        await trio.sleep_forever()

    monkeypatch.setattr(gateway.Gateway, "_stream", stall)
    async with shared.open(1) as one, shared.open(2) as two:
        await invite(one, "a")
        await until(lambda: "a" in two.directory.nodes)


async def test_relays_inviting_at_once_never_give_a_port_twice(shared):
    async with shared.open(1) as one, shared.open(2) as two:
        async with trio.open_nursery() as nursery:
            for number in range(40):
                nursery.start_soon(invite, (one, two)[number % 2], f"n{number}")
        await until(lambda: one.directory == two.directory)
        assert len({port for n in one.directory.nodes for port in ports(one, n).values()}) == 120


async def test_relays_outlast_the_store_and_catch_up_after_a_compaction(loopback, tmp_path):
    store = start_store(loopback)
    site = Site(tmp_path, **store_settings(store))
    async with site.open(1) as one:
        await enrol(one, "a")
        await enrol(one, "b")
        waiting = await invite(one, "c")
        before = one.directory
    async with site.open(2) as two:
        await two.revoke("b")
        await two.release("b")
        store.call("kv/compaction", revision=store.call("maintenance/status")["header"]["revision"])
        store.process.kill()
    async with site.open(1) as one:
        assert one.directory == before
        with pytest.raises(StoreUnavailable, match=rf"{store.url}: .*refused"):
            await invite(one, "d")
        with pytest.raises(StoreUnavailable) as refusal:
            await one.join("c", key_of("c"), waiting.secret)
        assert refusal.value.retry and store.url not in str(refusal.value)
        one.offer("a", {"web": 80})
        store.start()
        await until(lambda: "web" in ports(one, "a"))
        assert list(one.directory.nodes) == ["a", "c"] and one.store_error is None


async def test_a_silent_store_is_named_and_a_relay_without_a_copy_does_not_start(
    shared, etcd, monkeypatch
):
    monkeypatch.setattr(gateway, "ETCD_PATIENCE_SECONDS", 0.2)
    etcd.process.signal(signal.SIGSTOP)
    try:
        with pytest.raises(StoreUnavailable, match="no answer"):
            async with shared.open():
                pass
    finally:
        etcd.process.signal(signal.SIGCONT)


async def test_a_dead_endpoint_and_a_proxy_variable_are_passed_by(shared, etcd, monkeypatch):
    dead = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("HTTPS_PROXY", f"http://{dead}")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    async with shared.open(store=(f"https://{dead}", etcd.url)) as registry:
        await enrol(registry, "a")
        assert registry.store_error is None


async def test_each_fault_in_the_certificates_is_named(shared, etcd, tmp_path):
    for settings, message in [
        ({"store_ca": Authority(tmp_path / "other").certificate}, "certificate verify failed"),
        ({"store_cert": None, "store_key": None}, "--store-cert"),
        ({"store_ca": tmp_path / "missing"}, "cannot load --store-ca .*No such file"),
        ({"store_key": etcd.pki / "ca.key"}, "cannot load --store-cert"),
    ]:
        with pytest.raises(TunnelError, match=message):
            async with shared.open(**settings):
                pass


async def test_only_the_shared_key_and_its_successors_may_use_the_store(shared, tmp_path):
    async with shared.open(1):
        pass
    with pytest.raises(UsageError, match=r"not that of the store's relay 203\.0\.113\.1"):
        async with shared.open(2, key=tmp_path / "stranger"):
            pass
    Identity.load(tmp_path / "key").successor().save(tmp_path / "next")
    async with shared.open(3, key=tmp_path / "next"), shared.open(1) as one:
        assert [relay.host for relay in one.directory.relays] == ["203.0.113.1", "203.0.113.3"]


async def test_a_relay_that_is_gone_can_be_removed_by_another(shared):
    async with shared.open(2):
        pass
    async with shared.open(1) as one:
        with pytest.raises(UsageError, match="is this relay"):
            await one.remove_relay(Address("203.0.113.1", 4433))
        await one.remove_relay(Address("203.0.113.2", 4433))
        assert (await invite(one, "a")).relays == (Address("203.0.113.1", 4433),)


async def test_a_relay_without_the_file_leaves_declared_nodes_alone(shared):
    async with shared.open(1, nodes=(Node("a", Role.WORKER, key_of("a")),)), shared.open(2) as two:
        assert not two.directory.nodes["a"].revoked


async def test_a_newer_format_is_refused_and_left_alone(shared, etcd):
    etcd.put("/tunnel/format", "3")
    etcd.put("/tunnel/revision", "5")
    with pytest.raises(TunnelError, match="newer tunnel"):
        async with shared.open():
            pass
    assert (etcd.get("/tunnel/format"), etcd.get("/tunnel/revision")) == ("3", "5")


async def test_a_wiped_store_takes_no_node_away_and_is_refilled_from_a_copy(shared, etcd):
    async with shared.open(1), shared.open(2) as two:
        await enrol(two, "a")
    async with shared.open(1) as one:
        etcd.call("kv/deleterange", key=encode("/"), range_end=encode("0"))
        with pytest.raises(StoreUnavailable, match="has lost"):
            await invite(one, "b")
        async with shared.open(3):  # it has no copy, so it begins another registry
            with pytest.raises(StoreUnavailable, match="has lost"):
                await invite(one, "b")
        assert list(one.directory.nodes) == ["a"]
        await move_to_etcd(shared.settings(2), force=False)
        await invite(one, "b")
        assert list(one.directory.nodes) == ["a", "b"]


async def test_a_registry_moves_to_etcd_and_back_with_a_rising_version(shared):
    async with shared.open(store=()) as registry:
        await enrol(registry, "a")
        token = await invite(registry, "b")
        first = registry.directory
    with pytest.raises(UsageError, match="move-registry --to etcd"):
        async with shared.open():
            pass
    await move_to_etcd(shared.settings(), force=False)
    async with shared.open(2) as two:
        assert two.directory.nodes == first.nodes
        await two.join("b", key_of("b"), token.secret)
        second = two.directory
    with pytest.raises(TunnelError, match="--force"):
        await move_to_etcd(shared.settings(), force=False)
    with pytest.raises(UsageError, match="move-registry --to sqlite"):
        async with shared.open(store=()):
            pass
    await move_to_sqlite(shared.settings(), force=False)
    async with shared.open(store=()) as registry:
        assert (registry.directory.nodes, registry.directory.relays) == (second.nodes, first.relays)
        assert first.version < second.version < registry.directory.version


async def test_a_relay_that_began_on_sqlite_gives_its_ranges_to_an_empty_store(shared):
    async with shared.open(store=(), node_cidr="10.9.0.0/24"):
        pass
    async with shared.open(1, node_cidr="10.9.0.0/24") as one, shared.open(2) as two:
        assert one.directory.ranges.nodes == two.directory.ranges.nodes == "10.9.0.0/24"


async def test_a_token_is_not_left_behind_in_a_file_that_has_no_nodes(shared):
    async with shared.open(store=()) as registry:
        token, _ = await registry.add_token(TokenTerms("worker", 3600))
    with pytest.raises(UsageError, match="move-registry --to etcd"):
        async with shared.open():
            pass
    await move_to_etcd(shared.settings(), force=False)
    async with shared.open() as registry:
        await registry.join("a", key_of("a"), token.secret)


async def test_a_move_replaces_no_token_unless_it_is_forced(shared):
    for number, options in ((1, {"store": ()}), (2, {})):
        async with shared.open(number, **options) as registry:
            await registry.add_token(TokenTerms("worker", 3600))
    for move in (move_to_etcd, move_to_sqlite):
        with pytest.raises(TunnelError, match="--force"):
            await move(shared.settings(1), force=False)


async def test_a_lost_key_is_replaced_by_way_of_sqlite(shared, tmp_path):
    async with shared.open(2), shared.open(1) as one:
        await enrol(one, "a")
    await move_to_sqlite(shared.settings(), force=False)
    Identity().save(tmp_path / "new")
    async with shared.open(store=(), key=tmp_path / "new"):
        pass
    await move_to_etcd(shared.settings(), force=True)
    async with shared.open(2, key=tmp_path / "new") as two:
        assert ports(two, "a")["etcd-peer"] == 20000
