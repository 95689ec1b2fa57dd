"""How much may be on its way to one peer, going by its reports.

The sender marks a bundle now and then, and the receiver reports at once when it came, and how many
have. That steers the same window as a heavy flow's.
"""

from collections import deque
from math import inf
from typing import NamedTuple

from tunnel.network.limits import (
    FLOOR_HALF_LIFE,
    HEAVY_LOSS,
    HEAVY_LOSS_SAMPLE,
    MAX_UNMARKED,
    SHORT_PATH,
    SHORT_PATH_MEMORY,
    SHORT_PATH_QUEUE,
    SHORT_PATH_WINDOW,
)
from tunnel.network.loss import ONE_DATAGRAM, BundleSize
from tunnel.protocol.copa import MIN_WINDOW, Copa
from tunnel.protocol.pace import Pace

COUNTS, MICROSECONDS = 1 << 16, 1 << 32  # a report's numbers wrap at these
_MARKS = 0xFFFFFFFF
_MAX_MARKS = 16_384  # unanswered ones, as when the peer is gone
_BURSTS_PER_FLOOR = 16
_RECOVERY = 1.25  # of the ceiling, in each round trip without heavy loss


class _Mark(NamedTuple):
    number: int
    sent_at: float
    in_flight: int
    # All that had been sent by then.
    size: int
    bundles: int
    datagrams: int


class Pacer:
    def __init__(self, first_mark: int) -> None:
        self.control = Copa()
        self.window = self.control.window
        self.bundle_limit = self._mark_every = self.control.chunk
        self.pace = Pace()
        self.in_flight = 0
        self.rtt = 0.0
        self._bundle_size = BundleSize()
        self._size = self._bundles = self._datagrams = 0
        self._marks: deque[_Mark] = deque(maxlen=_MAX_MARKS)
        self._marked = self._reported = self._judged = _Mark(first_mark, 0.0, 0, 0, 0, 0)
        self._their_count: int | None = None
        self._lost = 0  # since `_judged`
        self._ceiling = inf  # on the window, after heavy loss
        self._short_until = -inf
        self._floor, self._least_rtt = 0.0, inf

    def on_sent(self, size: int, now: float) -> int:
        """The mark for a bundle of this size; 0 for none."""
        self._size += size
        self._bundles += 1
        self._datagrams += -(-size // ONE_DATAGRAM)
        self.in_flight += size
        self.pace.on_sent(size, now)
        due = self._size - self._marked.size >= self._mark_every or self.in_flight >= self.window
        return self.mark(now) if due else 0

    def mark(self, now: float) -> int:
        number = self._marked.number % _MARKS + 1
        self._marked = _Mark(
            number, now, self.in_flight, self._size, self._bundles, self._datagrams
        )
        self._marks.append(self._marked)
        return number

    def on_report(self, number: int, arrived_at: int, count: int, now: float) -> bool:
        """False if it was overtaken by a later one, or meant for an earlier run of this agent."""
        marks, control = self._marks, self.control
        if not marks or (position := (number - marks[0].number) % _MARKS) >= len(marks):
            return False
        for _ in range(position):
            marks.popleft()
        before, mark = self._reported, marks.popleft()
        self._reported, self.in_flight = mark, self._size - mark.size
        self.rtt = now - mark.sent_at
        delay = (arrived_at - int(mark.sent_at * 1e6)) % MICROSECONDS / 1e6
        control.on_ack(mark.size - before.size, self.rtt, delay, now)
        if self._their_count is not None:
            lost = mark.bundles - before.bundles - (count - self._their_count) % COUNTS
            if lost > -HEAVY_LOSS_SAMPLE:  # or the peer has restarted, and counts afresh
                self._bundle_size.record(mark.datagrams - before.datagrams, lost)
                self._judge_loss(mark, lost)
        self._their_count = count
        self._follow_rate(mark, mark.sent_at - before.sent_at)
        self._set_window(now)
        return True

    def _judge_loss(self, mark: _Mark, lost: int) -> None:
        """A policer, or a queue too short to show as delay, shows only as loss."""
        self._lost += lost
        bundles = mark.bundles - self._judged.bundles
        if bundles >= HEAVY_LOSS_SAMPLE and mark.sent_at >= self._judged.sent_at + self.rtt:
            if (share := self._lost / bundles) > HEAVY_LOSS:
                self._ceiling = max(self.window * max(1 - share, 0.5), MIN_WINDOW)
            else:
                self._ceiling *= _RECOVERY
            self._judged, self._lost = mark, 0

    def _follow_rate(self, mark: _Mark, elapsed: float) -> None:
        """A busy host's delays look like a queue that no retreat shortens. Half of what the path
        has lately held forms no queue, so the window need not fall below that.
        """
        fading = 0.5 ** (elapsed / FLOOR_HALF_LIFE)
        self._least_rtt = min(self._least_rtt, self.rtt) if fading > 0.5 else self.rtt
        held = mark.in_flight * self._least_rtt / self.rtt if self.rtt else 0.0
        self._floor = max(self._floor * fading, held / 2)

    def _set_window(self, now: float) -> None:
        control = self.control
        if self.rtt < SHORT_PATH:
            self._short_until = now + SHORT_PATH_MEMORY
        elif self.rtt > SHORT_PATH_QUEUE:
            self._short_until = -inf
        least = SHORT_PATH_WINDOW if now < self._short_until else 0
        control.window = min(control.window, self._ceiling)
        self.window = min(max(control.window, least, self._floor), self._ceiling)
        control.set_pace(self.pace, self.window)
        burst = least or int(max(control.chunk, self._floor / _BURSTS_PER_FLOOR))
        self.bundle_limit = min(self._bundle_size.limit, burst)
        # Whole segments seldom fill a burst, and a mark on every second one would time them both.
        self._mark_every = min(burst // 2, MAX_UNMARKED)
