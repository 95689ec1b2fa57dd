"""Listening sockets, and accepting from them through any shortage of descriptors."""

import errno
import os
import resource
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tunnel.address import ALL_ADDRESSES, Address, as_ip, of_socket
from tunnel.errors import TunnelError, describe
from tunnel.events import Events
from tunnel.io.loop import Loop
from tunnel.io.timers import Timer
from tunnel.limits import SPARE_DESCRIPTORS, TCP_KEEP_ALIVE

LINGER_RESET = struct.pack("ii", 1, 0)
LINGER_CLEAN = struct.pack("ii", 0, 0)
_BACKLOG = 4096
_ACCEPTS_PER_TURN = 32
_SHED_PER_TURN = 512
_SILENT_MS = struct.Struct("52xI")  # tcpi_last_data_recv
_PAUSE = 0.1  # when out of descriptors; the kernel's backlog holds the clients meanwhile
_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS}
_ADVICE = {
    errno.EADDRINUSE: "stop what holds the port, or choose another",
    errno.EACCES: "choose a port above 1023",
    errno.EADDRNOTAVAIL: "use an address of this host",
}


def bind(address: Address, kind: socket.SocketKind) -> socket.socket:
    """A non-blocking socket on `address`; on `::`, for IPv4 as well. Raises OSError."""
    host = address.host
    ip = as_ip(host)
    family = socket.AF_INET6 if ip and ip.version == 6 else socket.AF_INET
    try:
        sock = socket.socket(family, kind | socket.SOCK_NONBLOCK)
    except OSError as error:
        if host != ALL_ADDRESSES or error.errno != errno.EAFNOSUPPORT:
            raise
        return bind(Address("0.0.0.0", address.port), kind)
    try:
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        if kind == socket.SOCK_STREAM:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            keep_alive(sock)  # the sockets that it accepts inherit this
        sock.bind((host, address.port))
        if kind == socket.SOCK_STREAM:
            sock.listen(_BACKLOG)
    except OSError:
        sock.close()
        raise
    return sock


def bind_tcp(address: Address) -> socket.socket:
    return _bind_or_explain(address, socket.SOCK_STREAM, "TCP")


def bind_udp(address: Address) -> socket.socket:
    return _bind_or_explain(address, socket.SOCK_DGRAM, "UDP")


def _bind_or_explain(address: Address, kind: socket.SocketKind, protocol: str) -> socket.socket:
    try:
        return bind(address, kind)
    except OSError as error:
        where = f"port {address.port}" if address.host == ALL_ADDRESSES else str(address)
        advice = _ADVICE.get(error.errno or 0, "check the address and this process's limits")
        raise TunnelError(
            f"cannot listen on {protocol} {where} ({describe(error)}); {advice}"
        ) from error


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def is_reserved(sock: socket.socket, spare: int = SPARE_DESCRIPTORS) -> bool:
    """Whether it took one of the last descriptors, which are kept for links and commands."""
    # The kernel gives out the lowest free number, so all below this one are taken.
    return sock.fileno() >= descriptor_limit() - spare


def keep_reserve(*made: socket.socket) -> None:
    """Close the sockets just made, and raise OSError, if one is reserved."""
    if any(map(is_reserved, made)):
        for sock in made:
            sock.close()
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def keep_alive(sock: socket.socket) -> None:
    """The users' own keep-alives stop at the tunnel, so it must notice a host that has vanished."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, TCP_KEEP_ALIVE)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, TCP_KEEP_ALIVE)


def reset(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, LINGER_RESET)
    sock.close()


class Acceptor:
    """Owns `sock`. A client of a socket file has the source `Address("unix", 0)`.

    A client that would take one of the process's last `spare` descriptors is reset, and so is one
    that has waited over `longest_wait` to be accepted.
    """

    def __init__(
        self,
        loop: Loop,
        events: Events,
        sock: socket.socket,
        on_accept: Callable[[socket.socket, Address], None],
        *,
        spare: int = SPARE_DESCRIPTORS,
        longest_wait: float | None = None,
    ) -> None:
        self._longest_wait = longest_wait
        self._spare = spare
        self._loop = loop
        self._events = events
        self._sock = sock
        self._on_accept = on_accept
        self._pause = Timer(loop, self._resume)
        sock.setblocking(False)
        self._resume()

    def close(self) -> None:
        self._pause.cancel()
        self._loop.watch(self._sock, None, None)
        self._sock.close()

    def _resume(self) -> None:
        self._loop.watch(self._sock, self._accept, None)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                client, name = self._next_client()
            except OSError as error:
                if error.errno in _SHORTAGES:
                    self._report_shortage(describe(error))
                    self._loop.watch(self._sock, None, None)
                    self._pause.set(self._loop.now + _PAUSE)
                return
            if is_reserved(client, self._spare):
                reset(client)
                self._report_shortage("too many open files")
                continue
            client.setblocking(False)
            self._on_accept(
                client, of_socket(name) if isinstance(name, tuple) else Address("unix", 0)
            )

    def _next_client(self) -> tuple[socket.socket, Any]:
        for _ in range(_SHED_PER_TURN):
            client, name = self._sock.accept()
            if self._longest_wait is None or _waited(client) <= self._longest_wait:
                return client, name
            reset(client)
            self._events.warn(
                "limit_reached", "dials come too fast; some must try again", reason="backlog"
            )
        raise BlockingIOError

    def _report_shortage(self, cause: str) -> None:
        self._events.warn(
            "limit_reached",
            f"cannot accept connections ({cause}); raise this process's limit on open files",
            reason="descriptors",
        )


def _waited(client: socket.socket) -> float:
    info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SILENT_MS.size)
    return float(_SILENT_MS.unpack(info)[0]) / 1000
