"""When the loop polls, on a made-up clock."""

import itertools
import time
from math import inf
from types import SimpleNamespace

import pytest

from tunnel.io.loop import Loop


class Events:
    """In place of epoll: each event comes so many microseconds after its wait began."""

    def __init__(self):
        self.now = self.next_at = self.polled = 0.0
        self.sleeps = 0

    def register(self, *_):
        pass

    def poll(self, timeout, _):
        if timeout:
            self.now, self.sleeps = max(self.now, self.next_at), self.sleeps + 1
        else:
            self.now, self.polled = self.now + 5e-6, self.polled + 5e-6
        return [(0, 0)] if self.now >= self.next_at else []


def run(monkeypatch, waits, *, new_sockets=False):
    loop, events = Loop(), Events()
    loop._epoll.close()
    loop._epoll, descriptors = events, itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: events.now)
        patch.setattr("os.sched_yield", lambda: None)
        for wait in itertools.islice(itertools.cycle(waits), 5000):
            events.next_at = events.now + wait / 1e6
            if new_sockets:
                loop.watch(SimpleNamespace(fileno=descriptors.__next__), print, None)
            assert loop._wait(inf)
    return events


def test_it_polls_while_answers_come_at_once(monkeypatch):
    assert run(monkeypatch, [20, 60]).sleeps < 1000


def test_it_polls_for_longer_while_connections_are_set_up(monkeypatch):
    assert run(monkeypatch, [20, 250], new_sockets=True).sleeps < 1000
    assert run(monkeypatch, [20, 2000], new_sockets=True).sleeps > 4000


@pytest.mark.parametrize("waits", [[20, 250], [20, 20, 20, 250], [150], [100_000]])
def test_it_sleeps_while_answers_take_as_long_as_etcds(monkeypatch, waits):
    events = run(monkeypatch, waits)
    assert events.polled < 0.08 * events.now
