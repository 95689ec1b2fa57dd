"""How much may be in flight on a path: enough to fill it, with a short queue unless others fill it.

This is Copa (Arun and Balakrishnan, "Copa: Practical Delay-Based Congestion Control for the
Internet", NSDI 2018). Each sender keeps a few bytes of its own, Copa's 1/delta, in the bottleneck's
queue: its window rises while it has fewer there and falls while it has more. Senders that share a
queue thus get equal rates, and they swing together, so the queue empties every few round trips. A
queue that stays full belongs to traffic that only loss slows down, and then the sender competes.

Departures from the paper:

- The queue is measured one way, so traffic in the other direction does not slow the sender.
- A sender's own bytes are a constant plus a few milliseconds of its rate, since a process, unlike
  a kernel, is often that late. It may add the jitter, and a little when the way back has a queue.
- The window falls faster than it rises. Its pace is only a little above its rate, not twice that.
- A sudden jump in delay is a pipe that mends a loss, or a pause. The window waits it out.
- Where the delay leaps by more than the window explains, round after round, it says little. The
  window then keeps a floor, or a line with loss and jitter would starve it.
- Slow start goes on until a queue stands for two whole round trips at the same rate, since a new
  pipe has a slow start too, and a busy processor pauses.
- Before it competes, a sender drains its own queue for some seconds, as it does when the least
  delay falls. Otherwise senders that start together would compete with each other. What
  remains then counts as part of the path, if it stands still.
- Pipes hide loss, which is what steers the paper's competitive mode. Here the window grows until
  the round trip is a multiple of what others make it, and the pipe's own TCP answers loss.
- Competing ends by a pause like BBR's ProbeRTT, at whole periods of either end's clock. So all the
  paths from or to one process pause together, and see whether anybody else is left.
"""

from enum import Enum, auto
from math import inf

from tunnel.limits import KIB, MAX_CHUNK, MAX_WINDOW, MIB
from tunnel.protocol.delay import BASE_MEMORY, Delay
from tunnel.protocol.pace import LEAST_BURST, Pace

MIN_WINDOW = MIN_CHUNK = 2 * KIB  # dozens of paths fit on a home line with no queue
_FIRST_WINDOW = 32 * KIB
_FIRST_CHUNK = 8 * KIB  # large enough to be given a lane

# The queue that a sender aims at is the time for its own bytes, plus the longer of the next two.
_OWN_BYTES = 1 * KIB
_OWN_TIME = 0.002
_OWN_SHARE = 0.05  # of the round trip
# A chunk takes the longer of these, since its own passage must not look like a full queue.
_CHUNK_TIME, _CHUNK_SHARE = 0.0012, 0.3  # the share is of that time
_REVERSE_SHARE = 0.5  # of the queue on the way back; bounded, since that queue may be our own

_PACE, _HURRIED_PACE = 1.15, 2.3  # windows in a round trip; the second in slow start or to compete
# A window this large keeps a processor busy, so it may make up for pauses of this share of a trip.
_BUSY_WINDOW, _BUSY_SHARE = 4 * MIB, 1 / 3

# A dense stream smooths jitter into a queue, so it is measured while few chunks are in flight or
# there is no queue. The gain is low, or a few bursts of other senders would earn one the line.
_JITTER_TIMES, _JITTER_LESS = 8, 0.005  # its range, from the zigzag; less what other chunks cause
_JITTER_GAIN, _JITTER_KEPT = 1 / 16, 0.998  # for each sample, and each round trip

_RISE, _FALL = 0.5, 1.5  # in a round trip, as multiples of that aim; so a swing empties the queue
_STEADY_ROUNDS = 4  # of rising; then the step doubles each round, as Copa's velocity does
_GROWING = 1.25  # a rate that grew by less has met the bottleneck
_JUMP = 3  # times the aim, between two samples; no queue of ours grows so fast
_JUMP_ROUNDS, _MOST_JUMP_ROUNDS = 2, 4

_ERRATIC, _ERRATIC_GAIN = 0.2, 1 / 12  # the share of round trips in which the delay leaps
_ERRATIC_FOR = 5.0  # after the last leap; the floor itself hides most of them

_FULL_ROUNDS, _FULL_TIME = 6, 0.3  # with no empty queue, which is longer than a swing
_DRAIN = 0.25  # of the window in a round trip, at least
_DRAIN_ROUNDS, _DRAIN_TIME = 3, 3.0  # other senders' slow starts are over by then

_GOAL = 4  # times the round trip that others make; so loss, not the window, sets its share
_SHORT_QUEUE = 0.025  # may be only jitter or a busy host, so it is allowed for instead
_LONG_RTT = 0.1  # but a round trip as long as this may hide more of a queue
_SHARE_KEPT = 0.95  # in each round trip with no rival, in case one comes back
_PAUSE_EVERY = 16.0  # a pause costs two or three round trips
_RIVAL_LEFT = 0.6  # a round trip that falls to this; cubic's own retreat leaves 0.7
_STILL_FALLING = 0.9


class Mode(Enum):
    """`Copa._end_round` makes every move, but for the pause that is due."""

    DEFAULT = auto()
    DRAIN = auto()  # the window falls until the queue is empty, or proves to be another's
    PAUSE = auto()  # one chunk at a time, to measure the queue that others make
    COMPETE = auto()


class Copa:
    def __init__(self) -> None:
        self.mode = Mode.DEFAULT
        self.window: float = _FIRST_WINDOW
        self.chunk = _FIRST_CHUNK
        self._delay = Delay()
        self._full_at = -inf
        self._start_rate: float | None = 0.0  # at the last fall; None once slow start is over
        self._rose_at = self._fell_at = self._jump_ends = -inf
        self._rounds = 0  # since the mode began, or the queue was last empty
        self._since = 0.0  # and the time of that
        self._share: float = self.window  # what it had, and takes back when it competes
        self._goal = self._pause_at = 0.0  # the round trip to compete up to, and until when
        self._jitter = self._slack = self._slack_ends = 0.0
        self._others_queue = 0.0  # in the last pause
        self._leaps = self._floor = self._floor_ends = 0.0
        self._windows: list[float] = [self.window] * 3  # at the ends of the last rounds

    def on_window_full(self, now: float) -> None:
        self._full_at = now

    def set_pace(self, pace: Pace, window: float) -> None:
        """Call it after `on_ack`, with the window that is in force."""
        if rtt := self._delay.rtt:
            is_hurried = self._start_rate is not None or self.mode is Mode.COMPETE
            pace.rate = (_HURRIED_PACE if is_hurried else _PACE) * window / rtt
            pauses = _BUSY_SHARE * self._delay.base_rtt * min(window / _BUSY_WINDOW, 1)
            pace.burst = LEAST_BURST + pauses

    def on_ack(self, size: int, rtt: float, one_way: float, now: float) -> None:
        """`one_way` may be off by any constant, such as the offset between two clocks."""
        delay = self._delay
        ends_round = delay.add(size, rtt, one_way, now, self.mode is not Mode.DEFAULT)
        own = max(_OWN_TIME, _OWN_SHARE * delay.base_rtt)
        shows_jitter = self.window < _FIRST_WINDOW or delay.queue < own
        if self._start_rate is None and shows_jitter and delay.zigzag < _SHORT_QUEUE:
            jitter = _JITTER_TIMES * delay.zigzag - _JITTER_LESS
            self._jitter += (jitter - self._jitter) * _JITTER_GAIN
        noise = max(min(self._jitter, _SHORT_QUEUE), self._slack if now < self._slack_ends else 0)
        allowed = own + noise + min(_REVERSE_SHARE * delay.reverse_queue, own)
        step = self._step(allowed, now)
        if step < 0 or now < self._full_at + 2 * delay.rtt:
            self._set_window(self.window + step * size)
        else:
            self._fell_at = now  # an unused window gathers no speed
        # It stops a round trip early, so that its bytes are gone when the others look.
        if self.mode is Mode.COMPETE and now + delay.rtt > self._pause_at:
            self._enter(Mode.PAUSE, now)
        elif ends_round:
            self._end_round(allowed, now)
        starting = self._start_rate is not None and self.window > _FIRST_WINDOW
        chunk = self.window * min(max(_CHUNK_TIME, _CHUNK_SHARE * own) / delay.rtt, 0.5)
        self.chunk = int(min(max(chunk, _FIRST_CHUNK if starting else MIN_CHUNK), MAX_CHUNK))

    def _step(self, allowed: float, now: float) -> float:
        """By what part of itself the window should change in a round trip."""
        delay = self._delay
        rtt, queue = delay.rtt, delay.queue
        if self.mode is Mode.PAUSE:
            return 0
        if self.mode is Mode.COMPETE:
            return min(max(self._goal / rtt - 1, 0) / 2, 1)
        if self.mode is Mode.DRAIN:
            return -min(max(_DRAIN, queue / rtt), 0.5)
        aim = self._aim(allowed)
        if delay.jump > _JUMP * aim:
            self._jump_ends = min(now + _JUMP_ROUNDS * rtt, self._rose_at + _MOST_JUMP_ROUNDS * rtt)
        if queue <= aim:
            self._rose_at = now
            if self._start_rate is not None:
                return 1
            doublings = min(max((now - self._fell_at) / rtt - _STEADY_ROUNDS, 0), 32)
            return min(float(2**doublings) * _RISE * aim / rtt, 0.5)
        if now < self._jump_ends:
            return 0
        self._fell_at = now
        return -min(max(_FALL * aim, queue / 2) / rtt, 0.5)

    def _aim(self, allowed: float) -> float:
        return allowed + _OWN_BYTES * self._delay.rtt / self.window

    def _end_round(self, allowed: float, now: float) -> None:
        delay = self._delay
        last, before = delay.last, delay.before
        sinking = last.base < before.base - allowed < inf
        empty = allowed + _OWN_TIME  # among many senders, few see the very bottom of a swing
        self._rounds += 1
        is_default = self.mode is Mode.DEFAULT
        if is_default and self._start_rate is not None and last.queue > self._aim(allowed):
            grew = delay.best_rate > _GROWING * self._start_rate
            self._start_rate = delay.best_rate if grew else None
        self._jitter *= _JITTER_KEPT
        self._windows = [*self._windows[1:], self.window]
        explained = (max(self._windows) - min(self._windows) + self.chunk) / (delay.best_rate or 1)
        leapt = is_default and _SHORT_QUEUE + explained < abs(last.queue - before.queue) < inf
        self._leaps += (leapt - self._leaps) * _ERRATIC_GAIN
        is_starved = self._leaps > _ERRATIC and self.window < _FIRST_WINDOW
        if is_starved or (leapt and now < self._floor_ends):
            self._floor = max(_FIRST_WINDOW, 2 * delay.best_rate * delay.base_rtt)
            self._floor_ends = now + _ERRATIC_FOR
        elif now >= self._floor_ends:
            self._floor = 0.0
        if sinking and self.mode in (Mode.DRAIN, Mode.PAUSE):
            self._rounds = 0
        if self.mode is Mode.DEFAULT:
            if last.queue <= empty:
                self._rounds, self._since = 0, now
                self._share = max(self.window, _SHARE_KEPT * self._share)
            if sinking or (self._rounds >= _FULL_ROUNDS and now > self._since + _FULL_TIME):
                self._others_queue = 0.0
                self._enter(Mode.DRAIN, now)
        elif self.mode is Mode.DRAIN:
            if self._rounds >= 2 and max(last.queue, before.queue) <= empty:
                self._enter(Mode.DEFAULT, now)
            elif self._rounds >= _DRAIN_ROUNDS and now > self._since + _DRAIN_TIME:
                self._enter(Mode.PAUSE, now)
        elif self.mode is Mode.COMPETE:
            if self._rounds > 2:  # the first ones still tell of the pause
                self._share = (last.rate + before.rate) / 2 * self._goal
                if last.rtt < _RIVAL_LEFT * min(before.rtt, self._goal):
                    self._pause_at = now
                    self._enter(Mode.PAUSE, now)
        elif now < self._pause_at:
            self._rounds = 0
        elif self._rounds >= 2 and last.rtt > _STILL_FALLING * before.rtt:
            self._end_pause(now)

    def _end_pause(self, now: float) -> None:
        delay = self._delay
        rtt, queue, earlier = delay.last.rtt, delay.last.queue, delay.before.queue
        others, self._others_queue = self._others_queue, queue
        # A least delay that was found behind a queue is seldom met twice in a row.
        if max(queue, earlier) < _OWN_TIME:
            self._enter(Mode.DEFAULT, now)
        elif abs(queue - others) + abs(queue - earlier) < _OWN_TIME:
            # No queue stands so still: the way has become longer.
            self._delay, self._start_rate, self.window = Delay(), 0.0, _FIRST_WINDOW
            self._enter(Mode.DEFAULT, now)
        elif queue < _SHORT_QUEUE and rtt < _LONG_RTT:
            if not others:  # one false sample may have set the base, which will be forgotten
                self._slack, self._slack_ends = queue, now + BASE_MEMORY + rtt
            self._enter(Mode.DEFAULT, now)
        else:
            self._goal = _GOAL * rtt
            there = now + delay.last.base
            self._pause_at = now + min(-now % _PAUSE_EVERY, -there % _PAUSE_EVERY)
            self._set_window(max(self._share, _FIRST_WINDOW))
            self._enter(Mode.COMPETE, now)

    def _set_window(self, size: float) -> None:
        floor = 0 if self.mode is Mode.PAUSE else self._floor
        self.window = min(max(size, floor, MIN_WINDOW), MAX_WINDOW)

    def _enter(self, mode: Mode, now: float) -> None:
        self.mode = mode
        self._rounds, self._since, self._fell_at = 0, now, now
        if mode is Mode.PAUSE:
            self.window = MIN_WINDOW
            self._delay.begin_round(now)
