"""Tokens for many machines, and the ephemeral nodes that they can make."""

import pytest
import trio

from tests.registry.sites import enrol, invite, key_of, ports
from tunnel.errors import TunnelError, UsageError
from tunnel.protocol.directory import Role
from tunnel.registry.nodes import Traits
from tunnel.registry.reusable import TokenTerms


@pytest.fixture
async def registry(site):
    async with site.open() as registry:
        yield registry


async def reusable(registry, role="worker", lifetime=3600, **terms):
    token, _ = await registry.add_token(TokenTerms(role, lifetime, **terms))
    return token.secret


async def refusal(registry, name, secret, machine=None):
    before = registry.ledger.export()
    with pytest.raises(TunnelError) as foreseen:
        registry.check_token(name, key_of(machine or name), secret)
    with pytest.raises(TunnelError) as refused:
        await registry.join(name, key_of(machine or name), secret)
    assert (registry.ledger.export(), str(foreseen.value)) == (before, str(refused.value))
    return str(refused.value)


async def pass_time(clock, seconds, *registries):
    for _ in range(seconds):
        clock.jump(1)
        await trio.testing.wait_all_tasks_blocked()
        for registry in registries:
            await registry.refresh()


async def test_two_hundred_joins_at_once_take_exactly_the_tokens_uses(each_site):
    refusals = []

    async def join(name):
        try:
            await registry.join(name, key_of(name), secret)
        except TunnelError as error:
            refusals.append(str(error))

    async with each_site.open() as registry:
        secret = await reusable(registry, uses=200)
        async with trio.open_nursery() as nursery:
            for number in range(203):
                nursery.start_soon(join, f"w{number}")
        nodes = registry.directory.nodes.values()
        assert len({n.number for n in nodes}) == len({n.services[0].port for n in nodes}) == 200
        assert {node.role for node in nodes} == {Role.WORKER}
        assert len(refusals) == 3 and "already used" in refusals[0]


async def test_a_repeated_join_and_a_trial_spend_nothing(registry):
    secret = await reusable(registry, uses=2)
    registry.check_token("x", key_of("x"), secret)
    for name in "aabab":
        await registry.join(name, key_of(name), secret)
    assert list(registry.directory.nodes) == ["a", "b"]


@pytest.mark.parametrize("name", ["joined", "invited", "revoked"])
async def test_a_machine_cannot_take_the_name_of_another_node(registry, name):
    await invite(registry, "invited")
    for each in ("joined", "revoked"):
        await enrol(registry, each)
    await registry.revoke("revoked")
    why = await refusal(registry, name, await reusable(registry), "other")
    assert "another --name" in why and f"`tunnel invite {name} --role member`" in why


async def test_a_machine_cannot_take_an_address_or_a_second_name_or_undo_a_revocation(registry):
    secret = await reusable(registry)
    for name in ("10.0.0.1", "localhost"):
        assert "pass --name" in await refusal(registry, name, secret)
    await registry.join("a", key_of("a"), secret)
    assert "belongs to node a" in await refusal(registry, "b", secret, "a")
    await registry.revoke("a")
    why = await refusal(registry, "a", secret)
    assert "revoked" in why and "`tunnel invite a --role worker`" in why


async def test_a_token_ends_with_its_time_or_its_revocation(registry):
    assert "expired at 20" in await refusal(registry, "a", await reusable(registry, lifetime=-1))
    secret = await reusable(registry)
    await registry.join("a", key_of("a"), secret)
    [token] = registry.ledger.tokens()
    await registry.revoke_token(token.id)
    assert "it was revoked" in await refusal(registry, "b", secret)
    await registry.join("a", key_of("a"), secret)


async def test_a_member_is_never_ephemeral(registry, mock_clock):
    with pytest.raises(UsageError, match="never ephemeral"):
        await reusable(registry, "member", ephemeral=10)
    await registry.join("a", key_of("a"), await reusable(registry, ephemeral=10))
    await registry.update("a", Traits(Role.MEMBER))
    registry.is_online = lambda name: name != "a"
    await enrol(registry, "b")
    await pass_time(mock_clock, 20, registry)
    assert "a" in registry.directory.nodes


async def test_an_ephemeral_node_is_released_after_its_time_offline(registry, mock_clock):
    secret, online = await reusable(registry, ephemeral=20), {"stays", "goes"}
    registry.is_online = online.__contains__
    for name in ("goes", "stays", "revoked"):
        await registry.join(name, key_of(name), secret)
    await registry.revoke("revoked")
    for _ in range(2):  # coming back in time starts the count anew
        online.add("goes")
        await pass_time(mock_clock, 2, registry)
        online.remove("goes")
        await pass_time(mock_clock, 19, registry)
        assert "goes" in registry.directory.nodes
    await pass_time(mock_clock, 6, registry)
    assert list(registry.directory.nodes) == ["revoked", "stays"]
    await registry.join("goes", key_of("goes"), secret)
    assert ports(registry, "goes") == {"kubelet": 20000}


async def test_a_relay_that_reaches_no_member_releases_nobody(registry, mock_clock):
    await enrol(registry, "member")
    await registry.join("a", key_of("a"), await reusable(registry, ephemeral=10))
    await pass_time(mock_clock, 30, registry)
    assert "a" in registry.directory.nodes
    registry.is_online = lambda name: name == "member"
    await pass_time(mock_clock, 15, registry)
    assert "a" not in registry.directory.nodes


@pytest.mark.lab
async def test_an_ephemeral_node_stays_while_another_relay_sees_it(shared, mock_clock):
    async with shared.open(1) as one, shared.open(2) as two:
        secret = await reusable(one, ephemeral=10)
        for name in ("seen", "gone"):
            await one.join(name, key_of(name), secret)
        two.is_online = lambda name: name == "seen"
        await pass_time(mock_clock, 30, one, two)
        assert list(one.directory.nodes) == ["seen"]
