"""Moves bytes between one end of a flow and its user's socket."""

import errno
import os
import socket
from collections.abc import Callable
from enum import Enum, auto

from tunnel.errors import describe
from tunnel.io import user_socket
from tunnel.io.listening import reset
from tunnel.io.loop import Loop
from tunnel.io.timers import Timer
from tunnel.protocol.flow_end import FlowEnd, FlowState
from tunnel.protocol.reasons import Reason, Refused
from tunnel.routing.peer import Peer

_DRAIN_POLL, _DRAIN_BACK_OFF = 0.005, 1 / 4
_DRAIN_PATIENCE = 5.0  # with no progress; then the reader is not coming back for the rest


class PumpState(Enum):
    """`Pump._enter` makes every move, and always down this list.

    Servers often write an answer and then reset: a TLS alert, an HTTP error, the end of an `exec`.
    So a reset waits until the bytes before it have gone ahead.
    """

    WAITING = auto()  # for its socket
    OPEN = auto()
    HALF_CLOSED = auto()  # the other end has finished, and the socket has been told
    SENDING_REST = auto()  # the socket has broken, and what it still holds goes first
    DELIVERING_REST = auto()  # the other end's has, and what came before goes first
    CLOSED = auto()


_OPEN, _FLOW_OPEN = PumpState.OPEN, FlowState.OPEN
_MOVING = (PumpState.OPEN, PumpState.HALF_CLOSED)
_READING, _WRITING = 1, 2
_DRAINING = (PumpState.SENDING_REST, PumpState.DELIVERING_REST)


class Pump:
    __slots__ = (
        "_backlog",
        "_drain",
        "_end",
        "_loop",
        "_peer",
        "_pumps",
        "_reader",
        "_sock",
        "_watching",
        "on_verdict",
        "state",
    )
    _sock: socket.socket
    _reader: user_socket.Reader

    def __init__(self, loop: Loop, pumps: dict[FlowEnd, "Pump"], peer: Peer, end: FlowEnd) -> None:
        """It lists itself in `pumps` until it is closed."""
        self.state = PumpState.WAITING
        self.on_verdict: Callable[[Refused | None], None] | None = None  # the exit's, once
        self._loop = loop
        self._pumps = pumps
        self._peer = peer
        self._end = end
        self._backlog = bytearray()  # what the socket has not taken yet; at most one window
        self._watching = 0
        self._drain: _Drain | None = None
        pumps[end] = self

    def attach(self, sock: socket.socket, head: bytes = b"") -> None:
        """Take over `sock`. `head` is what was already read from it, at most a first window."""
        end, flow = self._end, self._end.flow
        if self.state is not PumpState.WAITING or end.state is FlowState.CLOSED:
            reset(sock)
            return
        self._sock = self._reader = sock
        self._enter(_OPEN)
        if end.is_exit and end.state is _FLOW_OPEN:
            flow.accept()
        try:
            self._reader = user_socket.prepare(sock)
        except OSError as error:
            self._on_error(error)
            return
        if head:
            self._peer.send(end, head, self._loop.now)
        self._watch(_READING)
        if flow.opening:
            self._read()
            if not flow.outbound.sent and self.state is _OPEN:
                flow.announce()
        self.wake()

    def ask(self) -> None:
        """Have the other end answer at once. This opens a flow that has no socket yet."""
        self._end.flow.sync()
        self._peer.flush(self._end, self._loop.now)

    def abort(self, refusal: Refused | None = None) -> None:
        refusal = refusal or Refused(Reason.RESET, "given up by its entrance")
        self._peer.close(self._end, refusal, self._loop.now, self._end.state is _FLOW_OPEN)
        self._enter(PumpState.CLOSED)

    def wake(self) -> None:
        """The flow has news, or the socket has room."""
        end, flow = self._end, self._end.flow
        try:
            if self.on_verdict and not flow.opening:
                self._give_verdict(None)
            if end.inbox or self._backlog:
                self._write()
            if end.state is not _FLOW_OPEN:
                self._on_flow_ended()
                return
            flow.answer()
            self._peer.flush(end, self._loop.now)
            if self._watching != _READING or self._backlog or flow.inbound.finished:
                self._review()
        except Exception as error:
            self._peer.fail(end, error, self._loop.now)
            self._enter(PumpState.CLOSED)

    def take_turn(self) -> None:
        """The throttle has room for it."""
        if self.state in _MOVING:
            self._read()
            self._review()
        elif self.state is PumpState.SENDING_REST:
            self._send_rest()

    def _read(self) -> None:
        end = self._end
        if end.state is not _FLOW_OPEN:
            return
        try:
            if room := end.flow.outbound.room():
                if data := self._reader.recv(room):
                    self._peer.send(end, data, self._loop.now)
                    if self._reader is not self._sock:
                        self._watch(self._watching)  # for the next edge
                    return
                end.flow.finish()
                self._peer.flush(end, self._loop.now)
            self._review()
        except BlockingIOError:
            pass
        except OSError as error:
            self._on_error(error)
        except Exception as error:
            self._peer.fail(end, error, self._loop.now)

    def _write(self) -> None:
        inbox, backlog = self._end.inbox, self._backlog
        data = inbox[0] if len(inbox) == 1 else b"".join(inbox)
        inbox.clear()
        if self.state is _OPEN and not backlog:
            if (count := self._deliver(data)) < len(data):
                backlog += memoryview(data)[count:]
        elif self.state is not PumpState.SENDING_REST:
            backlog += data
            if self.state is not PumpState.WAITING:
                del backlog[: self._deliver(backlog)]

    def _deliver(self, data: bytes | bytearray) -> int:
        try:
            count = self._sock.send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._on_error(error)
            return len(data)
        if self._end.state is _FLOW_OPEN:
            self._end.flow.inbound.consume(count)
        return count

    def _review(self) -> None:
        """Pass on the other end's FIN, end if all is done, and watch for what can go on."""
        flow = self._end.flow
        if self.state is _OPEN and flow.inbound.finished and not (self._backlog or self._end.inbox):
            try:
                self._sock.shutdown(socket.SHUT_WR)
            except OSError as error:
                self._on_error(error)
                return
            self._enter(PumpState.HALF_CLOSED)
        if self.state is PumpState.HALF_CLOSED and flow.done:
            flow.answer()
            self._peer.flush(self._end, self._loop.now)
            self._peer.close(self._end, None, self._loop.now)
            self._enter(PumpState.CLOSED)
        elif self.state is PumpState.HALF_CLOSED and flow.outbound.finished:
            self._loop.watch(self._sock, None, None)  # it has nothing more to give or to take
        elif self.state in _MOVING and self._end.state is _FLOW_OPEN:
            wanted = _READING * (flow.outbound.room() > 0) | _WRITING * bool(self._backlog)
            if wanted != self._watching:
                self._watch(wanted)

    def _watch(self, wanted: int) -> None:
        # A socket that is shut both ways reports a hang-up for ever, yet may still get an error.
        self._watching = wanted
        self._loop.watch(
            self._sock,
            self._read if wanted & _READING else None,
            self.wake if wanted & _WRITING else None,
            None if wanted else self._on_hangup,
            edge=self._reader is not self._sock or not wanted,
        )

    def _on_hangup(self) -> None:
        if code := self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._on_error(OSError(code, os.strerror(errno.ECONNRESET)))

    def _on_error(self, error: OSError) -> None:
        user = "the service" if self._end.is_exit else "the client"
        refusal = Refused(Reason.RESET, f"{user} broke off ({describe(error)})")
        if self._end.state is not _FLOW_OPEN:
            self.abort(self._end.refusal)
            return
        self.ask()
        self._enter(PumpState.SENDING_REST, refusal)

    def _on_flow_ended(self) -> None:
        end = self._end
        if end.state is FlowState.RESET and self.state in _MOVING:
            self._enter(PumpState.DELIVERING_REST, end.refusal)
        elif end.state is FlowState.CLOSED or self.state is not PumpState.DELIVERING_REST:
            self.abort(end.refusal)

    def _enter(self, state: PumpState, refusal: Refused | None = None) -> None:
        before, self.state = self.state, state
        if before is PumpState.CLOSED:
            self.state = before
        elif state in _DRAINING:
            self._loop.watch(self._sock, None, None)
            self._drain = _Drain(Timer(self._loop, self._drain_more), refusal, self._loop.now)
            self._drain.timer.set(self._loop.now)
        elif state is PumpState.CLOSED:
            del self._pumps[self._end]
            if self._drain:
                self._drain.timer.cancel()
            if before is not PumpState.WAITING:
                self._loop.watch(self._sock, None, None)
                if self._end.refusal:
                    self._sock.close()
                else:
                    user_socket.close_cleanly(self._sock, self._reader)
            self._backlog = bytearray()
            if self.on_verdict:
                self._give_verdict(self._end.refusal)

    def _drain_more(self) -> None:
        drain, now = self._drain, self._loop.now
        assert drain
        sending = self.state is PumpState.SENDING_REST
        mark = self._send_rest() if sending else self._deliver_rest()
        if mark != drain.mark:
            drain.mark, drain.moved_at = mark, now
        if mark is None or now > drain.moved_at + _DRAIN_PATIENCE:
            self.abort(drain.refusal)
        else:
            drain.timer.set(now + _DRAIN_POLL + (now - drain.moved_at) * _DRAIN_BACK_OFF)

    def _send_rest(self) -> int | None:
        """A figure that changes while there is progress; None once there is nothing left."""
        outbound = self._end.flow.outbound
        dry = outbound.finished or self._end.state is not _FLOW_OPEN
        try:
            while not dry and (room := outbound.room()):
                if data := self._reader.recv(room):
                    self._peer.send(self._end, data, self._loop.now)
                dry = not data
        except OSError:
            dry = True
        return None if dry and not outbound.kept else outbound.acked

    def _deliver_rest(self) -> int | None:
        if self._backlog:
            self._write()
        if self.state is PumpState.CLOSED:
            return None
        return len(self._backlog) + user_socket.unsent(self._sock) or None

    def _give_verdict(self, refusal: Refused | None) -> None:
        on_verdict, self.on_verdict = self.on_verdict, None
        assert on_verdict
        on_verdict(refusal)


class _Drain:
    def __init__(self, timer: Timer, refusal: Refused | None, now: float) -> None:
        self.timer = timer
        self.refusal = refusal
        self.mark: int | None = None
        self.moved_at = now
