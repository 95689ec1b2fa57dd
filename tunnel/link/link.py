"""A link: all the connections to one other process, used and watched as one."""

from enum import Enum, Flag, auto
from math import inf
from random import Random

from tunnel.address import Address
from tunnel.deadlines import Timed
from tunnel.limits import (
    COPIES_PER_SECOND,
    COPY_BURST,
    IN_USE_FOR,
    KEEP_ALIVE,
    KEEP_FLOWS_ALIVE,
    KEEP_SPARES_ALIVE,
    LATE_FRAMES_WAIT,
    MAX_CONNECTIONS,
    MAX_QUIC_CONNECTIONS,
    MIB,
    PACKET_QUEUE,
    QUEUE_CAP,
)
from tunnel.link.bulk_datagrams import BulkDatagrams, receipt_for
from tunnel.link.connection import Connection, Stage
from tunnel.link.datagrams import UNORDERED, DatagramReceiver, DatagramSender
from tunnel.link.lanes import BULKY, Lanes
from tunnel.link.outbox import LateFrames, Outbox
from tunnel.link.suspects import Suspects, find_suspects, is_much_slower
from tunnel.protocol.frames import (
    ATTENTIVE,
    BULK,
    CONTROL,
    COPY,
    DATA,
    DATAGRAM_KEY,
    PACKET,
    PING,
    PONG,
    RECEIPT,
    SEALED,
    UNHEARD,
    Frame,
)
from tunnel.protocol.messages import Drop, Message, Transport, from_frame, to_frame
from tunnel.protocol.reasons import ProtocolError
from tunnel.rate import RateLimiter

CONTROL_KEY, PROBE_KEY, _FIRST_FLOW_KEY = 0, 1, 2
_SMALL_FRAME_CAP = QUEUE_CAP * 5 // 4  # heartbeats have room beyond the cap
_UNREAD_CAP = QUEUE_CAP * 3 // 2  # with the answers to its own probes
_DRAINED = QUEUE_CAP // 4
_DRAIN_CHECK = 0.03  # how often a queue that overflowed is looked at
_NOTE_USE_EVERY = IN_USE_FOR / 8
_SOONEST_KEEP_ALIVE = 0.85  # each end draws its own, so that one sends them all
_LATE_KEEP_ALIVE = 1.2  # the end that only expects them waits this much longer


class Health(Enum):
    UP = auto()  # its main connection works
    SUSPECT = auto()  # it does not, but may at any moment
    OFFLINE = auto()
    CLOSED = auto()


class News(Flag):
    """What a review has found."""

    NONE = 0
    CHANGE = auto()  # of its health, its connections, their use or its round trip
    NEW_MAIN = auto()  # messages may have been lost, so tell the other end everything again
    LOSS = auto()  # frames may have been lost either way, and the link can carry them again
    OVERFLOW = auto()  # it has begun to drop frames


class Link(Timed):
    """Both ends run this alike, and either may give up a connection."""

    def __init__(self, outbox: Outbox, rng: Random, incarnation: int) -> None:
        self.incarnation = incarnation  # the other end's
        self.connections: list[Connection] = []  # oldest first
        self.health = Health.SUSPECT
        self.transport: Transport = "quic"
        self.lanes = Lanes()
        # The other end probes every second, and so mends a lost mapping at once.
        self.is_attended = False
        self.down_since = inf
        self.copies = RateLimiter(COPIES_PER_SECOND, COPY_BURST)
        self._outbox = outbox
        self._rng = rng
        self._keep_alive = rng.uniform(_SOONEST_KEEP_ALIVE, 1)
        self._probe_flags = 0  # as last sent
        self._suspects: Suspects = {}
        self._late = LateFrames(incarnation)
        self._offline_at = inf
        self._alarm_at = -inf  # a connection that has not answered since then is not trusted
        self._overflowed = False
        self._news = News.NONE
        self._told: object = None
        self._last_message = 0  # the serial of the newest that it has heard

    @property
    def healthy(self) -> bool:
        return self.health is Health.UP

    @property
    def online(self) -> bool:
        return self.health in (Health.UP, Health.SUSPECT)

    @property
    def is_confirmed(self) -> bool:
        """It has answered since anything last went wrong."""
        return self.healthy and self.answered_at >= self._alarm_at

    @property
    def answered_at(self) -> float:
        return max((each.liveness.answered_at for each in self.connections), default=-inf)

    @property
    def rtt(self) -> float:
        return self.lanes.main.liveness.rtt if self.lanes.main else 0.0

    @property
    def delay_is_rising(self) -> bool:
        return bool(self.lanes.main and self.lanes.main.liveness.is_rising)

    @property
    def remote(self) -> Address | None:
        connection = self.quic or self.lanes.main
        return connection.remote if connection else None

    @property
    def lane_count(self) -> int:
        """Its TLS connections, but for one that stands in for QUIC."""
        return max(sum(c.transport == "tls" for c in self.connections) - (not self.quic), 0)

    @property
    def quic(self) -> Connection | None:
        return next((c for c in reversed(self.connections) if c.transport == "quic"), None)

    def sound(self, transport: Transport) -> list[Connection]:
        return [c for c in self.connections if c.transport == transport and c not in self._suspects]

    def adopt(self, connection: Connection, now: float) -> None:
        connection.stage, connection.incarnation = Stage.LINKED, self.incarnation
        self.connections.append(connection)
        self.connections.sort(key=lambda each: each.number)
        quic = [each for each in self.connections if each.transport == "quic"]
        if len(quic) > MAX_QUIC_CONNECTIONS:
            self._remove(quic[0])
        if len(self.connections) > MAX_CONNECTIONS:
            self._remove(next(iter(self._suspects), self.connections[0]))
        self._arrange()
        self._outbox.wake(self, now)

    def send(self, frame: Frame, now: float) -> None:
        size = len(frame.payload)
        connection = self.lanes.main
        if (
            frame.kind == PACKET
            and connection
            and connection.datagram_sender
            and not frame.flags & COPY
        ):
            key = UNORDERED
        else:
            key = (frame.peer ^ frame.flow) + _FIRST_FLOW_KEY
            connection = self.lanes.pick(key, size, frame.flags, now)
            if connection is None:
                return
            is_queued = connection.backlog > PACKET_QUEUE or connection.bulk
            if is_queued and not self._has_room(connection, frame, now):
                return
        liveness = connection.liveness
        if now - liveness.used_at > _NOTE_USE_EVERY:
            self.note_use(connection, now)
        liveness.sent_at = now
        if size >= BULKY and connection.transport == "quic" and self._is_fast(key, frame):
            if not connection.bulk:
                connection.bulk = BulkDatagrams()
                self._probe(connection, now)  # which asks for a key
            if connection.datagram_sender:
                connection.bulk.add(key, frame)
                self._outbox.send_bulk(connection, now)
                return
        self._outbox.send(connection, key, frame)

    def send_late(self, frame: Frame, now: float) -> None:
        """For a frame that no user waits for, so that it holds up none that they do wait for."""
        self._late.frames.append(frame)
        self._outbox.wake(self._late, now + LATE_FRAMES_WAIT)

    def flush_late(self, now: float) -> None:
        frames, self._late.frames = self._late.frames, []
        for frame in frames:
            self.send(frame, now)

    def tell(self, message: Message | Frame) -> None:
        """Send a message, or one already encoded. What matters is told again after a loss."""
        if (main := self.lanes.main) and not self._is_unread(main):
            frame = message if isinstance(message, Frame) else to_frame(message)
            frame.offset = next(self._outbox.serials)
            self._outbox.send(main, CONTROL_KEY, frame)

    def receive(self, connection: Connection, frame: Frame, now: float) -> Frame | Message | None:
        """What is not for the link itself: a frame to pass on, or the other end's message."""
        kind, liveness = frame.kind, connection.liveness
        if self._suspects:
            self._outbox.wake(self, now)
        if frame.peer or not CONTROL <= kind <= PONG:
            if now - liveness.used_at > _NOTE_USE_EVERY:
                self.note_use(connection, now)
            if kind == PACKET:
                if not connection.datagram_receiver:
                    self._offer_datagrams()
            elif kind == RECEIPT and connection.bulk and not frame.peer:
                connection.bulk.on_receipt(frame, now)
                self._outbox.send_bulk(connection, now)
                return None
            elif kind == DATAGRAM_KEY and not frame.peer:
                if connection.transport != "quic" or connection.datagram_sender:
                    raise ProtocolError("a second key for datagrams, or one over TLS")
                connection.datagram_sender = DatagramSender(frame.payload)
                return None
            return frame
        if kind == PING:
            attended = bool(frame.flags & ATTENTIVE)
            if frame.flags & UNHEARD or attended != self.is_attended:
                self._outbox.wake(self, now)
            self.is_attended = attended
            if frame.flags & BULK:
                self._offer_datagrams()
            self._answer(connection, liveness.on_ping(frame, now), now)
        elif kind == PONG:
            asked_at = liveness.on_pong(frame, now)
            if connection.bulk:
                connection.bulk.on_probe_answered(asked_at, now)
                self._outbox.send_bulk(connection, now)
            self._outbox.wake(self, now)
        elif frame.offset > self._last_message:
            self._last_message = frame.offset  # older ones, overtaken, are out of date
            message = from_frame(frame)
            if not isinstance(message, Drop):
                return message
            self._on_drop(message.number, now)
        return None

    def confirm(self, connection: Connection, frame: Frame, now: float) -> None:
        """A flow's frame has come as datagrams."""
        self._answer(connection, receipt_for(frame), now)

    def note_use(self, connection: Connection, now: float) -> None:
        if now - connection.liveness.used_at > _NOTE_USE_EVERY:
            connection.liveness.used_at = now
            self._outbox.wake(self, now)

    def probe(self, now: float) -> None:
        """Ask every connection for a sign of life now."""
        self._alarm_at = now
        for connection in self.connections:
            self._probe(connection, now)
        self._outbox.wake(self, now)

    def measure(self, now: float) -> None:
        if self.lanes.main:
            self._probe(self.lanes.main, now)

    def drop(self, connection: Connection, now: float) -> None:
        self._remove(connection)
        self._arrange()
        self.tell(Drop(connection.number))  # a NAT that has forgotten it resets only one end
        self._outbox.wake(self, now)

    def close(self, farewell: Message | None, now: float) -> None:
        self.flush_late(now)
        if farewell:
            self.tell(farewell)
        self.health, self.deadline = Health.CLOSED, inf
        for connection in list(self.connections):
            self._remove(connection)
        self._arrange()

    def review(self, has_flows: bool, offline_after: float, now: float) -> News:
        """The one place where the link's state is worked out.

        Only the end behind a NAT can mend a path, so that end says when flows depend on it.
        """
        in_use = sum(now - each.liveness.used_at < IN_USE_FOR for each in self.connections)
        urgent = has_flows or self.is_attended or in_use > 0
        for connection in self.connections:
            if urgent or connection not in self._suspects:
                connection.liveness.urgent = urgent
            if connection.datagram_receiver:
                connection.datagram_receiver.reassembly.expire(now)
        if has_flows != bool(self._probe_flags) and (main := self.lanes.main):
            self._probe_flags = ATTENTIVE * has_flows
            self._probe(main, now)
        self._find_suspects(now)
        for connection in list(self.connections):
            if now >= self._suspects.get(connection, inf) or connection.liveness.is_deaf(now):
                self.drop(connection, now)
            elif now >= self._probe_due_at(connection, now):
                self._probe(connection, now)
        if self._overflowed and self._backlog() < _DRAINED:
            self._overflowed = False
            self._news |= News.LOSS
        self._arrange()
        self._judge(offline_after, now)
        self._outbox.wake(self, self._next_review(now))
        return self._take_news(in_use)

    def _answer(self, connection: Connection, answer: Frame, now: float) -> None:
        if self._is_unread(connection):
            raise ProtocolError("it does not read its link")
        connection.liveness.sent_at = now
        self._outbox.send(connection, PROBE_KEY, answer)

    def _is_fast(self, key: int, frame: Frame) -> bool:
        return frame.kind in (DATA, SEALED) and self.lanes.is_fast(key)

    def _offer_datagrams(self) -> None:
        main = self.lanes.main
        if main and main.transport == "quic" and not main.datagram_receiver:
            main.datagram_receiver = receiver = DatagramReceiver(self._rng)
            self._outbox.send(main, CONTROL_KEY, Frame(DATAGRAM_KEY, payload=receiver.offer))

    def _has_room(self, connection: Connection, frame: Frame, now: float) -> bool:
        if frame.kind == PACKET:
            return connection.held <= PACKET_QUEUE
        cap = _SMALL_FRAME_CAP if len(frame.payload) < BULKY else QUEUE_CAP
        if connection.held <= MIB or self._backlog() <= cap:
            return True
        if not self._overflowed:
            self._news |= News.OVERFLOW
        self._overflowed = True
        self._outbox.wake(self, now + _DRAIN_CHECK)
        return False

    def _is_unread(self, connection: Connection) -> bool:
        return connection.held > MIB and self._backlog() > _UNREAD_CAP

    def _backlog(self) -> int:
        return sum(connection.held for connection in self.connections)

    def _on_drop(self, number: int, now: float) -> None:
        self._news |= News.LOSS  # even if it is long gone here, the other end used it until now
        for connection in [each for each in self.connections if each.number == number]:
            self._remove(connection)
            self._arrange()
            self.probe(now)  # whatever broke it may have broken the others
        self._outbox.wake(self, now)

    def _probe_due_at(self, connection: Connection, now: float) -> float:
        if connection is not self.lanes.main and connection.transport == "tls":
            keep_alive = KEEP_SPARES_ALIVE * self._keep_alive
        elif self._probe_flags:
            keep_alive = KEEP_FLOWS_ALIVE
        elif self.is_attended:
            keep_alive = KEEP_FLOWS_ALIVE * _LATE_KEEP_ALIVE
        else:
            keep_alive = KEEP_ALIVE * self._keep_alive
        return connection.liveness.probe_due_at(now, keep_alive)

    def _probe(self, connection: Connection, now: float) -> None:
        nonce = self._rng.getrandbits(32)  # so that only one who reads can answer
        connection.liveness.sent_at = now
        flags = self._probe_flags | (BULK if connection.bulk else 0)
        self._outbox.send(connection, PROBE_KEY, connection.liveness.ping(nonce, flags, now))

    def _remove(self, connection: Connection) -> None:
        self._outbox.close(connection)
        self.connections.remove(connection)
        self._suspects.pop(connection, None)
        self._news |= News.LOSS

    def _find_suspects(self, now: float) -> None:
        before = self._suspects
        self._suspects = find_suspects(self.connections, before, now)
        # One that only drops large packets says nothing against the others.
        if not all(each.liveness.is_stuck for each in self._suspects.keys() - before.keys()):
            self.probe(now)  # for that proof, and in case the same fault has hit the others

    def _arrange(self) -> None:
        old_main = self.lanes.main
        quic, tls = self.sound("quic"), self.sound("tls")
        trusted = [each for each in tls if each.liveness.answered_at >= self._alarm_at]
        main = old_main if old_main in self.connections else next(iter(self.connections), None)
        if trusted and main not in tls:
            main = trusted[0]
        if quic and not (main and main in tls and is_much_slower(quic[-1], main, old_main)):
            main = quic[-1]
        self.lanes.arrange(main, trusted)
        if main is not old_main:
            self._news |= News.LOSS | News.NEW_MAIN

    def _judge(self, offline_after: float, now: float) -> None:
        main = self.lanes.main
        if main:
            self.transport = "quic" if self.quic else "tls"
        if main and main not in self._suspects:
            self.health, self.down_since, self._offline_at = Health.UP, inf, inf
            return
        self.down_since = min(self.down_since, now)
        self._offline_at = min(self._offline_at, self.down_since + offline_after)
        self.health = Health.SUSPECT if now < self._offline_at else Health.OFFLINE

    def _next_review(self, now: float) -> float:
        times = [*self._suspects.values(), self._offline_at]
        if self._overflowed:
            times.append(now + _DRAIN_CHECK)
        for connection in self.connections:
            times += self._probe_due_at(connection, now), connection.liveness.silent_from
        return min((when for when in times if when > now), default=inf)

    def _take_news(self, in_use: int) -> News:
        sources = [each.remote.host for each in self.connections]
        state = self.health, self.is_attended, self.rtt, in_use, sources, list(self._suspects)
        if state != self._told:
            self._told = state
            self._news |= News.CHANGE
        news = self._news if self.healthy else self._news & ~News.LOSS
        self._news &= ~news
        return news
