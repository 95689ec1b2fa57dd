"""Control messages: the handshake, and what the two ends of a link tell each other."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from tunnel.address import Address
from tunnel.errors import UsageError
from tunnel.identity import Endorsement
from tunnel.protocol.directory import Directory, Name, Port
from tunnel.protocol.frames import CONTROL, Frame
from tunnel.protocol.reasons import ProtocolError

Transport = Literal["quic", "tls"]
Text = Annotated[str, Meta(max_length=2000)]
Nonce = Annotated[bytes, Meta(min_length=16, max_length=16)]
Whole = Annotated[int, Meta(ge=0)]


class Challenge(Struct, frozen=True):
    versions: tuple[int, ...]
    nonce: Nonce
    endorsements: tuple[Endorsement, ...] = ()


class Hello(Struct, frozen=True):
    version: int
    name: Name
    key: bytes
    seed: Nonce  # with the key, gives the process's incarnation
    number: Whole  # names this connection within its link
    secret: bytes = b""  # an invite's, until the node has joined
    observe: bool = False  # only asks how its address looks from here, and joins no link
    signature: bytes = b""


class Welcome(Struct, frozen=True):
    incarnation: Whole
    observed: Address


class Refusal(Struct, frozen=True):
    """Turns a Hello away, or ends a link."""

    text: Text
    final: bool = False  # trying again cannot help


class Drop(Struct, frozen=True):
    """The sender has given up on one connection of this link."""

    number: Whole


class Offer(Struct, frozen=True):
    services: dict[Name, Port]


class Sighting(Struct, frozen=True, array_like=True):
    """A node as one relay sees it. Incarnation 0 means that it has no link there."""

    name: Name
    incarnation: Whole = 0
    reachable: bool = False
    transport: Transport = "quic"
    lanes: bool = False
    rtt: Annotated[float, Meta(ge=0, le=3600)] = 0.0


class Presence(Struct, frozen=True):
    sightings: tuple[Sighting, ...]
    complete: bool = False


class Draining(Struct, frozen=True):
    """The relay is about to stop; flows that have another way should take it."""


class Clash(Struct, frozen=True):
    """Another process tried to come online with this agent's key."""

    source: Text


class Shun(Struct, frozen=True):
    """Forward nothing from this incarnation to the sender for a while."""

    incarnation: Whole


class Candidates(Struct, frozen=True):
    """Where the sending agent may be reached directly."""

    addresses: Annotated[tuple[Address, ...], Meta(max_length=8)]
    reply: bool = False


class Gauge(Struct, frozen=True):
    """Times a direct link: one with padding is answered by one without."""

    padding: bytes


Message = (
    Challenge
    | Hello
    | Welcome
    | Refusal
    | Drop
    | Offer
    | Directory
    | Presence
    | Draining
    | Clash
    | Shun
    | Candidates
    | Gauge
)
# A message's place here is its number on the wire, so new ones go at the end.
_TYPES: tuple[type[Message], ...] = Message.__args__


def to_frame(message: Message) -> Frame:
    return Frame(CONTROL, _TYPES.index(type(message)), payload=msgspec.msgpack.encode(message))


def from_frame(frame: Frame) -> Message | None:
    """The message in a CONTROL frame; None for one that a later release added."""
    if frame.kind != CONTROL:
        raise ProtocolError(f"a frame of kind {frame.kind} where a message was due")
    if frame.flags >= len(_TYPES):
        return None
    try:
        message: Message = msgspec.msgpack.decode(frame.payload, type=_TYPES[frame.flags])
        if isinstance(message, Directory):
            message.check()
    except (msgspec.DecodeError, UnicodeError, RecursionError, UsageError) as error:
        kind = _TYPES[frame.flags].__name__
        raise ProtocolError(f"a malformed {kind}: {str(error)[:400]}") from error
    return message
