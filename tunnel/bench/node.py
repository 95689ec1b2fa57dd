"""A node as the target: echoes from its agent's built-in responder."""

import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from tunnel.bench.recorder import Recorder
from tunnel.bench.target import Load
from tunnel.errors import TunnelError, describe
from tunnel.exits.responder import RECEIPT_BYTES, SINK

_BULK_PIECE = bytes(64 * 1024)


class NodeTarget:
    kind = "node"

    def __init__(self, name: str, open_flow: Callable[[], socket.socket], load: Load) -> None:
        self.name = name
        self._open_flow = open_flow
        self._load = load
        self._dial(b"?").close()

    def connect(self, recorder: Recorder) -> "_EchoConnection":
        return _EchoConnection(lambda: self._dial(b"?"), os.urandom(self._load.size), recorder)

    def close(self) -> None:
        """The responder keeps nothing."""

    def _dial(self, greeting: bytes) -> socket.socket:
        sock = self._open_flow()
        sock.settimeout(self._load.timeout)
        try:
            sock.sendall(greeting)
            _expect(sock, greeting)
        except OSError as error:
            sock.close()
            raise TunnelError(
                f"{self.name} does not answer ({describe(error)}); see `tunnel status`"
            ) from error
        return sock

    def bulk(self) -> Iterator[int]:
        # Only the responder's receipts count: what was merely sent may still sit in a buffer.
        with self._dial(SINK) as sock:
            threading.Thread(target=_send_forever, args=(sock,), daemon=True).start()
            try:
                while True:
                    yield len(_receive(sock, len(_BULK_PIECE))) * RECEIPT_BYTES
            except OSError as error:
                raise TunnelError(describe(error)) from error
            finally:
                _shut_down(sock)


class _EchoConnection:
    """Sends without waiting for earlier answers, and dials again after a failure."""

    def __init__(
        self, dial: Callable[[], socket.socket], payload: bytes, recorder: Recorder
    ) -> None:
        self._dial = dial
        self._payload = payload
        self._recorder = recorder
        self._flow = _EchoFlow(dial(), payload, recorder)

    def request(self, due: float) -> None:
        if self._flow.failure:
            self._flow.close()
            try:
                self._flow = _EchoFlow(self._dial(), self._payload, self._recorder)
            except TunnelError as error:
                self._recorder.failed(str(error))
                return
        self._flow.send(due)

    def close(self) -> None:
        self._flow.close()


class _EchoFlow:
    """One socket, and the thread that matches its echoes to the requests in order."""

    def __init__(self, sock: socket.socket, payload: bytes, recorder: Recorder) -> None:
        self.failure: str | None = None
        self._sock = sock
        self._payload = payload
        self._recorder = recorder
        self._awaited: queue.SimpleQueue[float | None] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def send(self, due: float) -> None:
        self._awaited.put(due)
        try:
            self._sock.sendall(self._payload)
        except OSError as error:
            self._fail(error)

    def close(self) -> None:
        self._awaited.put(None)
        self._reader.join()
        self._sock.close()

    def _read(self) -> None:
        while (due := self._awaited.get()) is not None:
            try:
                if not self.failure:
                    _expect(self._sock, self._payload)
                    self._recorder.answered("echo", due)
                    continue
            except OSError as error:
                self._fail(error)
            self._recorder.failed(str(self.failure))

    def _fail(self, error: OSError) -> None:
        self.failure = self.failure or describe(error)
        _shut_down(self._sock)


def _receive(sock: socket.socket, at_most: int) -> bytes:
    if received := sock.recv(at_most):
        return received
    raise ConnectionError("connection closed")


def _expect(sock: socket.socket, expected: bytes) -> None:
    echo = bytearray()
    while len(echo) < len(expected):
        echo += _receive(sock, len(expected) - len(echo))
    if echo != expected:
        raise ConnectionError("the echo differs from the request")


def _send_forever(sock: socket.socket) -> None:
    with suppress(OSError):  # the reading side reports the failure
        while True:
            sock.send(_BULK_PIECE)


def _shut_down(sock: socket.socket) -> None:
    """Wake whichever thread is blocked on `sock`."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
