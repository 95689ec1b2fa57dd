"""Makes a user's socket show a cut flow as a reset, and never as a clean end."""

import fcntl
import socket
import sys
from contextlib import suppress

from tunnel.io.listening import LINGER_CLEAN, LINGER_RESET

_SIOCOUTQNSD, _SO_PEEK_OFF = 0x894B, 42  # Linux's numbers, which Python lacks
_TCP = (socket.AF_INET, socket.AF_INET6)


def prepare(sock: socket.socket) -> "Reader":
    """Until a clean close, whatever ends this process shows as a reset."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, LINGER_RESET)
    if sock.family == socket.AF_UNIX:
        return UnixReader(sock)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def close_cleanly(sock: socket.socket, reader: "Reader") -> None:
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, LINGER_CLEAN)
        if reader is not sock:
            sock.recv(1)  # what UnixReader left
    sock.close()


def unsent(sock: socket.socket) -> int:
    """The bytes that the kernel still holds, and that a reset would throw away."""
    if sock.family not in _TCP:
        return 0
    return int.from_bytes(fcntl.ioctl(sock, _SIOCOUTQNSD, bytes(4)), sys.byteorder)


class UnixReader:
    """A unix socket resets its peer only if it is closed with bytes unread. So this leaves the
    last byte that it has passed on in the socket, which must then be watched edge-triggered.
    """

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, 0)
        self._sock = sock
        self._left = 0

    def recv(self, size: int) -> bytes:
        if data := self._sock.recv(size, socket.MSG_PEEK):
            if done := self._left + len(data) - 1:
                self._sock.recv(done)
            self._left = 1
        return data


Reader = socket.socket | UnixReader
