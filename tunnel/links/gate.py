"""The listening side of the handshake, and the bounds on what strangers may cost."""

from collections.abc import Callable

from tunnel.events import Events
from tunnel.identity import Identity
from tunnel.limits import (
    HANDSHAKE_TIMEOUT,
    MAX_HANDSHAKES,
    QUIC_HANDSHAKES_PER_SECOND,
    RETRY_ABOVE,
)
from tunnel.links.connection import Connection, ignore
from tunnel.links.timers import Scheduler, Timer
from tunnel.protocol.frames import Frame
from tunnel.protocol.handshake import VERSIONS, HandshakeError, check_hello
from tunnel.protocol.liveness import Liveness
from tunnel.protocol.messages import Challenge, Hello, Refusal, Welcome, from_frame, to_frame
from tunnel.protocol.reasons import ProtocolError

_BURST = 0.15  # seconds' worth of QUIC handshakes that may start at once


class Gate:
    """`on_hello` gets each dialler that proved its key, and answers by `welcome` or `refuse`."""

    def __init__(
        self,
        loop: Scheduler,
        events: Events,
        identity: Identity,
        incarnation: int,
        on_hello: Callable[[Connection, Hello], None],
    ) -> None:
        self.identity = identity
        self._loop = loop
        self._events = events
        self._incarnation = incarnation
        self._on_hello = on_hello
        self._waiting: dict[Connection, tuple[str, Timer]] = {}
        self._by_source: dict[str, dict[Connection, None]] = {}
        self._quic_free_at = loop.now

    def take(self, connection: Connection) -> None:
        if len(self._waiting) >= MAX_HANDSHAKES:
            self._limit("handshakes", f"over {MAX_HANDSHAKES} handshakes at once; dropping some")
            busiest = max(self._by_source.values(), key=len)
            self._dismiss(next(iter(busiest)))
        deadline = self._loop.call_later(HANDSHAKE_TIMEOUT, lambda: self._dismiss(connection))
        source = connection.remote.host
        self._waiting[connection] = (source, deadline)
        self._by_source.setdefault(source, {})[connection] = None
        key = self.identity.public  # the one in its certificate, whatever rotation follows
        challenge = Challenge(VERSIONS, self._loop.rng.randbytes(16), self.identity.endorsements)
        connection.on_secured = lambda _: self._challenge(connection, challenge, key)
        connection.on_closed = lambda *_: self._dismiss(connection)

    def welcome(self, connection: Connection) -> None:
        self._forget(connection)
        connection.authenticated = True
        connection.send(0, to_frame(Welcome(self._incarnation, connection.remote)))

    def observe(self, connection: Connection) -> None:
        """Tell the dialler its address, and nothing more; the deadline closes the connection."""
        connection.send(0, to_frame(Welcome(self._incarnation, connection.remote)))

    def refuse(self, connection: Connection, refusal: Refusal) -> None:
        connection.send(0, to_frame(refusal))

    def wants_proof_of_address(self) -> bool:
        busy = self._quic_free_at - self._loop.now > _BURST / 2
        if busy or len(self._waiting) >= RETRY_ABOVE:
            self._events.counts["quic_retry", ""] += 1
            return True
        return False

    def has_time_for_quic(self) -> bool:
        free_at = max(self._quic_free_at, self._loop.now)
        if free_at - self._loop.now > _BURST:
            self._limit("handshake_rate", "QUIC handshakes come too fast; some must try again")
            return False
        self._quic_free_at = free_at + 1 / QUIC_HANDSHAKES_PER_SECOND
        return True

    def close(self) -> None:
        for connection in list(self._waiting):
            self._dismiss(connection)

    def _challenge(self, connection: Connection, challenge: Challenge, key: bytes) -> None:
        asked_at = self._loop.now

        def on_frame(_: Connection, frame: Frame) -> None:
            connection.on_frame = ignore
            hello = from_frame(frame)
            if not isinstance(hello, Hello):
                raise ProtocolError("no Hello after the challenge")
            try:
                check_hello(challenge, key, hello)
            except HandshakeError as error:
                self._events.warn(
                    "link_refused",
                    f"refused a connection from {connection.remote}: {error}",
                    reason="handshake",
                    source=connection.remote,
                )
                self.refuse(connection, Refusal(str(error)))
                return
            connection.number = hello.number
            connection.liveness = Liveness(self._loop.now, self._loop.now - asked_at)
            self._on_hello(connection, hello)

        connection.on_frame = on_frame
        connection.send(0, to_frame(challenge))

    def _dismiss(self, connection: Connection) -> None:
        self._forget(connection)
        connection.close()

    def _forget(self, connection: Connection) -> None:
        source, deadline = self._waiting.pop(connection)
        deadline.cancel()
        deadline.callback = ignore
        del self._by_source[source][connection]
        if not self._by_source[source]:
            del self._by_source[source]

    def _limit(self, reason: str, message: str) -> None:
        self._events.warn("limit_reached", message, reason=reason)
