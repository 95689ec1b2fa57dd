"""Shares one path's congestion window among the heavy flows to a peer, a chunk each in turn.

A pipe's own TCP or QUIC would fill the bottleneck's queue, where heartbeats wait too, and sees
nothing of the hop beyond a relay. So heavy flows time their chunks from end to end, and together
keep no more in flight than `Copa` allows. Quiet flows are neither counted nor held.
"""

from math import inf

from tunnel.protocol.copa import Copa
from tunnel.protocol.pace import Pace

_IDLE_RESTART = 2.0  # with nothing sent for this long, the window no longer describes the path


class Throttle:
    """After every frame received and each `on_time`, let each flow that `next_turn` names read."""

    def __init__(self) -> None:
        self.control = Copa()
        self.in_flight = 0
        self.resume_at = inf  # when to call `on_time`; until then it is ahead of its pace
        self.full_at = -inf
        self._pace = Pace()
        self.waiting: dict[int, None] = {}  # flow numbers, longest wait first
        self._turn: int | None = None
        self._stamped = False  # whether the other end says when chunks arrive
        self._sent_at = self._changed_at = -inf

    @property
    def is_full(self) -> bool:
        return self.in_flight >= self.control.window or self.resume_at < inf

    def admit(self, flow: int) -> bool:
        """Whether `flow` may send a chunk now. If not, it waits for its turn."""
        if self.is_full or (self.waiting and flow != self._turn):
            self.waiting[flow] = None
            return False
        return True

    def next_turn(self) -> int | None:
        self._turn = None if self.is_full else next(iter(self.waiting), None)
        if self._turn is not None:
            del self.waiting[self._turn]
        return self._turn

    def change_path(self, now: float) -> None:
        """A longer way must not be taken for a queue on the old one."""
        self._start_afresh()
        self._changed_at = now

    def on_sent(self, size: int, now: float) -> None:
        if not self.in_flight and now > self._sent_at + _IDLE_RESTART:
            self._start_afresh()
        self._sent_at = now
        self._turn = None
        self.in_flight += size
        self._pace.on_sent(size, now)
        self.resume_at = self._pace.next_at if self._pace.next_at > now else inf
        if self.is_full:
            self.full_at = now
            self.control.on_window_full(now)

    def on_time(self, now: float) -> None:
        if now >= self.resume_at:
            self.resume_at = inf

    def on_acked(self, size: int, sent_at: float, arrived_at: float, now: float) -> None:
        """`arrived_at` is by the other end's clock, or 0 if it did not say."""
        self.in_flight -= size
        self.on_time(now)
        if arrived_at and not self._stamped:
            self._stamped = True
            self._start_afresh()
        if sent_at >= self._changed_at and (arrived_at or not self._stamped):
            self.control.on_ack(size, now - sent_at, (arrived_at or now) - sent_at, now)
            self.control.set_pace(self._pace, self.control.window)

    def _start_afresh(self) -> None:
        self.control, self._pace = Copa(), Pace()
