"""Collects the outcome of every request, from any thread."""

import threading
import time
from collections import Counter, defaultdict

from hdrh.histogram import HdrHistogram
from msgspec import Struct

from tunnel.bench.limits import LATE

_HOUR_IN_MICROSECONDS = 3_600_000_000
_SIGNIFICANT_DIGITS = 3


class Progress(Struct, frozen=True):
    finished: int
    errors: int
    slowest_ms: float  # since the last look


def _new_histogram() -> HdrHistogram:
    return HdrHistogram(1, _HOUR_IN_MICROSECONDS, _SIGNIFICANT_DIGITS)


class Tally:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slowest = 0.0
        self.microseconds = _new_histogram()
        self.by_operation: dict[str, HdrHistogram] = defaultdict(_new_histogram)
        self.errors: Counter[str] = Counter()
        self.queued = 0  # fell due while every connection was busy
        self.late = 0  # had a free connection, and still started late
        self.worst_lag = 0.0

    def started(self, *, queued_for: float, lag: float) -> None:
        with self._lock:
            self.queued += queued_for > LATE
            self.late += lag > LATE
            self.worst_lag = max(self.worst_lag, lag)

    def answered(self, operation: str, due: float) -> None:
        latency = time.monotonic() - due
        # The histogram would silently drop a value past its range.
        value = min(round(latency * 1e6), _HOUR_IN_MICROSECONDS)
        with self._lock:
            self.microseconds.record_value(value)
            self.by_operation[operation].record_value(value)
            self._slowest = max(self._slowest, latency)

    def failed(self, cause: str) -> None:
        with self._lock:
            self.errors[cause] += 1

    def progress(self) -> Progress:
        with self._lock:
            slowest, self._slowest = self._slowest, 0.0
            errors = self.errors.total()
            return Progress(self.microseconds.get_total_count() + errors, errors, slowest * 1000)
