"""What a process has to tell: each event is counted, and logged at a bounded rate."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable

from msgspec import Struct

LINES_PER_SECOND = 5  # for each kind of event, so a flood cannot fill a disk or hide other kinds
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
        self.problems: deque[Problem] = deque(maxlen=REMEMBERED)
        self.last_error: dict[str, Problem] = {}
        self._clock = clock
        self._free_at: dict[str, float] = {}
        self._left_out: Counter[str] = Counter()

    def info(self, event: str, message: str, **fields: object) -> None:
        self._report(logging.INFO, event, message, fields)

    def warn(self, event: str, message: str, **fields: object) -> None:
        """Pass `node` only for a node in the directory: a stranger's word must not grow a table."""
        problem = Problem(time.time(), event, message, {k: str(v) for k, v in fields.items()})
        if self.problems and self.problems[-1].message == message:
            self.problems.pop()
        self.problems.append(problem)
        if "node" in fields:
            self.last_error[problem.fields["node"]] = problem
        self._report(logging.WARNING, event, message, fields)

    def _report(self, level: int, event: str, message: str, fields: dict[str, object]) -> None:
        self.counts[event, str(fields.get("reason", ""))] += 1
        now = self._clock()
        free_at = max(self._free_at.get(event, now), now)
        if free_at - now >= BURST / LINES_PER_SECOND:
            self._left_out[event] += 1
            return
        self._free_at[event] = free_at + 1 / LINES_PER_SECOND
        if left_out := self._left_out.pop(event, 0):
            fields["lines_left_out"] = left_out
        _log.log(level, "%s", message, extra={"event": event, "fields": fields})
