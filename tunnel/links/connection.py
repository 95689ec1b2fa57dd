"""What QUIC and TLS connections have in common: frames go in, and frames come out."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from tunnel.address import Address
from tunnel.events import Events
from tunnel.limits import MAX_HELLO
from tunnel.protocol.frames import Frame
from tunnel.protocol.liveness import Liveness
from tunnel.protocol.messages import Transport
from tunnel.protocol.reasons import ProtocolError

ALPN = "tunnel"
_faults = Events()  # for its bound on the log


def ignore(*_: object) -> None:
    pass


class Connection(ABC):
    """Whoever holds the connection sets its callbacks: a dial, then a handshake, then a link.

    No callback runs from inside `send` or `close`.
    """

    transport: Transport

    def __init__(self, remote: Address, now: float) -> None:
        self.remote = remote
        self.listener_key = b""  # on the dialling side, once secured
        self.number = 0  # the same at both ends of its link
        self.backlog = 0  # bytes that wait to be sent
        self.max_payload = MAX_HELLO
        self.authenticated = False
        self.closed = False
        self.liveness = Liveness(now)
        self.detach()

    def detach(self) -> None:
        self.on_secured: Callable[[Connection], None] = ignore
        self.on_frame: Callable[[Connection, Frame], None] = ignore
        self.on_part: Callable[[Connection], None] = ignore  # a frame has begun to arrive
        self.on_moved: Callable[[], None] = ignore  # the other end has a new address
        self.on_closed: Callable[[Connection, Exception], None] = ignore

    @abstractmethod
    def send(self, key: int, frame: Frame) -> None:
        """Frames with the same `key` stay in order, as long as they follow each other closely."""

    def close(self) -> None:
        """Send what can be sent at once, then let go."""
        if not self.closed:
            self.closed = True
            self.detach()
            self._let_go()

    def fail(self, error: Exception) -> None:
        if not isinstance(error, OSError | ProtocolError):
            # A fault of ours that a peer can set off must cost only that peer's connection.
            _faults.warn("internal_error", f"internal error: {error!r}", source=self.remote)
        on_closed = self.on_closed
        self.close()
        on_closed(self, error)

    @abstractmethod
    def _let_go(self) -> None: ...
