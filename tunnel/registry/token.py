"""The invite token: all that an agent needs to join, as one word."""

import base64
import re
import zlib
from typing import Annotated

import msgspec

from tunnel.address import Address, parse_address
from tunnel.errors import UsageError
from tunnel.limits import MAX_RELAYS
from tunnel.protocol.directory import Name
from tunnel.registry.limits import MAX_TOKEN_CHARACTERS

_PREFIX = "tunnel1"
_CHECKSUM_BYTES = 4
# What terminals, mail and chat put around a pasted word, or into one that they wrap.
_NOISE = re.compile("[\\s\"'`\u2018\u2019\u201c\u201d\u200b\ufeff]")


class Token(msgspec.Struct, frozen=True):
    name: str
    relays: tuple[Address, ...]
    pin: str
    secret: bytes

    def __repr__(self) -> str:
        return f"<token for {self.name}>"


class _Packed(msgspec.Struct, array_like=True):
    name: Name
    relays: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_RELAYS)]
    pin: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    secret: bytes


def encode(token: Token) -> str:
    """Letters and digits only, so it needs no quoting and a double click selects it."""
    pin = bytes.fromhex(token.pin.removeprefix("sha256:"))
    packed = _Packed(token.name, [str(relay) for relay in token.relays], pin, token.secret)
    return _spell(msgspec.msgpack.encode(packed))


def decode(text: str) -> Token:
    """No message repeats `text`: even a damaged token holds most of a secret."""
    word = _NOISE.sub("", text).lower() if len(text) <= MAX_TOKEN_CHARACTERS else ""
    if not word.startswith(_PREFIX):
        if re.match(r"tunnel\d", word):
            raise UsageError("the token is mistyped, or a newer tunnel made it; upgrade this one")
        raise UsageError(
            f"the token is mistyped or is not a token: it must start with {_PREFIX}; "
            "copy all that `tunnel invite` printed"
        )
    letters = word.removeprefix(_PREFIX)
    try:
        body = base64.b32decode(letters + "=" * (-len(letters) % 8), casefold=True)
        body = body[:-_CHECKSUM_BYTES]
        if _spell(body) != word:
            raise ValueError("wrong checksum")
        packed = msgspec.msgpack.decode(body, type=_Packed)
        relays = tuple(map(parse_address, packed.relays))
    except (ValueError, msgspec.DecodeError, UsageError):
        raise UsageError(
            "the token is mistyped or cut short; copy all that `tunnel invite` printed"
        ) from None
    return Token(packed.name, relays, "sha256:" + packed.pin.hex(), packed.secret)


def _spell(body: bytes) -> str:
    checked = body + zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")
    return _PREFIX + base64.b32encode(checked).decode().rstrip("=").lower()
