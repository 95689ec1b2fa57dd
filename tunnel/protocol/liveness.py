"""When to probe one connection, and when its silence is suspect."""

from collections import deque
from math import inf

from tunnel.limits import GIVE_UP_AFTER, IDLE_PATIENCE, IN_USE_FOR, MIN_PATIENCE, QUIET

MEASURE_EVERY = 1.0  # while in use, even when other traffic shows that it lives


class Liveness:
    def __init__(self, now: float, rtt: float = 0.0) -> None:
        self.heard_at = now
        self.sent_at = now
        self.used_at = -inf  # by a flow
        self.urgent = True  # flows depend on its link
        self.rtt = rtt  # the least of the latest, which a queue or a pause does not move
        self._samples: deque[float] = deque([rtt], maxlen=8)
        self._mean = rtt
        self._spread = rtt / 2
        self._probed_at = -inf
        self._asked_at = -inf  # the first probe since it was last heard
        self._probes: dict[int, float] = {}  # unanswered, by serial number

    @property
    def patience(self) -> float:
        least = MIN_PATIENCE if self.urgent else IDLE_PATIENCE
        return max(least, 1.5 * self._mean + 4 * self._spread)

    @property
    def asked_at(self) -> float:
        """Since when it has owed a sign of life; infinite if it owes none."""
        return self._asked_at if self._asked_at > self.heard_at else inf

    def is_suspect(self, now: float) -> bool:
        return now >= self.asked_at + self.patience

    def is_deaf(self, now: float) -> bool:
        """It may well be talking, but it has not read what we send."""
        return now - next(iter(self._probes.values()), now) > GIVE_UP_AFTER

    def probe_due_at(self, now: float, keep_alive: float) -> float:
        # A receiver speaks up too, since the sender's own probe may wait behind its data.
        quiet_since = max(min(self.heard_at, self.sent_at), self._probed_at)
        if now - self.used_at < IN_USE_FOR:
            return min(quiet_since + QUIET, self._probed_at + MEASURE_EVERY)
        if self.asked_at < inf:
            least = QUIET if self.urgent else IDLE_PATIENCE / 3
            return self._probed_at + max(least, (self._probed_at - self.asked_at) / 4)
        # The other end's probes keep the path open too; ours then only measure it now and then.
        return (
            min(max(self._probed_at, self.heard_at), self._probed_at + 5 * keep_alive) + keep_alive
        )

    def probed(self, serial: int, now: float) -> None:
        if self.asked_at == inf:
            self._asked_at = now + 1e-6  # later than whatever was heard in this same instant
        self._probed_at = now
        self._probes[serial] = now

    def answered(self, serial: int, now: float) -> None:
        if serial not in self._probes:
            return
        sample = now - self._probes[serial]
        # Probes that queued up during one stall would all tell of it; one is enough.
        self._probes.clear()
        if len(self._samples) < 3:  # the first ones may have waited for a join, not for the line
            self._mean, self._spread = min(self._mean, 2 * sample), min(self._spread, sample)
        self._samples.append(sample)
        self.rtt = min(self._samples)
        sample = min(sample, 2 * self.patience)  # a blackout is not a round trip
        self._spread += (abs(sample - self._mean) - self._spread) / 4
        self._mean += (sample - self._mean) / 8
