"""One end of a flow. Any frame may be lost, repeated or overtaken; the bytes arrive exactly."""

from collections.abc import Callable

from tunnel.limits import FIRST_SYNC, FIRST_WINDOW, LAST_SYNC
from tunnel.protocol.budget import Budget
from tunnel.protocol.frames import ACK, ANSWER, DATA, FIN, OPEN, REPORT, SYNC, Frame
from tunnel.protocol.inbound import Inbound
from tunnel.protocol.outbound import Outbound
from tunnel.protocol.throttle import Throttle

_MICROSECONDS = 1e6


class Flow:
    """An opener passes its encoded `opening`. An exit stays silent until `accept`, so the first
    frame that an opener hears, unless it is a RESET, means that the exit's dial succeeded.
    """

    __slots__ = (
        "_ack_at_once",
        "_ack_overdue",
        "_ack_owed",
        "_answered",
        "_asked",
        "_emit",
        "_progress",
        "_resent_for",
        "_sync_at",
        "_sync_wait",
        "_told_credit",
        "heard_at",
        "inbound",
        "number",
        "opening",
        "outbound",
        "silent",
    )

    def __init__(
        self,
        number: int,
        opening: bytes,
        budget: Budget,
        throttle: Throttle,
        emit: Callable[[Frame], None],
        now: float,
    ) -> None:
        self.number = number
        self.opening = opening  # empty once the exit has answered
        self.inbound = Inbound(budget)
        self.outbound = Outbound(number, budget, throttle)
        self.heard_at = now  # or when it last had nothing to wait for
        self._emit = emit
        self.silent = not opening
        self._ack_owed = self._ack_overdue = self._ack_at_once = False
        self._told_credit = FIRST_WINDOW
        self._asked = self._answered = self._resent_for = 0  # serial numbers of SYNCs
        self._progress = -1
        self._sync_at = 0.0
        self._sync_wait = FIRST_SYNC

    @property
    def done(self) -> bool:
        """Both directions have ended, and nothing is left to send again."""
        return self.inbound.finished and self.outbound.finished and not self.outbound.kept

    def announce(self) -> None:
        """Open with no bytes, for a server that speaks first."""
        self._send(ACK)

    def accept(self) -> None:
        self.silent = False
        self._ack_owed = self._ack_overdue = True

    def send(self, data: bytes, now: float) -> None:
        """`data` must fit `outbound.room()`, or, as the first bytes, the first window."""
        if self._ack_at_once:  # only an ACK has room for the time that the throttle needs
            self.answer()
        outbound = self.outbound
        offset = outbound.sent
        # The exit's dial may take long, and other flows must not wait for it.
        flags = ANSWER if outbound.add(data, now, timed=not self.opening) else 0
        self._send(DATA, flags, outbound.window, offset, data)

    def finish(self) -> None:
        offset = self.outbound.sent
        self.outbound.finish()
        self._send(FIN, offset=offset)

    def receive(self, frame: Frame, now: float) -> bytes:
        """The user's next bytes. Pass them on, tell `inbound.consume`, then call `answer`."""
        self.heard_at = now
        self.opening = b""
        outbound = self.outbound
        kind = frame.kind
        if frame.ack > outbound.acked:
            outbound.acknowledge(frame.ack, frame.offset / _MICROSECONDS if kind == ACK else 0, now)
        if frame.credit > outbound.credit:
            outbound.credit = frame.credit
        if kind == DATA:
            self._ack_owed = True
            if frame.flags & ANSWER:
                self._ack_at_once = True
            return self.inbound.take(frame.offset, frame.payload, frame.note)
        if kind == FIN:
            self._ack_owed = True
            self.inbound.end_at(frame.offset)
        elif kind == SYNC:
            self._ack_at_once = True
            if not self.silent:
                self._send(REPORT, note=frame.note, offset=frame.offset)
        elif kind == REPORT:
            self._resend(frame)
        return b""

    def answer(self) -> None:
        """Send the ACK that should not wait for data to ride with, if one is due."""
        inbound = self.inbound
        if inbound.finished:
            due = self._ack_at_once or (self._ack_owed and self.outbound.finished)
        else:
            due = self._ack_at_once or inbound.credit - self._told_credit > inbound.window >> 2
        if due and not self.silent:
            self._send(ACK, offset=int(self.heard_at * _MICROSECONDS))

    def sync(self) -> None:
        """Ask what the other end has; whatever it lacks is then sent again."""
        if not (self.silent or self.done):
            self._asked += 1
            self._send(SYNC, note=self._asked, offset=self.outbound.sent)

    def tick(self, now: float) -> bool:
        """Do what has waited long enough, and say whether more ticks are needed."""
        if self.silent:
            return False
        if self._ack_overdue:
            self._send(ACK)
        self._ack_overdue = self._ack_owed
        outbound = self.outbound
        outbound.tick(now)
        starved = outbound.sent == outbound.credit and not outbound.finished
        unanswered = self.opening or self._asked > self._answered
        if self.done or not (outbound.kept or starved or unanswered):
            self._progress, self.heard_at = -1, now
            return self._ack_owed or outbound.is_heavy
        progress = outbound.acked + outbound.credit
        if progress != self._progress:
            self._progress = progress
            self._sync_wait = FIRST_SYNC
            self._sync_at = now + FIRST_SYNC
            self.heard_at = now
        elif now >= self._sync_at:
            self._sync_wait = min(2 * self._sync_wait, LAST_SYNC)
            self._sync_at = now + self._sync_wait
            outbound.stall()
            self.sync()
        return True

    def release(self) -> None:
        self.silent = True
        self.inbound.release()
        self.outbound.release()

    def _resend(self, report: Frame) -> None:
        self._answered = max(self._answered, min(report.note, self._asked))
        # Several SYNCs may report the same loss; those from before the last resend are stale.
        if self._resent_for < report.note <= self._asked and self.outbound.acked < report.offset:
            self._resent_for = self._asked
            for offset, data in self.outbound.lost_below(report.offset):
                self._send(DATA if data else FIN, ANSWER, self.outbound.window, offset, data)

    def _send(
        self, kind: int, flags: int = 0, note: int = 0, offset: int = 0, payload: bytes = b""
    ) -> None:
        if self.opening:
            flags |= OPEN
            payload = self.opening + payload
        inbound = self.inbound
        self._ack_owed = self._ack_overdue = self._ack_at_once = False
        self._told_credit = credit = inbound.credit
        self._emit(
            Frame(kind, flags, note, 0, self.number, offset, inbound.received, credit, payload)
        )
