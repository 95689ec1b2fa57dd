"""How much a heavy flow may have in flight: enough to fill its path, and no queue on it.

TCP and QUIC would fill the bottleneck's queue, where heartbeats wait too, and neither sees the
hop beyond a relay. So the flow times its own chunks from end to end. The quickest chunk of each
round trip shows the queue that stands on the path, and the window is steered to keep it short.
"""

from collections import deque
from math import inf

from tunnel.limits import FIRST_WINDOW, KIB, MAX_CHUNK, MAX_WINDOW, MIB

TIMED_EVERY = 4 * KIB  # smaller messages are not worth an ACK of their own
MIN_WINDOW = 4 * TIMED_EVERY
MIN_QUEUE = 0.002
QUEUE_SHARE = 0.04  # of the round trip
# On a path shorter than this, a slow flow waits for a processor, which needs a batch to work on.
SHORT_PATH, BATCH = 0.005, 128 * KIB
VAST_WINDOW = 2 * MIB  # so does a flow this fast on any path, with a longer batch
FIRST_GROWTH = 0.02
FIRST_GAIN = 3  # at first, the most in flight over what the path has been seen to hold
DIP, DIP_EVERY = 0.85, 10.0  # a queue that has stood all along shows only when the flow eases off
FOREIGN_AFTER = 4  # rounds: a queue that outlasts our retreat is someone else's


class Throttle:
    def __init__(self) -> None:
        self.window = FIRST_WINDOW
        self.chunk = MIN_WINDOW
        self._timed: deque[tuple[int, float]] = deque()  # where a chunk ends, and when it left
        self._base = inf  # the round trip with no queue
        self._round_began = 0.0
        self._round_acked = 0
        self._round_quickest = inf
        self._round_was_full = False
        self._growth = 1.0
        self._best_rate = 0.0
        self._flat_rounds = 0
        self._queued_rounds = 0
        self._dip_at = 0.0

    def sent(self, end: int, in_flight: int, now: float) -> None:
        self._timed.append((end, now))
        if in_flight >= self.window:
            self._round_was_full = True

    def acked(self, offset: int, now: float) -> None:
        timed = self._timed
        left_at = None
        while timed and timed[0][0] <= offset:
            left_at = timed.popleft()[1]
        if left_at is None:
            return
        self._round_quickest = min(self._round_quickest, now - left_at)
        if left_at >= self._round_began:
            self._end_round(offset, now)

    def forget(self) -> None:
        """Chunks that are sent again say nothing about the path."""
        self._timed.clear()

    def change_path(self) -> None:
        """A longer way must not be taken for a queue on the old one."""
        self.forget()
        self._base = self._round_quickest = inf

    def _end_round(self, offset: int, now: float) -> None:
        trip = self._round_quickest
        if trip < self._base - MIN_QUEUE:  # it may fall further yet
            self._dip_at = now
        self._base = min(self._base, trip)
        if self._round_was_full:
            rate = (offset - self._round_acked) / max(now - self._round_began, 1e-6)
            window = self.window * self._steer(trip, rate, now)
            self.window = int(min(max(window, MIN_WINDOW), MAX_WINDOW))
            # A chunk is a burst, so it should pass the bottleneck within the queue we allow.
            per_queue = self.window * MIN_QUEUE / max(trip, 2 * MIN_QUEUE)
            self.chunk = int(min(max(per_queue, 2 * TIMED_EVERY), MAX_CHUNK))
        self._round_began = now
        self._round_acked = offset
        self._round_quickest = inf
        self._round_was_full = False

    def _steer(self, trip: float, rate: float, now: float) -> float:
        # A shorter queue than a chunk or two cannot be told from the chunks' own bunching.
        bunching = 1.5 * 2 * TIMED_EVERY * trip / self.window
        allowed = max(MIN_QUEUE, QUEUE_SHARE * self._base, min(bunching, self._base / 2))
        if self._base < SHORT_PATH:
            allowed = max(allowed, min(BATCH * trip / self.window, SHORT_PATH))
        elif self.window > VAST_WINDOW:
            allowed = max(allowed, SHORT_PATH)
        queue = trip - self._base
        if self._flat_rounds < 2:
            # At first the wait is mostly the pipe's own slow start, so only the rate counts.
            self._flat_rounds = 0 if rate > 1.25 * self._best_rate else self._flat_rounds + 1
            self._best_rate = max(self._best_rate, rate)
            if self._flat_rounds < 2:
                most = max(FIRST_GAIN * self._best_rate * trip, 2 * FIRST_WINDOW) / self.window
                return min(max(most, 1.0), 2.0) if queue < self._base / 2 + allowed else 1.0
        self._queued_rounds = self._queued_rounds + 1 if queue > 2 * allowed else 0
        if self._queued_rounds > FOREIGN_AFTER:
            self._base = trip
            return 1.0
        if now >= self._dip_at and not self._queued_rounds:
            self._dip_at = now + DIP_EVERY
            self._growth = FIRST_GROWTH / 2
            return DIP
        if queue < allowed / 2:
            self._growth = min(2 * self._growth, 1.0)
            return 1 + self._growth
        self._growth = FIRST_GROWTH / 2
        return max((self._base + allowed) / trip, 0.5)
