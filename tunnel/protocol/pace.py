"""Spreads a window over its round trip.

Acknowledgements that wait behind data arrive together, as on Wi-Fi or at a relay, where both
directions share a queue. A sender that answered them with a burst would keep it so, and the first
chunk of each burst would find no queue, however long the rest made it.
"""

from math import inf

LEAST_BURST = 0.003  # timers are a millisecond or two late


class Pace:
    def __init__(self) -> None:
        self.rate = inf  # bytes a second
        self.burst = LEAST_BURST  # the seconds' worth that a late sender may make up at once
        self.next_at = -inf  # when more may be sent

    def room(self, now: float) -> float:
        """The bytes that may be sent at once."""
        return 1 + self.rate * min(now - self.next_at, self.burst) if now >= self.next_at else 0

    def on_sent(self, size: int, now: float) -> None:
        self.next_at = max(self.next_at, now - self.burst) + size / self.rate
