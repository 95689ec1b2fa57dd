"""One QUIC or TLS connection as the core knows it. The I/O layer holds its socket."""

from enum import IntEnum

from msgspec import Struct

from tunnel.address import Address
from tunnel.deadlines import Timed
from tunnel.limits import MAX_HELLO
from tunnel.link.bulk_datagrams import BulkDatagrams
from tunnel.link.datagrams import DatagramReceiver, DatagramSender
from tunnel.link.handshake import DialHandshake, ListenHandshake
from tunnel.link.liveness import Liveness
from tunnel.protocol.messages import Transport


class Stage(IntEnum):
    """A connection only ever moves down this list. `Endpoint` moves it."""

    DIALLING = 0
    CONNECTED = 1  # TCP is up, and TLS is not yet
    SECURED = 2  # the handshake's messages are under way
    WAITING = 3  # the dialler has proved its key, and gets a verdict or has had a refusal
    LINKED = 4
    CLOSED = 5


class DirectPort(Struct, eq=False):
    """The UDP and TCP port on which an agent meets one other agent."""

    incarnation: int  # the other agent's
    number: int = 0  # once it is open


class Connection(Timed):
    """Its deadline ends a handshake that takes too long."""

    def __init__(
        self, transport: Transport, remote: Address, now: float, port: DirectPort | None = None
    ) -> None:
        self.transport = transport
        self.stage = Stage.DIALLING
        self.target = remote  # as it was dialled, perhaps by name
        self.remote = remote
        self.port = port
        self.began_at = now
        self.small_segments = False  # for a path that silently drops TCP's usual ones
        self.handshake: DialHandshake | ListenHandshake | None = None
        self.incarnation = 0  # the other end's, once linked
        self.number = 0  # the same at both ends of its link
        self.max_payload = MAX_HELLO
        self.queue: list[tuple[int, bytes]] = []  # frames for its pipe, each with its key
        self.backlog = 0  # bytes that wait to be sent, there and in the pipe
        self.liveness = Liveness(now)
        self.bulk: BulkDatagrams | None = None  # once a fast flow has had no lane
        # Each exists once its receiving end has had cause to make a key.
        self.datagram_sender: DatagramSender | None = None
        self.datagram_receiver: DatagramReceiver | None = None

    @property
    def held(self) -> int:
        """Its backlog, and the bulk that is not confirmed yet."""
        return self.backlog + self.bulk.size if self.bulk else self.backlog

    @property
    def closed(self) -> bool:
        return self.stage is Stage.CLOSED

    @property
    def is_dialled(self) -> bool:
        return isinstance(self.handshake, DialHandshake)
