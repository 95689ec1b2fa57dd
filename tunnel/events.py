"""What a process has to tell: each event is counted, and logged at a bounded rate."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from msgspec import Struct

# For each event and reason, so that a flood cannot fill a disk or hide the other kinds.
LINES_PER_SECOND = {logging.INFO: 100, logging.WARNING: 5}
BURST = 200
REMEMBERED = 20

_log = logging.getLogger("tunnel")


class Problem(Struct, frozen=True):
    time: float  # seconds since the epoch
    event: str
    message: str
    fields: dict[str, str]


class Events:
    """`event` is a fixed snake_case name. Fields `node` and `reason` have a meaning here:
    a warning becomes its node's last error, and counts are kept by event and reason.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        self.problems: list[Problem] = []
        self.last_error: dict[str, Problem] = {}
        self._clock = clock
        self._free_at: dict[tuple[str, str], float] = {}
        self._left_out: Counter[tuple[str, str]] = Counter()

    def count(self, event: str, reason: str = "") -> None:
        """For what is too common on the open internet to deserve a line."""
        self.counts[event, reason] += 1

    def info(self, event: str, message: str, **fields: object) -> None:
        self._report(logging.INFO, event, message, fields)

    def warn(self, event: str, message: str, **fields: object) -> None:
        """Pass `node` only for a node in the directory, and never for what a stranger did."""
        problem = Problem(time.time(), event, message, {k: str(v) for k, v in fields.items()})
        if self.problems and self.problems[-1].message == message:
            self.problems.pop()
        self.problems.append(problem)
        if len(self.problems) > REMEMBERED:  # a flood pushes out only its own kind
            kinds = [each.event for each in self.problems]
            del self.problems[kinds.index(max(kinds, key=Counter(kinds).__getitem__))]
        if "node" in fields:
            self.last_error[problem.fields["node"]] = problem
        self._report(logging.WARNING, event, message, fields)

    def _report(self, level: int, event: str, message: str, fields: dict[str, object]) -> None:
        kind = event, str(fields.get("reason", ""))
        self.counts[kind] += 1
        now, rate = self._clock(), LINES_PER_SECOND[level]
        free_at = max(self._free_at.get(kind, now), now)
        if free_at - now >= BURST / rate:
            self._left_out[kind] += 1
            return
        self._free_at[kind] = free_at + 1 / rate
        if left_out := self._left_out.pop(kind, 0):
            fields["lines_left_out"] = left_out
        _log.log(level, "%s", message, extra={"event": event, "fields": fields})
