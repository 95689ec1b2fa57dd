"""A program that carries packets between two tun devices: late, slowly, or not at all.

Its arguments are the two descriptors. Each line of its input sets new conditions, and is answered
with an empty line once they hold. It needs only the standard library, and starts without `site`.
"""

import contextlib
import ctypes
import json
import os
import random
import select
import sys
from heapq import heappop, heappush
from itertools import count
from time import monotonic, sleep

LARGEST_PACKET = 65536 + 64
VIRTIO_HEADER = 10
BATCH = 128  # packets read before those that are due get their turn
# Waking for each packet costs more than carrying it, so a crowded line works in ticks.
CROWD, TICK_SECONDS = 100, 0.0004
PR_SET_TIMERSLACK = 29


class Direction:
    def __init__(self, source, sink):
        self.source, self.sink = source, sink
        self.random = random.Random(source < sink)
        self.in_flight = []  # (when due, serial number, packet)
        self.serials = count()
        self.wire_free_at = self.last_due = 0.0
        self.configure()

    def configure(self, delay=0, jitter=0, loss=0, bytes_per_second=0, queue=0, reorder=False):
        self.delay, self.jitter, self.loss = delay, jitter, loss
        self.bytes_per_second, self.queue, self.reorder = bytes_per_second, queue, reorder

    def receive(self):
        for _ in range(BATCH):
            try:
                packet = os.read(self.source, LARGEST_PACKET)
            except BlockingIOError:
                return
            if self.loss and self.random.random() < self.loss:
                continue
            due = monotonic()
            if self.bytes_per_second:
                if self.wire_free_at - due > self.queue:
                    continue
                sending = (len(packet) - VIRTIO_HEADER) / self.bytes_per_second
                due = self.wire_free_at = max(due, self.wire_free_at) + sending
            due += self.delay
            if self.jitter:
                due += self.random.random() * self.jitter
            if not self.reorder:
                due = self.last_due = max(due, self.last_due)
            heappush(self.in_flight, (due, next(self.serials), packet))

    def deliver(self):
        now, in_flight = monotonic(), self.in_flight
        while in_flight and in_flight[0][0] <= now:
            os.write(self.sink, heappop(in_flight)[2])


def main(one, other):
    ctypes.CDLL(None).prctl(PR_SET_TIMERSLACK, 1)
    with contextlib.suppress(PermissionError):  # keeps time while the programs under test are busy
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    # select() alone sleeps for less than a millisecond, and it takes only low descriptors.
    one, other = os.dup(one), os.dup(other)
    directions = {one: Direction(one, other), other: Direction(other, one)}
    watched = [0, one, other]
    while True:
        due = [each.in_flight[0][0] for each in directions.values() if each.in_flight]
        timeout = max(0.0, min(due) - monotonic()) if due else None
        if sum(len(each.in_flight) for each in directions.values()) > CROWD:
            sleep(TICK_SECONDS)
            timeout = 0.0
        for ready in select.select(watched, [], [], timeout)[0]:
            if ready:
                directions[ready].receive()
            elif line := sys.stdin.readline():
                for direction in directions.values():
                    direction.configure(**json.loads(line))
                print(flush=True)
            else:
                return
        for direction in directions.values():
            direction.deliver()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
