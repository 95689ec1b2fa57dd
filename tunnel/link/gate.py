"""The bounds on what strangers' handshakes may cost a listener."""

from tunnel.address import as_ip
from tunnel.events import Events
from tunnel.limits import (
    MAX_HANDSHAKES,
    MAX_QUIC_HANDSHAKES,
    QUIC_HANDSHAKES_PER_SECOND,
    RETRY_ABOVE,
    WASTED_TLS_PER_SECOND,
)
from tunnel.link.connection import Connection
from tunnel.link.room import Room
from tunnel.protocol.messages import Transport
from tunnel.rate import RateLimiter

_BURST = 18  # QUIC handshakes that may start at once; twice as many for modest sources
_FAIR_SHARE = 10  # of them in a second; a source that wants more yields to the others
_IPV6_NETWORK = 8  # bytes


def _site_of(host: str) -> str:
    """Whoever has one IPv6 address has its whole /64."""
    ip = as_ip(host) if ":" in host else None
    return ip.packed[:_IPV6_NETWORK].hex() if ip and ip.version == 6 else host


class Gate:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._rooms = {"tls": Room[Connection](MAX_HANDSHAKES), "quic": Room(MAX_QUIC_HANDSHAKES)}
        self._quic = RateLimiter(QUIC_HANDSHAKES_PER_SECOND, _BURST)
        self._quic_by_site = RateLimiter(_FAIR_SHARE, _FAIR_SHARE)
        self._wasted_tls = RateLimiter(WASTED_TLS_PER_SECOND, WASTED_TLS_PER_SECOND)

    def fit_into(self, descriptors: int) -> None:
        """Keep strangers from holding more descriptors than this."""
        self._rooms["tls"].size = min(MAX_HANDSHAKES, descriptors)

    def enter(self, connection: Connection, now: float) -> Connection | None:
        """The handshake that must be closed to make room, if any."""
        room = self._rooms[connection.transport]
        if oldest := room.must_give_way():
            text = f"over {room.size} handshakes at once on {connection.transport}; dropping some"
            self._events.warn("limit_reached", text, reason="handshakes")
            self.leave(oldest, now, wasted=True)
        room.enter(connection, _site_of(connection.remote.host))
        return oldest

    def leave(self, connection: Connection, now: float, *, wasted: bool) -> None:
        room = self._rooms[connection.transport]
        if wasted and connection.transport == "tls":
            self._wasted_tls.allow(now, room.sources[connection])
        room.leave(connection)

    def unfinished(self) -> list[Connection]:
        return [connection for room in self._rooms.values() for connection in room.sources]

    def wants_proof_of_address(self, now: float) -> bool:
        if self._quic.used(now) > _BURST / 2 or len(self._rooms["quic"].sources) >= RETRY_ABOVE:
            self._events.count("quic_retry")
            return True
        return False

    def has_time_for(self, transport: Transport, host: str, now: float) -> bool:
        site = _site_of(host)
        if transport == "tls":
            if not self._wasted_tls.delay(now, site):
                return True
            text = f"{host} leaves its TLS handshakes unfinished; dropping some"
        elif self._quic.used(now) <= _BURST * (1 + (not self._quic_by_site.delay(now, site))):
            self._quic.spend(now)
            self._quic_by_site.allow(now, site)
            return True
        else:
            text = "QUIC handshakes come too fast; some must try again"
        self._events.warn("limit_reached", text, reason="handshake_rate")
        return False
