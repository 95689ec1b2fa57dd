"""One direction of a flow, at its sending end: what is kept until it is acknowledged."""

from tunnel.limits import FIRST_WINDOW, FRAME_UPKEEP
from tunnel.protocol.budget import Budget
from tunnel.protocol.reasons import ProtocolError
from tunnel.protocol.throttle import MIN_WINDOW, TIMED_EVERY, Throttle


class Outbound:
    __slots__ = (
        "_budget",
        "_throttle",
        "_untimed",
        "acked",
        "credit",
        "finished",
        "kept",
        "sent",
        "window",
    )

    def __init__(self, budget: Budget) -> None:
        self.sent = 0
        self.acked = 0
        self.credit = FIRST_WINDOW
        self.window = FIRST_WINDOW  # the most that is kept, and the credit that is wished for
        self.finished = False
        self.kept: list[tuple[int, bytes]] = []  # by offset; the FIN is an empty chunk
        self._budget = budget
        self._throttle: Throttle | None = None  # made on need: most flows stay small
        self._untimed = 0

    @property
    def is_held_back(self) -> bool:
        """By its path, and not by its reader or its writer."""
        return bool(self._throttle and self.sent - self.acked >= self._throttle.window)

    def change_path(self) -> None:
        if self._throttle:
            self._throttle.change_path()

    def room(self) -> int:
        """How many bytes to take from the user next."""
        if self.finished:
            return 0
        in_flight = self.sent - self.acked
        throttle = self._throttle
        if throttle is None:
            return min(MIN_WINDOW, self.credit - self.sent)
        if in_flight >= throttle.window or len(self.kept) * FRAME_UPKEEP > self.window:
            return 0
        return max(0, min(throttle.chunk, self.credit - self.sent, self.window - in_flight))

    def add(self, data: bytes, now: float) -> bool:
        """Keep `data`, and say whether its acknowledgement is wanted at once."""
        self.kept.append((self.sent, data))
        self.sent += len(data)
        self._untimed += len(data)
        if self._untimed < TIMED_EVERY:
            return False
        self._untimed = 0
        throttle = self._throttle = self._throttle or Throttle()
        throttle.sent(self.sent, self.sent - self.acked, now)
        # Twice the flight, so that credit is there before it is needed.
        if not 2 * throttle.window <= self.window <= 8 * throttle.window:
            wish = max(3 * throttle.window, self.sent - self.acked)
            self.window = self._budget.resize(self.window, wish)
        return True

    def finish(self) -> None:
        self.kept.append((self.sent, b""))
        self.sent += 1
        self.finished = True

    def acknowledge(self, offset: int, now: float) -> None:
        if offset > self.sent:
            raise ProtocolError(f"an ACK of offset {offset}, which was never sent")
        self.acked = offset
        if offset == self.sent:
            self.kept.clear()
        else:
            done = 0
            for start, data in self.kept:
                if start + (len(data) or 1) > offset:
                    break
                done += 1
            del self.kept[:done]
        if self._throttle:
            self._throttle.acked(offset, now)

    def lost_below(self, offset: int) -> list[tuple[int, bytes]]:
        if self._throttle:
            self._throttle.forget()
        return [chunk for chunk in self.kept if chunk[0] < offset]

    def release(self) -> None:
        self.window = self._budget.resize(self.window, 0)
        self.kept.clear()
