"""What a registry stores. A record is the same JSON in every store."""

import hashlib
from typing import Literal

from msgspec import Struct

from tunnel.address import Address
from tunnel.protocol.directory import Node
from tunnel.protocol.ranges import Ranges

TokenRole = Literal["member", "worker", "client", "relay"]


class Invite(Struct, frozen=True):
    secret_hash: bytes
    expires: float  # seconds since the epoch
    used: bool = False


class NodeRecord(Struct, frozen=True, omit_defaults=True, tag="node"):
    node: Node
    invite: Invite | None = None
    declared: bool = False  # it came from a relay's YAML
    ephemeral: float = 0.0  # it is released once no relay has seen it for this many seconds
    missing: bool = False  # a relay has not seen it for half of that; any that has clears this

    @property
    def unused_invite(self) -> Invite | None:
        return None if self.node.revoked or not self.invite or self.invite.used else self.invite


class RelayRecord(Struct, frozen=True, omit_defaults=True, tag="relay"):
    address: Address
    founded: int  # when the registry began, which tells it from one begun anew in its place
    keys: tuple[str, ...]  # the fingerprints of its retired keys, then of its present one
    peers: tuple[Address, ...] = ()  # the relays that its YAML lists
    declares: tuple[str, ...] = ()  # the nodes that its YAML lists
    digest: str = ""  # of those nodes, to tell an edit from a restart
    name: str = ""  # from its invite, if it had one


class WriterRecord(Struct, frozen=True, tag="writer"):
    """The relay that takes changes, in a registry that has had a follower."""

    address: Address
    epoch: int  # rises with each promotion
    since: int  # the revision that the epoch began at, which decides between two at once

    @property
    def rank(self) -> tuple[int, int, Address]:
        return self.epoch, self.since, self.address


class NetworkRecord(Struct, frozen=True, tag="network"):
    ranges: Ranges = Ranges()
    freed: tuple[int, ...] = ()  # the numbers of released nodes, oldest first


class TokenRecord(Struct, frozen=True, omit_defaults=True, tag="token"):
    """A token that is tied to no node."""

    secret_hash: bytes
    role: TokenRole
    expires: float
    uses: int | None = None  # None for any number
    used: int = 0
    ephemeral: float = 0.0  # for the nodes that join with it
    name: str = ""  # of the relay that it is for

    @property
    def id(self) -> str:
        return token_id(self.secret_hash)

    def is_usable(self, now: float) -> bool:
        return now < self.expires and (self.uses is None or self.used < self.uses)


Record = NodeRecord | RelayRecord | NetworkRecord | TokenRecord | WriterRecord


def hash_secret(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def token_id(secret_hash: bytes) -> str:
    return secret_hash[:6].hex()
