"""One direction of a flow, at its receiving end: order, duplicates and credit."""

from heapq import heappop, heappush

from tunnel.limits import FIRST_WINDOW, FRAME_UPKEEP, MAX_EARLY_FRAMES
from tunnel.protocol.budget import Budget
from tunnel.protocol.reasons import ProtocolError


class Inbound:
    __slots__ = (
        "_budget",
        "_consumed",
        "_early",
        "_end",
        "_wish",
        "credit",
        "early_bytes",
        "finished",
        "received",
        "window",
    )

    def __init__(self, budget: Budget) -> None:
        self.received = 0  # all below this offset has arrived
        self.credit = FIRST_WINDOW  # the sender may send all below this one
        self.window = FIRST_WINDOW
        self.finished = False
        self.early_bytes = 0
        self._budget = budget
        self._consumed = 0
        self._wish = FIRST_WINDOW
        self._early: list[tuple[int, bytes]] = []
        self._end: int | None = None

    @property
    def is_consumed(self) -> bool:
        """The user's socket has taken every byte, up to the end."""
        return self._consumed == self._end

    def take(self, offset: int, data: bytes, wish: int) -> bytes:
        """The bytes that are now in order, each of them once."""
        end = offset + len(data)
        if end > self.credit:
            raise ProtocolError(f"data up to offset {end} ignores the credit, {self.credit}")
        if self._end is not None and end > self._end:
            raise ProtocolError("data after the end of the flow")
        self._wish = wish
        if offset == self.received and not self._early and self._end is None:
            self.received = end
            return data
        if offset > self.received:
            self._hold(offset, data)
            return b""
        parts = [self._trim(offset, data)]
        while self._early and self._early[0][0] <= self.received:
            offset, data = heappop(self._early)
            self.early_bytes -= len(data)
            parts.append(self._trim(offset, data))
        self._finish_if_whole()
        return b"".join(parts)

    def end_at(self, offset: int) -> None:
        if self._end not in (None, offset) or offset > self.credit:
            raise ProtocolError(f"a FIN at the impossible offset {offset}")
        self._end = offset
        self._finish_if_whole()

    def consume(self, count: int) -> None:
        """Grant credit for bytes that the user's socket took."""
        self._consumed = consumed = self._consumed + count
        # Only a reader that keeps up earns more, and credit once given is never taken back.
        if self._wish != self.window and consumed == self.received:
            self.window = self._budget.resize(self.window, max(self._wish, self.credit - consumed))
        self.credit = consumed + self.window

    def release(self) -> None:
        self.window = self._budget.resize(self.window, 0)
        self._early.clear()

    def _hold(self, offset: int, data: bytes) -> None:
        # What finds no room is sent again after the next SYNC.
        most = min(self.window // FRAME_UPKEEP, MAX_EARLY_FRAMES)
        if data and self.early_bytes + len(data) <= self.window and len(self._early) < most:
            heappush(self._early, (offset, data))
            self.early_bytes += len(data)

    def _trim(self, offset: int, data: bytes) -> bytes:
        fresh = data[self.received - offset :]
        self.received += len(fresh)
        return fresh

    def _finish_if_whole(self) -> None:
        if self._end is None or self.finished:
            return
        if self.received > self._end:
            raise ProtocolError("a FIN before the end of the data")
        if self.received == self._end:
            self.received += 1
            self.finished = True
