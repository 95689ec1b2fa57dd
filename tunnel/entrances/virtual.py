"""Keeping a listener open on each virtual address, as the directory changes."""

import socket
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice

from msgspec import Struct

from tunnel.address import ALL_ADDRESSES, WILDCARDS, Address
from tunnel.entrances import limits
from tunnel.errors import TunnelError
from tunnel.exits.instance import mark_as_relay
from tunnel.io.listening import Acceptor, bind_tcp, is_reserved
from tunnel.io.loop import Loop
from tunnel.io.own_addresses import OwnHost
from tunnel.io.timers import Timer
from tunnel.protocol.directory import Node, Target

MESH_HOST = "127.0.0.1"


class _Port(Struct):
    address: Address
    target: Target
    missing: list[str]  # the hosts at which it has yet to be bound
    acceptors: list[Acceptor] = []


class VirtualListeners:
    """An address that cannot be bound is reported through `on_taken` and tried again."""

    def __init__(
        self,
        loop: Loop,
        own_host: OwnHost,
        on_accept: Callable[[Target, socket.socket, Address], None],
        on_taken: Callable[[Target, str], None],
        *,
        of_relay: bool = False,
    ) -> None:
        self._of_relay = of_relay
        self._loop = loop
        self._own_host = own_host
        self._on_accept = on_accept
        self._on_taken = on_taken
        self._nodes: dict[str, Node] = {}
        self._addresses: dict[str, dict[Address, Target]] = {}  # by node
        self._ports: dict[Address, _Port] = {}
        self._waiting: dict[Address, _Port] = {}  # in the order of their next attempt
        self._retries = Timer(loop, self._retry)

    def apply(
        self,
        nodes: Mapping[str, Node],
        addresses_of: Callable[[Node], dict[Address, Target]],
        *,
        rules_changed: bool,
    ) -> None:
        """`addresses_of` is asked only about the nodes that changed, unless `rules_changed`."""
        changes: dict[str, dict[Address, Target]] = {
            name: {} for name in self._nodes.keys() - nodes.keys()
        }
        for name, node in nodes.items():
            if rules_changed or self._nodes.get(name) != node:
                changes[name] = addresses_of(node)
        self._nodes = dict(nodes)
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
                    self._ports[address] = port = _Port(address, target, [address.host])
                    if error := self._bind(port):
                        failures.append((target, error))
        if failures:
            others = f" (and {len(failures) - 1} more addresses)" if failures[1:] else ""
            self._on_taken(failures[0][0], f"{failures[0][1]}{others}")

    def close(self) -> None:
        self.apply({}, lambda _: {}, rules_changed=True)
        self._retries.cancel()

    def _drop(self, address: Address) -> None:
        self._waiting.pop(address, None)
        for acceptor in self._ports.pop(address).acceptors:
            acceptor.close()

    def _bind(self, port: _Port) -> TunnelError | None:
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
            self._retries.set(self._loop.now + limits.RETRY_INTERVAL)
        return None if port.missing in ([], [MESH_HOST]) and port.acceptors else error

    def _listen(self, port: _Port, hosts: Iterable[str]) -> TunnelError | None:
        failure = None
        port.missing = []
        for host in hosts:
            try:
                listener = self._open(Address(host, port.address.port))
            except TunnelError as error:
                failure = error
                port.missing.append(host)
            else:
                message = f"{host} port {port.address.port} leads to {port.target}"
                self._loop.events.debug("listening", message)
                on_accept = partial(self._on_accept, port.target)
                port.acceptors.append(Acceptor(self._loop, self._loop.events, listener, on_accept))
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
        waiting = len(self._waiting)
        for port in list(islice(self._waiting.values(), limits.RETRIES_PER_ROUND)):
            self._bind(port)
        if freed := waiting - len(self._waiting):
            message = f"now listening on {freed} more virtual addresses"
            self._loop.events.info("ports_opened", message)
            self._retries.set(self._loop.now)
