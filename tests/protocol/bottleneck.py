"""A line with a drop-tail queue each way, packet by packet, and TCP and real flows across it."""

import itertools
import random
from collections import deque
from heapq import heappop, heappush
from math import inf

from tunnel.limits import PEER_BUDGET, SWEEP
from tunnel.protocol.budget import Budget
from tunnel.protocol.flow import Flow
from tunnel.protocol.frames import ACK, HEADER_SIZE
from tunnel.protocol.throttle import Throttle

SEGMENT, HEADERS = 1448, 52
PAUSE_EVERY = 0.04
ENDLESS = 1 << 50


class Direction:
    def __init__(self, line):
        self.line = line
        self.free_at = self._last_arrival = 0.0

    def queue(self):
        return max(0.0, self.free_at - self.line.now)

    def carry(self, size):
        """When a packet that leaves now arrives, or None if it is dropped."""
        line = self.line
        if self.queue() > line.buffer:
            return None
        self.free_at = max(self.free_at, line.now) + (size + HEADERS) / line.rate
        late = line.random.random() * line.jitter if line.jitter else 0
        self._last_arrival = max(self._last_arrival, self.free_at + line.rtt / 2 + late)
        return self._last_arrival


class Line:
    def __init__(self, mbit=20, rtt=0.04, buffer=0.3, jitter=0.0, seed=0):
        self.rate, self.rtt, self.buffer = mbit * 1e6 / 8, rtt, buffer
        self.jitter = jitter
        self.now = 0.0
        self.random = random.Random(seed)
        self.up, self.down = Direction(self), Direction(self)
        self._events = []
        self._serials = itertools.count()

    def at(self, when, action, *arguments):
        heappush(self._events, (when, next(self._serials), action, arguments))

    def run(self, seconds):
        end, events = self.now + seconds, self._events
        while events and events[0][0] <= end:
            self.now, _, action, arguments = heappop(events)
            action(*arguments)
        self.now = end

    def measure(self, seconds, *senders):
        """The upward queue every 10 ms, sorted, and each sender's share of the line."""
        before, queues = [each.delivered for each in senders], []
        for _ in range(round(seconds * 100)):
            self.run(0.01)
            queues.append(self.up.queue())
        moved = [each.delivered - was for each, was in zip(senders, before, strict=True)]
        return sorted(queues), [each / seconds / self.rate for each in moved]


class Tcp:
    """Cubic (RFC 9438) with no pacing. It delivers in order, and mends a loss in a round trip."""

    def __init__(self, line, way, *, restarts=False):
        """With `restarts`, it takes new slow starts behind a queue, as `io/congestion.py` does."""
        self.line, self.way = line, way
        self._restart_at = 0.0 if restarts else inf
        self.back = line.down if way is line.up else line.up
        self.written = self.sent = self.delivered = 0
        self._messages = deque()  # where each ends, and what to call when it has arrived
        self._early = {}
        self._lost = deque()
        self._flying = 0
        self._window, self._threshold, self._peak = 10.0, inf, 0.0
        self._cut_at = self._full_at = -inf

    def write(self, size, on_arrival=None):
        self.written += size
        if on_arrival:
            self._messages.append((self.written, on_arrival))
        self._send()
        return self

    def stop(self):
        self.written = self.sent

    def _send(self):
        line = self.line
        while self._lost or self.sent < self.written:
            if self._flying >= self._window:
                self._full_at = line.now
                if line.now >= self._restart_at and self.way.queue() + self.back.queue() > 0.02:
                    self._restart_at, self._threshold = line.now + 3, inf
                return
            if self._lost:
                start, end = self._lost.popleft()
            else:
                start, end = self.sent, min(self.sent + SEGMENT, self.written)
                self.sent = end
            self._flying += 1
            if arrival := self.way.carry(end - start):
                line.at(arrival, self._arrive, start, end, line.now)
            else:
                noticed = line.now + line.rtt + self.way.queue() + self.back.queue()
                line.at(noticed, self._on_loss, start, end, line.now)

    def _arrive(self, start, end, sent_at):
        line = self.line
        line.at(line.now + self.back.queue() + line.rtt / 2, self._on_ack, sent_at)
        self._early[start] = end
        while self.delivered in self._early:
            self.delivered = self._early.pop(self.delivered)
        while self._messages and self._messages[0][0] <= self.delivered:
            self._messages.popleft()[1]()

    def _on_ack(self, sent_at):
        self._flying -= 1
        if self._full_at >= sent_at > self._cut_at:
            if self._window < self._threshold:
                self._window += 1
            else:
                plateau = (self._peak * 0.3 / 0.4) ** (1 / 3)
                goal = 0.4 * (self.line.now - self._cut_at - plateau) ** 3 + self._peak
                self._window += min(max(goal - self._window, 0.5) / self._window, 0.5)
        self._send()

    def _on_loss(self, start, end, sent_at):
        self._flying -= 1
        self._lost.append((start, end))
        if sent_at > self._cut_at:
            self._cut_at, self._peak = self.line.now, self._window
            self._window = self._threshold = max(2.0, 0.7 * self._window)
        self._send()


def cubic(line, way):
    return Tcp(line, way).write(ENDLESS)


class Path:
    """A sender's throttle, and the clocks of its two ends, which by default are its own."""

    def __init__(self, line, *, drift=0.0, stamps=True, here=None, there=None, pause=0.0):
        """On a busy host its frames are held up now and then, for `pause` on average."""
        self.line, self.stamps = line, stamps
        self.paused_until = 0.0
        self.throttle = Throttle()
        self.transfers = []
        here, there = (each or line.random.uniform(1, 1e6) for each in (here, there))
        self.here = lambda: here + line.now
        self.there = lambda: there + line.now * (1 + drift)
        self._sweep()
        if pause:
            self._pause(pause)

    def transfer(self, size=ENDLESS):
        self.transfers.append(transfer := Transfer(self, len(self.transfers)))
        transfer.write(size)
        return transfer

    def give_turns(self):
        while (number := self.throttle.next_turn()) is not None:
            self.transfers[number].read()

    def resume_later(self):
        """Timers are up to a millisecond late."""
        line, wait = self.line, self.throttle.resume_at - self.here()
        if wait < inf:
            line.at(line.now + max(wait, 0) + 0.001 * line.random.random(), self._resume)

    def _resume(self):
        self.throttle.on_time(self.here())
        self.give_turns()

    def _pause(self, mean):
        line = self.line
        self.paused_until = line.now + line.random.expovariate(1 / mean)
        line.at(self.paused_until + line.random.expovariate(1 / PAUSE_EVERY), self._pause, mean)

    def _sweep(self):
        for transfer in self.transfers:
            transfer.sender.tick(self.here())
            transfer.receiver.tick(self.there())
        self.give_turns()
        self.line.at(self.line.now + SWEEP, self._sweep)


class Transfer:
    """A flow up the line, on a TCP connection of its own, whose user has `left` bytes to send."""

    def __init__(self, path, number):
        self.path, self.left, self.is_cut = path, 0, False
        line = path.line
        self._up, self._down = Tcp(line, line.up, restarts=True), Tcp(line, line.down)
        self.sender = Flow(number, b"", Budget(PEER_BUDGET), path.throttle, self._out, path.here())
        self.receiver = Flow(number, b"", Budget(PEER_BUDGET), Throttle(), self._back, path.there())
        self.sender.accept()
        self.receiver.accept()

    @property
    def delivered(self):
        return self.receiver.inbound.received

    def write(self, size):
        self.left += size
        self.read()

    def read(self):
        while self.left and (size := min(self.left, self.sender.outbound.room())):
            self.left -= size
            self.sender.send(bytes(size), self.path.here())
            self.path.resume_later()

    def _out(self, frame):
        line, size = self.path.line, HEADER_SIZE + len(frame.payload)
        if not self.is_cut:
            leaves = max(line.now, self.path.paused_until)
            line.at(leaves, self._up.write, size, lambda: self._receive(frame))

    def _receive(self, frame):
        self.receiver.inbound.consume(len(self.receiver.receive(frame, self.path.there())))
        self.receiver.answer()

    def _back(self, frame):
        if frame.kind == ACK and not self.path.stamps:
            frame.offset = 0
        line = self.path.line
        # Each end's process takes a moment to wake.
        late = line.random.expovariate(1 / 0.0002)
        self._down.write(HEADER_SIZE, lambda: line.at(line.now + late, self._hear, frame))

    def _hear(self, frame):
        self.sender.receive(frame, self.path.here())
        self.path.give_turns()
        self.read()
