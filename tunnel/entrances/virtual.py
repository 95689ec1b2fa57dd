"""Keeping a listener open on each virtual address, as the directory changes."""

import socket
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

from tunnel.address import ALL_ADDRESSES, WILDCARDS, Address
from tunnel.entrances import limits
from tunnel.errors import TunnelError
from tunnel.events import Events
from tunnel.exits.instance import mark_as_relay
from tunnel.io.listening import Acceptor, bind_tcp, is_reserved
from tunnel.io.loop import Loop
from tunnel.io.own_addresses import OwnHost
from tunnel.io.timers import Timer
from tunnel.protocol.directory import Directory, Node, Target

MESH_HOST = "127.0.0.1"


class VirtualListeners:
    """An address that cannot be bound is reported through `on_taken` and tried again."""

    def __init__(
        self,
        loop: Loop,
        events: Events,
        own_host: OwnHost,
        on_accept: Callable[[Target, socket.socket, Address], None],
        on_taken: Callable[[Target, str], None],
        *,
        of_relay: bool = False,
    ) -> None:
        self._of_relay = of_relay
        self._loop = loop
        self._events = events
        self._own_host = own_host
        self._on_accept = on_accept
        self._on_taken = on_taken
        self._nodes: dict[str, Node] = {}
        self._addresses: dict[str, dict[Address, Target]] = {}  # by node
        self._ports: dict[Address, _Port] = {}
        self._waiting: dict[Address, _Port] = {}  # in the order of their next attempt
        self._timer: Timer | None = None

    def apply(
        self,
        directory: Directory,
        addresses_of: Callable[[Node], dict[Address, Target]],
        *,
        rules_changed: bool,
    ) -> None:
        """`addresses_of` is asked only about the nodes that changed, unless `rules_changed`."""
        changes: dict[str, dict[Address, Target]] = {
            name: {} for name in self._nodes.keys() - directory.nodes.keys()
        }
        for name, node in directory.nodes.items():
            if rules_changed or self._nodes.get(name) != node:
                changes[name] = addresses_of(node)
        self._nodes = dict(directory.nodes)
        # All closing comes first, since an address may pass from one node to another.
        for name, addresses in changes.items():
            for address, target in self._addresses.pop(name, {}).items():
                port = self._ports.get(address)
                if port and port.target == target != addresses.get(address):
                    self._drop(address)
        failures = []
        for name, addresses in changes.items():
            if addresses:
                self._addresses[name] = addresses
            for address, target in addresses.items():
                if address not in self._ports:
                    self._ports[address] = port = _Port(address, target)
                    if error := self._bind(port):
                        failures.append((target, error))
        if failures:
            others = f" (and {len(failures) - 1} more addresses)" if failures[1:] else ""
            self._on_taken(failures[0][0], f"{failures[0][1]}{others}")

    def close(self) -> None:
        self.apply(Directory(), lambda _: {}, rules_changed=True)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _drop(self, address: Address) -> None:
        self._waiting.pop(address, None)
        for acceptor in self._ports.pop(address).acceptors:
            acceptor.close()

    def _bind(self, port: "_Port") -> TunnelError | None:
        """Bind what is missing of `port`. Returns the error, unless only a mesh is in the way."""
        error = self._listen(port, port.missing)
        if error and not port.acceptors and port.address.host in WILDCARDS:
            # A mesh agent on this host holds 127.0.0.1, which blocks the wildcard but leads to
            # the same service. The host's other addresses can still be bound one by one.
            dual_stack = port.address.host == ALL_ADDRESSES
            own = self._own_host.addresses()
            self._listen(port, [host for host in own if dual_stack or ":" not in host])
            if not port.acceptors:
                port.missing = [port.address.host]
        self._waiting.pop(port.address, None)
        if port.missing:
            self._waiting[port.address] = port
            self._timer = self._timer or self._loop.call_later(limits.RETRY_INTERVAL, self._retry)
        return None if port.missing in ([], [MESH_HOST]) and port.acceptors else error

    def _listen(self, port: "_Port", hosts: Iterable[str]) -> TunnelError | None:
        failure = None
        port.missing = []
        for host in hosts:
            try:
                listener = self._open(Address(host, port.address.port))
            except TunnelError as error:
                failure = error
                port.missing.append(host)
            else:
                self._events.debug(
                    "listening", f"{host} port {port.address.port} leads to {port.target}"
                )
                on_accept = partial(self._on_accept, port.target)
                port.acceptors.append(Acceptor(self._loop, self._events, listener, on_accept))
        return failure

    def _open(self, address: Address) -> socket.socket:
        listener = bind_tcp(address)
        if is_reserved(listener):
            listener.close()
            raise TunnelError(
                f"cannot listen on {address}; raise this process's limit on open files"
            )
        if self._of_relay:
            mark_as_relay(listener)
        return listener

    def _retry(self) -> None:
        self._timer = None
        waiting = len(self._waiting)
        for port in list(islice(self._waiting.values(), limits.RETRIES_PER_ROUND)):
            self._bind(port)
        freed = waiting - len(self._waiting)
        if freed:
            self._events.info("ports_opened", f"now listening on {freed} more virtual addresses")
        if self._timer:
            self._timer.cancel()
        pause = 0.0 if freed else limits.RETRY_INTERVAL
        self._timer = self._loop.call_later(pause, self._retry) if self._waiting else None


class _Port:
    __slots__ = ("acceptors", "address", "missing", "target")

    def __init__(self, address: Address, target: Target) -> None:
        self.address = address
        self.target = target
        self.acceptors: list[Acceptor] = []
        self.missing = [address.host]
