"""Relays that follow another's registry, and their promotion."""

import shutil
from contextlib import asynccontextmanager

import pytest
import trio

from tests.registry.sites import enrol, invite, key_of, until
from tests.registry.test_reusable import pass_time
from tunnel.errors import TunnelError, UsageError
from tunnel.identity import Identity
from tunnel.protocol.directory import Node, Role
from tunnel.registry import requests, token
from tunnel.registry.records import WriterRecord
from tunnel.registry.reusable import TokenTerms
from tunnel.registry.sqlite import FILE_NAME, SqliteStore
from tunnel.registry.store import StoreUnavailable
from tunnel.registry.transfer import back_up, restore


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    for name in ("replication.RETRY_SECONDS", "replication.LONG_POLL_SECONDS"):
        monkeypatch.setattr(f"tunnel.registry.{name}", 0.02)
    monkeypatch.setattr("tunnel.registry.registry.JOIN_WAIT_SECONDS", 0.2)


async def relay_token(registry, name="second", lifetime=3600):
    made, _ = await registry.add_token(TokenTerms("relay", lifetime, 1, name=name))
    return token.encode(made)


def follower(site, number=2, join=None, **settings):
    return site.open(number, key=site.folder / f"key{number}", join=join, **settings)


@asynccontextmanager
async def pair(site, **settings):
    async with site.open(1, **settings) as one, follower(site, 2, await relay_token(one)) as two:
        yield one, two


async def in_step(one, *others):
    await until(lambda: all(other.directory == one.directory for other in others))


async def test_a_follower_gets_the_key_and_every_change_and_takes_none(site):
    async with pair(site) as (one, two):
        assert two.own.keys == one.own.keys and len(one.directory.relays) == 2
        for name in "ab":
            await enrol(one, name)
        await one.revoke("b")
        await in_step(one, two)
        await one.release("b")
        await in_step(one, two)
        assert two.ledger.export() == one.ledger.export()
        with pytest.raises(TunnelError, match=r"follows 203\.0\.113\.1:4433.*--promote"):
            await two.revoke("a")
        last = one.directory
    async with follower(site) as two:
        assert two.directory == last
        await until(lambda: two.store_error)
        assert "cannot follow the relay 203.0.113.1" in two.store_error


async def disk_full(*_arguments, **_options):
    raise StoreUnavailable("the disk is full")


async def test_a_copy_that_missed_a_write_is_whole_after_the_next(site, monkeypatch):
    async with pair(site) as (one, two):
        await invite(one, "a")
        await in_step(one, two)
        with monkeypatch.context() as patch:
            patch.setattr(SqliteStore, "overwrite", disk_full)
            await invite(one, "b")
            await one.release("a")
            await until(lambda: "the disk is full" in site.warnings())
            await in_step(one, two)
        await invite(one, "c")
        await in_step(one, two)
        await two.refresh()  # waits for the write to its copy
    async with follower(site) as two:
        assert list(two.directory.nodes) == ["b", "c"]


@pytest.mark.parametrize("is_older", [False, True])
async def test_a_copy_that_was_removed_or_replaced_is_whole_after_the_next_write(site, is_older):
    async with pair(site) as (one, two):
        path = site.settings(2).state / FILE_NAME
        older = path.read_bytes()
        for name in "ab":
            if name == "b":
                path.write_bytes(older) if is_older else path.unlink()
            await invite(one, name)
            await in_step(one, two)
            await two.refresh()  # waits for the write to its copy
    async with follower(site) as two:
        assert list(two.directory.nodes) == ["a", "b"]


async def test_a_rotation_is_registered_once_the_store_is_back(site, monkeypatch):
    monkeypatch.setattr("tunnel.registry.registry.RETRY_SECONDS", 0.02)
    async with site.open() as one:
        with monkeypatch.context() as patch:
            patch.setattr(SqliteStore, "commit", disk_full)
            one.set_identity(new := one.replication.identity.successor())
            await until(lambda: one.store_error)
        await until(lambda: one.ledger.relays[str(one.own.address)].keys[-1] == new.fingerprint)


async def test_a_join_at_a_follower_waits_for_the_writers(site):
    async with pair(site) as (one, two):
        secret = (await invite(one, "a")).secret
        with pytest.raises(TunnelError, match="only its writer") as refused:
            await two.join("a", key_of("a"), secret)
        assert refused.value.retry
        async with trio.open_nursery() as nursery:
            for registry in (two, one):
                nursery.start_soon(registry.join, "a", key_of("a"), secret)


async def test_a_relays_token_works_once_in_its_time_and_for_no_agent(site):
    async with site.open(1) as one:
        replaced, text = await relay_token(one), await relay_token(one)
        with pytest.raises(TunnelError, match="is for a relay"):
            await one.join("a", key_of("a"), token.decode(text).secret)
        with pytest.raises(TunnelError, match="its own --public"):
            async with follower(site, 2, text, public="203.0.113.1"):
                pass
        expired = await relay_token(one, "late", -1)
        for _ in range(2):  # its unit file keeps the --join
            async with follower(site, 2, text):
                pass
        workers, _ = await one.add_token(TokenTerms("worker", 3600))
        forged = token.Token("x", workers.relays, workers.pin, workers.secret, "relay")
        for bad in (text, replaced, expired, token.encode(forged), token.encode(workers)):
            with pytest.raises(TunnelError, match="token"):
                async with follower(site, 3, bad):
                    pass
            assert not (site.folder / "key3").exists()


async def test_joining_never_replaces_another_relays_key_or_registry(site):
    async with follower(site, 2) as lone:
        key = lone.own.keys
    async with site.open(1) as one:
        with pytest.raises(UsageError, match="not the key of the relay that made this token"):
            async with follower(site, 2, await relay_token(one)):
                pass
        assert (Identity.load(site.folder / "key2").fingerprint,) == key
        with pytest.raises(UsageError, match="holds a registry of its own"):
            async with site.open(2, join=await relay_token(one)):
                pass


async def test_nobody_without_the_key_reads_the_registry_or_claims_an_epoch(site):
    async with pair(site) as (one, two):
        claim = WriterRecord(two.own.address, 9, 0)
        sync = requests.Sync(two.own.address, one.ledger.founded, claim, 0, False)
        for body in (requests.encode(sync), b"\xc1", b""):
            with pytest.raises(TunnelError):
                await one.answer(key_of("stranger"), body)
        assert not one.replication.follows


async def test_an_old_writer_steps_down_before_it_takes_a_change(site):
    async with pair(site) as (one, two):
        await enrol(one, "a")
        await in_step(one, two)
    async with follower(site) as two:
        await two.replication.promote()
        await two.revoke("a")
        async with site.open(1) as one:
            with pytest.raises(TunnelError, match=r"follows 203\.0\.113\.2"):
                await invite(one, "b")
            await in_step(two, one)
    async with site.open(1) as one:
        assert one.replication.follows and one.directory.nodes["a"].revoked


async def test_a_promotion_outranks_a_writer_that_was_cut_off_whatever_the_clock(site, monkeypatch):
    async with pair(site) as (one, two), follower(site, 3, await relay_token(one, "c")) as three:
        await enrol(one, "a")
        await in_step(one, two, three)
        site.cut_off = {two.own.address}
        monkeypatch.setattr("tunnel.registry.followers.fresh_revision", lambda: 0)
        await two.replication.promote()
        await one.revoke("a")
        await one.declare([Node("d", Role.WORKER, key_of("d"))], ())
        await in_step(one, three)
        assert two.directory.version > one.directory.version
        site.cut_off = set()
        await in_step(two, one, three)
        await until(lambda: "revocation of a; revoke again" in site.warnings())
        await one.replication.promote()
        assert two.replication.follows.epoch == three.replication.follows.epoch == 3
        await one.revoke("a")
        await in_step(one, two, three)


async def test_two_followers_promoted_at_once_settle_on_one(site):
    async with pair(site) as (one, two), follower(site, 3, await relay_token(one, "c")) as three:
        await in_step(one, two, three)
        site.cut_off = {two.own.address, three.own.address}
        for each in (two, three):
            await each.replication.promote()
        site.cut_off = set()
        await in_step(three, one, two)
        assert [bool(each.replication.follows) for each in (one, two, three)] == [True, True, False]


async def test_a_follower_takes_a_restored_backup_but_not_a_rollback_or_a_new_registry(site):
    settings, old = site.settings(1), site.folder / "old.db"
    file = settings.state / "registry.db"
    async with site.open(1) as one:
        await enrol(one, "a")
        backup = back_up(one.ledger, settings.key)
    async with pair(site) as (one, two):
        shutil.copy(file, old)
        await one.revoke("a")
        await in_step(one, two)
    async with follower(site) as two:
        for slip, cause in ((lambda: shutil.copy(old, file), "has lost"), (file.unlink, "another")):
            slip()
            async with site.open(1):
                await until(lambda cause=cause: cause in (two.store_error or ""))
            assert two.directory.nodes["a"].revoked
        await restore(backup, settings.state, settings.key, force=True)
        async with site.open(1) as one:
            await until(lambda: len(one.directory.relays) == 2)
            await in_step(one, two)
            assert not two.directory.nodes["a"].revoked and not two.store_error


async def test_followers_find_a_writer_that_moved(site):
    nodes = (Node("d", Role.WORKER, key_of("d")),)
    async with pair(site, nodes=nodes):
        pass
    async with follower(site) as two, site.open(1, public="relay.test", nodes=nodes) as one:
        await in_step(one, two)
        assert {relay.host for relay in two.directory.relays} == {"relay.test", "203.0.113.2"}
        assert not two.directory.nodes["d"].revoked


async def test_a_retired_key_counts_until_the_follower_has_rotated(site):
    async with pair(site) as (one, two):
        old = two.replication.identity
        one.set_identity(new := old.successor())
        await enrol(one, "a")
        await in_step(one, two)
        with pytest.raises(TunnelError, match="does not know this token"):  # it has the new key
            await one.answer(old.fingerprint, requests.encode(requests.Enrol(two.own.address, b"")))
        two.set_identity(new)
        await until(lambda: {r.keys[-1] for r in two.ledger.relays.values()} == {new.fingerprint})
        sync = requests.Sync(two.own.address, one.ledger.founded, one.ledger.writer, 0, False)
        with pytest.raises(TunnelError, match="not this relay's key"):
            await one.answer(old.fingerprint, requests.encode(sync))


async def test_an_ephemeral_node_stays_while_a_follower_sees_it(site, mock_clock):
    async with pair(site) as (one, two):
        made, _ = await one.add_token(TokenTerms("worker", 3600, ephemeral=16))
        seen = [letter * 250 for letter in "abc"]
        for name in (*seen, "gone"):
            await one.join(name, key_of(name), made.secret)
        two.is_online = seen.__contains__
        await pass_time(mock_clock, 40, one, two)
        assert list(one.directory.nodes) == seen
