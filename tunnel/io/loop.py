"""The one epoll loop that moves bytes by callbacks, with trio as its guest in the same thread."""

import os
import random
import select
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable
from io import FileIO
from math import inf
from typing import Any, TypeVar

import trio

from tunnel.events import Events
from tunnel.io.timers import Callback, Scheduler
from tunnel.limits import MIB

Result = TypeVar("Result")

_READ, _WRITE = select.EPOLLIN, select.EPOLLOUT
_TROUBLE = select.EPOLLERR | select.EPOLLHUP
_BATCH = 64  # sockets per turn, so that timers and sends are not kept waiting
_LONGEST_WAIT = 3600.0
_FAULT_PAUSE = 0.1
# Polling lasts while nearly every wait is over within _POLL, which etcd's own answers are not. A
# process that sleeps has longer waits, so after many under _SHORT_SLEEP it tries polling again.
_POLL, _SHORT_SLEEP = 0.0001, 0.0003
_SETTING_UP = 0.001  # after a new socket; the other end takes longer over such a turn too
_MOST_CREDIT, _HIT, _MISS = 600, 4, -40  # a short sleep earns 1
_HEAP_BELOW = 4 * MIB


class Loop(Scheduler):
    def __init__(self, events: Events | None = None) -> None:
        """An exception in a callback goes to `events`, and ends nothing else."""
        super().__init__(time.monotonic(), random.SystemRandom(), events or Events())
        self._epoll = select.epoll()
        self._watched: dict[int, tuple[Callback | None, Callback | None, Callback | None]] = {}
        self._dropped: set[int] = set()
        self._credit, self._polls = 0, False
        self._added_at = -inf
        # Once glibc has freed a block this large, it serves smaller ones from its heap. Otherwise
        # it would map, fault in and unmap the buffer of every large read.
        bytes(_HEAP_BELOW)

    def watch(
        self,
        sock: socket.socket | FileIO,
        on_readable: Callback | None,
        on_writable: Callback | None,
        on_hangup: Callback | None = None,
        *,
        edge: bool = False,
    ) -> None:
        """Replace the callbacks of `sock`. Pass none before closing it.

        An error or a hang-up goes to the first callback that is given. With `edge`, each is
        called only for what is new since this call.
        """
        descriptor = sock.fileno()
        known = descriptor in self._watched
        if on_readable or on_writable or on_hangup:
            mask = (_READ if on_readable else 0) | (_WRITE if on_writable else 0)
            mask |= select.EPOLLET if edge else 0
            if known:
                self._epoll.modify(descriptor, mask)
            else:
                self._epoll.register(descriptor, mask)
                self._added_at = self.now
            self._watched[descriptor] = (on_readable, on_writable, on_hangup)
        elif known:
            self._epoll.unregister(descriptor)
            del self._watched[descriptor]
            self._dropped.add(descriptor)

    def run(self, main: Callable[[], Awaitable[Result]]) -> Result:
        """Run `main` under trio, and the callbacks beside it, until it returns."""
        bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        steps: deque[Callback] = deque()
        outcomes: list[Any] = []

        def schedule(step: Callback) -> None:
            steps.append(step)
            os.eventfd_write(bell, 1)

        def step_trio() -> None:
            os.eventfd_read(bell)
            for _ in range(len(steps)):
                steps.popleft()()

        self._epoll.register(bell, _READ)
        self._watched[bell] = (step_trio, None, None)
        self.now = time.monotonic()
        trio.lowlevel.start_guest_run(
            main, run_sync_soon_threadsafe=schedule, done_callback=outcomes.append
        )
        due_at = self.now
        while not outcomes:
            due_at = self._turn(due_at)
        os.close(bell)
        self._epoll.close()
        result: Result = outcomes[0].unwrap()
        return result

    def _wait(self, due_at: float) -> list[tuple[int, int]]:
        """While events come very close together, look for the next one instead of sleeping.
        Waking an idle core can cost more than the rest of a round trip.
        """
        poll, clock = self._epoll.poll, time.monotonic
        began = now = clock()
        ready = []
        if polls := self._polls:
            longest = _SHORT_SLEEP if began < self._added_at + _SETTING_UP else _POLL
            until = min(due_at, began + longest)
            while not (ready := poll(0, _BATCH)) and (now := clock()) < until:
                os.sched_yield()
            self._credit = min(self._credit + (_HIT if ready else _MISS), _MOST_CREDIT)
            self._polls = self._credit > 0
        if not ready:
            ready = poll(min(due_at - now, _LONGEST_WAIT) if due_at > now else 0, _BATCH)
        self.now = now = clock()
        if not polls and now - began < _SHORT_SLEEP:
            self._credit += 1
            self._polls = self._credit >= _MOST_CREDIT
        return ready

    def _turn(self, due_at: float) -> float:
        ready = self._wait(due_at)
        watched, dropped = self._watched, self._dropped
        dropped.clear()
        for descriptor, mask in ready:
            # An earlier callback may have closed it, and a new socket may have its number.
            if descriptor in dropped:
                continue
            on_readable, on_writable, on_hangup = watched[descriptor]
            try:
                if mask & _TROUBLE:
                    callback = on_readable or on_writable or on_hangup
                elif mask & _WRITE and on_writable:
                    on_writable()
                    readable = mask & _READ and descriptor not in dropped
                    callback = watched[descriptor][0] if readable else None
                else:
                    callback = on_readable if mask & _READ else None
                if callback:
                    callback()
            except Exception as error:
                self._on_fault(descriptor, error)
        return self.run_due()

    def _on_fault(self, descriptor: int, error: Exception) -> None:
        """The socket rests, so that a fault that recurs cannot take all the time."""
        self.events.fault(error)
        if callbacks := self._watched.get(descriptor):
            mask = (_READ if callbacks[0] else 0) | (_WRITE if callbacks[1] else 0)

            def resume() -> None:
                if self._watched.get(descriptor) is callbacks:
                    self._epoll.modify(descriptor, mask)

            self._epoll.modify(descriptor, select.EPOLLET)
            self.call_later(_FAULT_PAUSE, resume)
