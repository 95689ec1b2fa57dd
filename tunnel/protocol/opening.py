"""What an opener puts before the payload of each frame, until the exit answers."""

from typing import Annotated

import msgspec

from tunnel.protocol.reasons import ProtocolError

Text = Annotated[str, msgspec.Meta(max_length=300)]
HEALTH_CHECK = "health check"  # the source of flows that come every second, and are not logged


class Opening(msgspec.Struct, frozen=True, array_like=True):
    service: Text
    source: Text  # where the user's connection came from, for the exit's log
    guarded: bool  # the user may be a stranger

    def encode(self) -> bytes:
        body = msgspec.msgpack.encode(self)
        return len(body).to_bytes(2) + body


_decode = msgspec.msgpack.Decoder(Opening).decode


def split_opening(payload: bytes) -> tuple[Opening, bytes]:
    end = 2 + int.from_bytes(payload[:2])
    try:
        return _decode(payload[2:end]), payload[end:]
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProtocolError(f"a malformed opening: {error}") from error
