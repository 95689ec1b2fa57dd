"""The rules for tokens that name no node: those for many machines, and those for a relay."""

import hmac

from msgspec import Struct
from msgspec.structs import replace

from tunnel.address import as_ip
from tunnel.config.nodes import check_hosts
from tunnel.errors import TunnelError, UsageError
from tunnel.protocol.directory import Node, Role
from tunnel.registry.ledger import Ledger
from tunnel.registry.limits import MAX_TOKENS
from tunnel.registry.nodes import check_key_is_free, spell_time, with_addresses
from tunnel.registry.ports import Pool
from tunnel.registry.records import NodeRecord, TokenRecord, TokenRole, hash_secret, token_id


class TokenTerms(Struct, frozen=True):
    role: TokenRole
    lifetime: float
    uses: int | None = None
    ephemeral: float = 0.0
    name: str = ""  # of a relay


def add(ledger: Ledger, terms: TokenTerms, secret: bytes, now: float) -> TokenRecord:
    digest, expires = hash_secret(secret), now + terms.lifetime
    record = TokenRecord(digest, terms.role, expires, terms.uses, 0, terms.ephemeral, terms.name)
    if record.ephemeral and record.role == "member":
        raise UsageError("a member is never ephemeral: etcd keeps its address; drop --ephemeral")
    for old in ledger.tokens():
        if not old.is_usable(now) or (old.name and old.name == record.name):
            ledger.remove_token(old.id)
    if len(ledger.tokens()) >= MAX_TOKENS:
        raise TunnelError(
            f"a registry may have {MAX_TOKENS} such tokens; end one with `tunnel tokens --revoke`"
        )
    ledger.put_token(record)
    return record


def revoke(ledger: Ledger, wanted: str) -> None:
    """Also ends a node's unused invite. The nodes that have joined stay."""
    for record in ledger.nodes.values():
        if record.invite and token_id(record.invite.secret_hash) == wanted:
            ledger.put(replace(record, invite=None))
            return
    if not ledger.token(wanted):
        raise TunnelError(f"there is no token {wanted}; `tunnel tokens` lists them")
    ledger.remove_token(wanted)


def find(ledger: Ledger, secret: bytes) -> TokenRecord | None:
    digest = hash_secret(secret)
    record = ledger.token(token_id(digest))
    return record if record and hmac.compare_digest(record.secret_hash, digest) else None


def spend(ledger: Ledger, record: TokenRecord, now: float) -> None:
    again = "get a new one with `tunnel invite`"
    if now >= record.expires:
        raise TunnelError(f"the token expired at {spell_time(record.expires)}; {again}")
    if not record.is_usable(now):
        raise TunnelError(f"the token was already used as often as it may be; {again}")
    ledger.put_token(replace(record, used=record.used + 1))


def join(ledger: Ledger, pool: Pool, record: TokenRecord, name: str, key: str, now: float) -> bool:
    """Says whether this made a node. The machine chose `name`, so it gets only a free one."""
    if record.role == "relay":
        raise TunnelError("this token is for a relay; pass it to `tunnel relay --join`")
    there = ledger.nodes.get(name)
    if there and there.node.key == key:
        if there.node.revoked:
            raise TunnelError(
                f"{name} was revoked; to bring it back, run "
                f"`tunnel invite {name} --role {there.node.role}`"
            )
        return False
    spend(ledger, record, now)
    if there:
        raise TunnelError(
            f"there is a node {name} already; pass another --name, or if this machine replaces "
            f"it, join with a token from `tunnel invite {name} --role {there.node.role}`"
        )
    check_key_is_free(ledger, name, key)
    node = Node(name, Role(record.role), key)
    try:
        if as_ip(name):  # it would take the connections that others aim at that address
            raise UsageError(f"{name} is an IP address")
        check_hosts(node, ledger.relay_addresses())
    except UsageError as error:
        raise TunnelError(f"pass --name to the agent: {error}") from error
    ledger.put(NodeRecord(with_addresses(ledger, pool, node), ephemeral=record.ephemeral))
    return True
