"""Reading the first bytes of a connection, which name its target, within limits."""

import socket
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import Any, Protocol, TypeVar

from tunnel.entrances import limits
from tunnel.io.loop import Loop
from tunnel.io.timers import Timer
from tunnel.link.room import Room

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Flaw(StrEnum):
    MALFORMED = "malformed"
    UNSUPPORTED = "unsupported"
    OVERSIZED = "oversized"
    SLOW = "slow"
    CROWDED = "crowded"


class BadOpening(Exception):
    def __init__(self, flaw: Flaw, detail: str) -> None:
        super().__init__(detail)
        self.flaw = flaw


class Parser(Protocol[T_co]):
    @property
    def room(self) -> int:
        """How many more bytes it takes; at least 1 until `feed` has returned or raised."""

    def feed(self, data: bytes) -> T_co | None:
        """None while more is needed. Raises only BadOpening."""


class Openings:
    """The connections that have not finished their opening."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._waiting: dict[socket.socket, tuple[Timer, Callable[[Any], None]]] = {}
        self._room = Room[socket.socket](limits.MAX_OPENINGS)

    def read(
        self,
        sock: socket.socket,
        source: str,
        parser: Parser[T],
        done: Callable[[T | BadOpening], None],
    ) -> None:
        """`done` takes over `sock`. If the client hangs up first, `sock` is closed instead."""
        result: T | BadOpening | None = None
        try:
            if not (data := sock.recv(parser.room)):
                raise EOFError
            result = parser.feed(data)
        except BlockingIOError:
            pass
        except (OSError, EOFError):
            self._drop(sock)
            return
        except BadOpening as flaw:
            result = flaw
        if result is not None:
            self._forget(sock)
            done(result)
        elif sock not in self._waiting:
            self._make_room()
            timer = self._loop.call_later(limits.OPENING_TIMEOUT, partial(self._expire, sock))
            self._waiting[sock] = timer, done
            self._room.enter(sock, source)
            self._loop.watch(sock, partial(self.read, sock, source, parser, done), None)

    def close(self) -> None:
        for sock in list(self._waiting):
            self._drop(sock)

    def _make_room(self) -> None:
        if oldest := self._room.must_give_way():
            self._refuse(oldest, Flaw.CROWDED, "too many connections have yet to name their target")

    def _expire(self, sock: socket.socket) -> None:
        detail = f"it did not name its target within {limits.OPENING_TIMEOUT:g} s"
        self._refuse(sock, Flaw.SLOW, detail)

    def _refuse(self, sock: socket.socket, flaw: Flaw, detail: str) -> None:
        _, done = self._waiting[sock]
        self._forget(sock)
        done(BadOpening(flaw, detail))

    def _drop(self, sock: socket.socket) -> None:
        self._forget(sock)
        sock.close()

    def _forget(self, sock: socket.socket) -> None:
        if sock in self._waiting:
            timer, _ = self._waiting.pop(sock)
            timer.cancel()
            self._loop.watch(sock, None, None)
            self._room.leave(sock)
