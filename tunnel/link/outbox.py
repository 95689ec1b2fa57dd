"""All that the core wants done: frames to send, actions to take, and when to be called again."""

import itertools

from msgspec import Struct

from tunnel.deadlines import Deadlines, Timed
from tunnel.link.connection import Connection, Stage
from tunnel.link.datagrams import UNORDERED
from tunnel.protocol.flow_end import FlowEnd
from tunnel.protocol.frames import Frame


class Action(Struct, frozen=True):
    """The driver passes each to the handler that was registered for its type."""


class Dial(Action, frozen=True):
    """Answered by `Endpoint.on_secured` or `Endpoint.on_closed`."""

    connection: Connection


class Close(Action, frozen=True):
    """Send what can be sent at once, then let go."""

    connection: Connection


class LateFrames(Timed):
    """At its deadline, call `Link.flush_late` of the link to that incarnation."""

    def __init__(self, incarnation: int) -> None:
        self.incarnation = incarnation
        self.frames: list[Frame] = []


class Outbox(Deadlines[Timed]):
    def __init__(self) -> None:
        super().__init__()
        self.connections: list[Connection] = []  # with frames in their queues
        self.flows: list[FlowEnd] = []  # with news for their sockets
        self.actions: list[Action] = []
        # For flows, messages and keys. One end may forget the other and meet it again unnoticed,
        # so their numbers must rise for as long as the process lives.
        self.serials = itertools.count(1)

    def send(self, connection: Connection, key: int, frame: Frame) -> None:
        """Frames with the same `key` stay in order, as long as they follow each other closely."""
        data = frame.encode()
        if not connection.queue:
            self.connections.append(connection)
        connection.queue.append((key, data))
        connection.backlog += len(data)
        if key != UNORDERED:
            connection.liveness.bytes_sent += len(data)

    def send_bulk(self, connection: Connection, now: float) -> None:
        """As much as its window allows."""
        while connection.bulk and (taken := connection.bulk.take_next(now)):
            self.send(connection, *taken)

    def close(self, connection: Connection) -> None:
        if not connection.closed:
            connection.stage = Stage.CLOSED
            self.actions.append(Close(connection))
