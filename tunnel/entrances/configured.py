"""The listeners that the settings name one by one: all of them are bound, or it is an error."""

import os
import socket
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress

from tunnel.address import Address, UnixAddress, overlap
from tunnel.errors import TunnelError, describe
from tunnel.exits.instance import mark_as_relay
from tunnel.io.listening import Acceptor, bind_tcp
from tunnel.io.loop import Loop

OnAccept = Callable[[socket.socket, Address], None]
Where = Address | UnixAddress


class ConfiguredListeners:
    def __init__(self, loop: Loop, *, of_relay: bool = False) -> None:
        self._of_relay = of_relay
        self._loop = loop
        self._handlers: Mapping[Where, OnAccept] = {}
        self._open: dict[Where, Acceptor] = {}

    def apply(self, wanted: Mapping[Where, OnAccept]) -> None:
        """If an address cannot be bound, raise TunnelError and go on listening as before."""
        new = [address for address in wanted if address not in self._open]
        old = [address for address in self._open if address not in wanted]
        in_the_way = [one for one in old if any(overlap(one, other) for other in new)]
        try:
            for address in in_the_way:
                self._close(address)
            for address in new:
                self._listen(address)
        except TunnelError:
            for address in new:
                self._close(address)
            for address in in_the_way:
                with suppress(TunnelError):
                    self._listen(address)
            raise
        for address in old:
            self._close(address)
        self._handlers = wanted

    def close(self) -> None:
        self.apply({})

    def _listen(self, address: Where) -> None:
        listener = bind_tcp(address) if isinstance(address, Address) else _bind_private(address)
        if self._of_relay and isinstance(address, Address):
            mark_as_relay(listener)
        self._loop.events.debug("listening", f"listening on {address}")
        self._open[address] = Acceptor(
            self._loop,
            self._loop.events,
            listener,
            lambda sock, source: self._handlers[address](sock, source),
        )

    def _close(self, address: Where) -> None:
        if acceptor := self._open.pop(address, None):
            acceptor.close()
            if isinstance(address, UnixAddress):
                with suppress(OSError):
                    os.unlink(address.path)


def _bind_private(address: UnixAddress) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        os.makedirs(os.path.dirname(address.path) or ".", mode=0o700, exist_ok=True)
        _remove_if_abandoned(address.path)
        os.fchmod(listener.fileno(), 0o600)  # the file is born with the socket's mode
        listener.bind(address.path)
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        listener.close()
        raise TunnelError(
            f"cannot listen on {address} ({describe(error)}); choose another path for --proxy"
        ) from error
    return listener


def _remove_if_abandoned(path: str) -> None:
    """Remove a socket file that a killed process left. Any other file stays."""
    with suppress(FileNotFoundError, BlockingIOError):
        if stat.S_ISSOCK(os.lstat(path).st_mode):
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
                try:
                    probe.connect(path)
                except ConnectionRefusedError:
                    os.unlink(path)
