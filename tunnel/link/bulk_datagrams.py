"""Carries fast flows on a QUIC connection's datagram pipe, at a fraction of its streams' cost.

The other end confirms each frame on the stream of its PONGs. So a frame is lost if it is still
unconfirmed when a later frame or probe is answered, and it is then sent again. The window follows
CUBIC (RFC 9438). A frame is lost with any one of its pieces, so where loss keeps the window small,
streams take over for a while.
"""

from collections import deque
from itertools import takewhile
from math import cbrt, inf

from tunnel.limits import KIB, MAX_WINDOW, SAFE_DATAGRAM
from tunnel.link.datagrams import UNORDERED
from tunnel.protocol.frames import RECEIPT, Frame

_FIRST_WINDOW, _LEAST_WINDOW = 128 * KIB, 64 * KIB
_KEPT, _GROWTH = 0.7, 0.4 * SAFE_DATAGRAM  # CUBIC's beta and C
_PAUSE = 20.0

_Name = tuple[int, int, int, int]


def receipt_for(frame: Frame) -> Frame:
    return Frame(RECEIPT, 0, 0, 0, frame.flow, frame.offset, frame.peer, frame.credit)


def _name_in(receipt: Frame) -> _Name:
    return receipt.flow, receipt.offset, receipt.ack, receipt.credit


class BulkDatagrams:
    def __init__(self) -> None:
        self.size = 0  # of the payloads that wait or are in flight
        self._window: float = _FIRST_WINDOW
        self._paused_until = -inf
        self._waiting: deque[tuple[int, Frame]] = deque()  # each with the key of its stream
        self._in_flight: dict[_Name, tuple[int, Frame, float]] = {}  # and when it left
        self._in_flight_bytes = 0
        self._lost_at, self._window_at_loss = -inf, inf  # infinite in slow start

    def add(self, key: int, frame: Frame) -> None:
        self._waiting.append((key, frame))
        self.size += len(frame.payload)

    def take_next(self, now: float) -> tuple[int, Frame] | None:
        """A frame that may leave now, and the key under which to send it."""
        is_paused = now < self._paused_until
        if not self._waiting or (self._in_flight_bytes >= self._window and not is_paused):
            return None
        key, frame = self._waiting.popleft()
        name = _name_in(receipt_for(frame))
        if is_paused or name in self._in_flight:
            self.size -= len(frame.payload)
            return key, frame
        self._in_flight[name] = key, frame, now
        self._in_flight_bytes += len(frame.payload)
        return UNORDERED, frame

    def on_receipt(self, receipt: Frame, now: float) -> None:
        if (name := _name_in(receipt)) not in self._in_flight:
            return
        self._lose(list(takewhile(name.__ne__, self._in_flight)), now)
        _, frame, sent_at = self._in_flight.pop(name)
        self._in_flight_bytes -= (size := len(frame.payload))
        self.size -= size
        if self._waiting and sent_at >= self._lost_at:
            self._window = min(self._window + size, self._goal(size, now), MAX_WINDOW)

    def on_probe_answered(self, asked_at: float, now: float) -> None:
        flight = self._in_flight
        self._lose(list(takewhile(lambda name: flight[name][2] < asked_at, flight)), now)

    def _goal(self, confirmed: int, now: float) -> float:
        if (before := self._window_at_loss) == inf:
            return inf
        back_at = self._lost_at + cbrt(before * (1 - _KEPT) / _GROWTH)
        as_reno = self._window + SAFE_DATAGRAM * confirmed / self._window
        return max(before + _GROWTH * (now - back_at) ** 3, as_reno)

    def _lose(self, names: list[_Name], now: float) -> None:
        for key, frame, sent_at in map(self._in_flight.pop, reversed(names)):
            self._waiting.appendleft((key, frame))
            self._in_flight_bytes -= len(frame.payload)
            if sent_at >= self._lost_at:
                self._lost_at, self._window_at_loss = now, self._window
                self._window *= _KEPT
        if self._window < _LEAST_WINDOW:
            self._window, self._window_at_loss = _FIRST_WINDOW, inf
            self._paused_until = now + _PAUSE
