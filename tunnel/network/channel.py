"""The packets to and from one peer: bundled, paced and reported on, but never sent again.

A payload is a header and a bundle of whole packets. What the path has no room for waits here,
where connections take turns.
"""

import struct
from collections.abc import Callable
from math import inf

from tunnel.network.fair_queue import FairQueue
from tunnel.network.limits import (
    EXPRESS_ROOM,
    MAX_EXPRESS,
    MAX_PROBE_WAIT,
    MAX_WAIT,
    MIN_PEER_QUEUE,
    MIN_PROBE_WAIT,
)
from tunnel.network.pacer import COUNTS, MICROSECONDS, Pacer
from tunnel.network.packet import split
from tunnel.protocol.quiet import quiet_from

# This bundle's mark; then a report: the mark that came, when, and the count of bundles until then.
# A mark of 0 is none.
HEADER = struct.Struct("!IIIH")
_NO_REPORT = (0, 0, 0)


class Channel:
    """Append to `fresh`. Call `poll` after that, after `receive`, and at `deadline`."""

    def __init__(self, first_mark: int, dropped: Callable[[str, int], None]) -> None:
        self.fresh: list[bytes] = []
        self.queue = FairQueue()
        self.deadline = self._probe_at = inf
        self._dropped = dropped
        self._pacer = Pacer(first_mark)
        self._probe_wait = MIN_PROBE_WAIT
        self._expired_at = self._quiet_from = 0.0
        self._count = 0
        self._report = _NO_REPORT

    def receive(self, payload: bytes, now: float) -> None:
        """Take in the header."""
        mark, reported, arrived_at, count = HEADER.unpack_from(payload)
        if len(payload) > HEADER.size:
            self._count += 1
        if mark:
            self._report = (mark, int(now * 1e6) % MICROSECONDS, self._count % COUNTS)
        if reported and self._pacer.on_report(reported, arrived_at, count, now):
            self._probe_wait = MIN_PROBE_WAIT

    def poll(self, now: float) -> list[bytes]:
        """The payloads to send now."""
        pacer, queue = self._pacer, self.queue
        room, limit = min(pacer.window - pacer.in_flight, pacer.pace.room(now)), pacer.bundle_limit
        packets, self.fresh = self.fresh, []
        size = sum(map(len, packets))
        if size <= limit and size < room and not queue.size:
            payloads = [self._payload(packets, size, now)] if size else []
        else:
            packets = [
                part
                for whole in packets
                for part in (split(whole, limit) if len(whole) > limit else (whole,))
            ]
            if queue.size or size >= room:
                packets = self._take_turns(packets, room, now)
            payloads = self._bundle(packets, limit, now) if packets else []
        if not queue.size:
            self._probe_at = inf
        elif payloads or self._probe_at == inf:
            self._probe_at = now + 2 * pacer.rtt + self._probe_wait
        elif now >= self._probe_at:  # the last marks or their reports were lost
            self._probe_wait = min(2 * self._probe_wait, MAX_PROBE_WAIT)
            self._probe_at = now + min(2 * pacer.rtt, MAX_PROBE_WAIT) + self._probe_wait
            payloads.append(self._header(pacer.mark(now)))
        is_paced = queue.size and pacer.in_flight < pacer.window
        self.deadline = pacer.pace.next_at if is_paced else self._probe_at
        if self._report is not _NO_REPORT:
            payloads.append(self._header(0))
        return payloads

    def is_quiet(self, payload: bytes, now: float) -> bool:
        """Whether so little is being sent that `payload` may go twice, as a heartbeat should."""
        self._quiet_from = quiet_from(self._quiet_from, len(payload), now)
        return self._quiet_from <= now

    def _take_turns(self, packets: list[bytes], room: float, now: float) -> list[bytes]:
        queue, taken = self.queue, []
        if now > self._expired_at + MAX_WAIT / 4:
            self._expired_at = now
            if expired := queue.expire(now - MAX_WAIT):
                self._dropped("too_old", expired)
        for packet in packets:
            express = len(packet) <= MAX_EXPRESS and room > -EXPRESS_ROOM
            if express and not queue.holds_connection_of(packet):
                taken.append(packet)
                room -= len(packet)
            else:
                queue.push(packet, now)
        while room > 0 and queue.size:
            taken.append(packet := queue.pop())
            room -= len(packet)
        if room <= 0:
            self._pacer.control.on_window_full(now)
        if surplus := queue.shrink_to(max(MIN_PEER_QUEUE, int(self._pacer.window))):
            self._dropped("queue_full", surplus)
        return taken

    def _bundle(self, packets: list[bytes], limit: int, now: float) -> list[bytes]:
        payloads = []
        start = size = 0
        for index, packet in enumerate(packets):
            if size and size + len(packet) > limit:
                payloads.append(self._payload(packets[start:index], size, now))
                start, size = index, 0
            size += len(packet)
        payloads.append(self._payload(packets[start:], size, now))
        return payloads

    def _payload(self, packets: list[bytes], size: int, now: float) -> bytes:
        return b"".join([self._header(self._pacer.on_sent(size, now)), *packets])

    def _header(self, mark: int) -> bytes:
        report, self._report = self._report, _NO_REPORT
        return HEADER.pack(mark, *report)
