"""What the switch can say about nodes and relays, for `status` and the metrics."""

from typing import Literal

from msgspec import Struct

from tunnel.address import Address
from tunnel.protocol.messages import Transport


class NodeState(Struct, frozen=True):
    online: bool = False
    transport: Transport | None = None
    path: Literal["relay", "direct"] = "relay"
    rtt_ms: float | None = None
    flows: int = 0  # that end in this process
    bytes_sent: int = 0  # to the node, since it started; on a relay, forwarded bytes too
    bytes_received: int = 0
    lanes: int = 0
    source: str | None = None  # the address that its link comes from


class RelayState(Struct, frozen=True):
    address: Address
    online: bool = False
    transport: Transport | None = None
    rtt_ms: float | None = None
    lanes: int = 0
    error: str | None = None


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 2)
