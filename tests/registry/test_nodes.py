import pytest

from tests.registry.sites import enrol, invite, key_of, ports
from tunnel.errors import TunnelError, UsageError
from tunnel.protocol.directory import Role
from tunnel.registry import ledger
from tunnel.registry.nodes import Traits


@pytest.fixture
async def registry(site):
    async with site.open() as registry:
        yield registry


async def refusal(registry, name, machine, secret):
    before = registry.directory
    with pytest.raises(TunnelError) as refused:
        await registry.join(name, key_of(machine), secret)
    assert registry.directory == before
    return str(refused.value)


async def test_the_same_key_may_repeat_its_join_but_another_may_not(registry):
    token = await enrol(registry, "a")
    await registry.join("a", key_of("a"), token.secret)
    assert "already used" in await refusal(registry, "a", "thief", token.secret)


async def test_an_expired_token_says_when_it_expired(registry):
    token = await invite(registry, "a", lifetime=-1)
    assert "expired at 20" in await refusal(registry, "a", "a", token.secret)


async def test_a_revocation_ends_the_key_and_an_unused_token(registry):
    await enrol(registry, "a")
    token = await invite(registry, "a")
    await registry.revoke("a")
    assert "revoked" in await refusal(registry, "a", "a", b"")
    assert "revoked" in await refusal(registry, "a", "rebuilt", token.secret)


async def test_a_stranger_cannot_tell_which_names_exist(registry):
    await enrol(registry, "joined")
    await enrol(registry, "revoked")
    await registry.revoke("revoked")
    await invite(registry, "expired", lifetime=-1)
    await invite(registry, "invited")
    for secret in (b"", b"guess"):
        names = [*registry.directory.nodes, "nobody"]
        assert len({await refusal(registry, name, "stranger", secret) for name in names}) == 1


async def test_a_token_opens_only_its_own_name_and_only_until_the_next_invite(registry):
    first = await invite(registry, "a")
    await invite(registry, "b")
    assert "does not know" in await refusal(registry, "b", "a", first.secret)
    await invite(registry, "a")
    assert "a newer one replaced it" in await refusal(registry, "a", "a", first.secret)


async def test_one_key_belongs_to_one_name(registry):
    await enrol(registry, "a")
    token = await invite(registry, "b")
    assert "belongs to node a" in await refusal(registry, "b", "a", token.secret)
    await registry.join("b", key_of("b"), token.secret)


async def test_a_rebuilt_node_takes_over_its_addresses_when_it_joins(registry):
    await enrol(registry, "a", node_ips=("10.0.0.1",))
    before = registry.directory.nodes["a"]
    token = await invite(registry, "a")
    assert registry.directory.nodes["a"] == before
    await registry.join("a", key_of("rebuilt"), token.secret)
    after = registry.directory.nodes["a"]
    assert (after.key, after.services) == (key_of("rebuilt"), before.services)
    assert after.node_ips == ("10.0.0.1",)
    assert "replaced" in await refusal(registry, "a", "a", b"")


async def test_inviting_a_revoked_name_does_not_let_its_old_key_back_in(registry):
    old = await enrol(registry, "a")
    await registry.revoke("a")
    new = await invite(registry, "a")
    assert registry.directory.nodes["a"].key is None
    assert "does not know" in await refusal(registry, "a", "a", old.secret)
    await registry.join("a", key_of("a"), new.secret)


async def test_an_invite_cannot_promote_the_machine_that_it_replaces(registry):
    await enrol(registry, "a", Role.WORKER)
    with pytest.raises(UsageError, match="tunnel node a --role member"):
        await invite(registry, "a", Role.MEMBER)
    await registry.update("a", Traits(Role.MEMBER))
    assert ports(registry, "a") == {"kubelet": 20000, "etcd-peer": 20001, "etcd-client": 20002}


@pytest.mark.parametrize(
    ("name", "traits", "message"),
    [
        ("b", {"node_ips": ("10.0.0.1",)}, "belongs to node a"),
        ("b", {"node_ips": ("::ffff:10.0.0.1",)}, "belongs to node a"),
        ("b", {"node_ips": ("2001:DB8:0::1",)}, "belongs to node a"),
        ("b", {"address": "10.0.0.1"}, "belongs to node a"),
        ("b", {"node_ips": ("203.0.113.9",)}, "belongs to node a"),
        ("10.0.0.1", {}, "belongs to node a"),
        ("b", {"node_ips": ("10.0.0.2",)}, "belongs to node 10.0.0.2"),
        ("b", {"address": "203.0.113.1"}, "a relay's"),
        ("203.0.113.1", {}, "a relay's"),
        ("b", {"node_ips": ("127.0.0.1",)}, "cannot stand for one node"),
        ("b", {"address": "0.0.0.0"}, "not the IP address of one host"),
        ("localhost", {}, "cannot stand for one node"),
        ("b", {"node_ips": ("etcd.test",)}, "not the IP address of one host"),
        ("b", {"node_ips": tuple(f"10.1.0.{n}" for n in range(17))}, "may have 16"),
        ("b\n", {}, "not a node name"),
    ],
)
async def test_no_node_gets_a_name_or_address_that_stands_for_another(
    registry, name, traits, message
):
    await enrol(registry, "a", node_ips=("10.0.0.1", "2001:db8::1"), address="203.0.113.9")
    await registry.revoke("a")
    await invite(registry, "10.0.0.2")
    before = registry.directory
    with pytest.raises(UsageError, match=message):
        await invite(registry, name, **traits)
    assert registry.directory == before


async def test_addresses_pass_to_another_node_only_after_a_release(registry):
    await enrol(registry, "a", node_ips=("10.0.0.1",))
    held = ports(registry, "a")
    with pytest.raises(TunnelError, match="tunnel revoke a"):
        await registry.release("a")
    await registry.revoke("a")
    await invite(registry, "b")
    assert not set(ports(registry, "b").values()) & set(held.values())
    await registry.release("a")
    await invite(registry, "c", node_ips=("10.0.0.1",))
    assert ports(registry, "c") == held


async def test_a_full_registry_refuses_new_names_only(registry, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_NODES", 1)
    await invite(registry, "a")
    await invite(registry, "a")
    with pytest.raises(TunnelError, match="limit of 1 nodes"):
        await invite(registry, "b")
