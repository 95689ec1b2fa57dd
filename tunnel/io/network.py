"""Dials: turns an address into a secured pipe, racing the IP addresses behind its name."""

import socket
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest

from tunnel.address import ALL_ADDRESSES, Address, as_dialled
from tunnel.io.connect import Connect, family_of
from tunnel.io.driver import Driver
from tunnel.io.listener import LinkListener
from tunnel.io.listening import bind, keep_reserve
from tunnel.io.loop import Loop
from tunnel.io.own_addresses import LOOPBACK
from tunnel.io.pipe import Pipe
from tunnel.io.quic_endpoint import QuicEndpoint
from tunnel.io.resolver import Resolver
from tunnel.io.timers import Timer
from tunnel.io.tls import TlsPipe, tune
from tunnel.io.web_proxy import ConnectRequest, Proxy
from tunnel.limits import HEAD_START, KIB, SEGMENT, SMALL_SEGMENT
from tunnel.link.connection import Connection, DirectPort
from tunnel.link.outbox import Dial

_PROXY_ANSWER = 4 * KIB


class Network:
    """What this host's dials have in common."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.resolver = Resolver(loop)
        self.proxy = Proxy.from_environment()
        self.own_proxies: Sequence[Address] = ()  # a node's whole environment may name one
        self.last_winners: dict[str, str] = {}  # by name, the IP address to try first
        self.ports: dict[DirectPort, LinkListener] = {}

    def serve(self, driver: Driver) -> None:
        def dial(action: Dial) -> None:
            if not action.connection.closed:
                driver.dials[action.connection] = _Race(self, driver, action.connection).close

        driver.handle(Dial, dial)

    def is_own_proxy(self, ip: str, port: int) -> bool:
        reached = as_dialled(ip)
        spellings = (reached, "localhost") if reached in LOOPBACK else (reached,)
        return any(Address(host, port) in self.own_proxies for host in spellings)


class _Race:
    def __init__(self, network: Network, driver: Driver, connection: Connection) -> None:
        self._network = network
        self._loop = network.loop
        self._driver = driver
        self._connection = connection
        proxy, target = network.proxy, connection.target
        to_relay_by_tcp = connection.transport == "tls" and not connection.port
        self._proxy = proxy if to_relay_by_tcp and proxy and proxy.is_used_for(target) else None
        self._first_hop = self._proxy.address if self._proxy else target
        self._untried: list[str] = []
        self._runners: dict[str, Callable[[], None]] = {}  # how to cancel each
        self._timer = Timer(self._loop, self._start_next)
        network.resolver.look_up(self._first_hop.host, self._on_addresses)

    def close(self) -> None:
        self._timer.cancel()
        while self._runners:
            self._runners.popitem()[1]()

    def _on_addresses(self, found: list[str] | OSError) -> None:
        network, hop = self._network, self._first_hop
        if self._connection.closed:
            return
        if isinstance(found, OSError):
            self._on_failure("", found)
        elif self._proxy and any(network.is_own_proxy(ip, hop.port) for ip in found):
            self._proxy, self._first_hop = None, self._connection.target
            network.resolver.look_up(self._first_hop.host, self._on_addresses)
        else:
            families = [ip for ip in found if ":" in ip], [ip for ip in found if ":" not in ip]
            alternating = [ip for ip in chain(*zip_longest(*families)) if ip]
            winner = network.last_winners.get(hop.host)
            self._untried = sorted(alternating, key=lambda ip: ip != winner)
            self._start_next()

    def _start_next(self) -> None:
        self._timer.cancel()
        address = Address(self._untried.pop(0), self._first_hop.port)
        if self._untried:
            self._timer.set(self._loop.now + HEAD_START / 2)
        try:
            if self._connection.transport == "quic":
                self._dial_quic(address)
            else:
                self._dial_tcp(address)
        except OSError as error:
            self._on_failure(address.host, error)

    def _dial_quic(self, address: Address) -> None:
        if port := self._connection.port:
            endpoint = self._network.ports[port].quic
        else:  # a port of its own, so that nothing stale in a NAT stands in its way
            anywhere = Address(ALL_ADDRESSES if ":" in address.host else "0.0.0.0", 0)
            sock = bind(anywhere, socket.SOCK_DGRAM)
            endpoint = QuicEndpoint(self._loop, self._driver, sock, accepts=False)
        pipe = endpoint.dial(self._driver.core, self._connection, address, self._on_ready)
        self._runners[address.host] = pipe.close

    def _dial_tcp(self, address: Address) -> None:
        sock = socket.socket(family_of(address.host), socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if self._connection.port:  # the last descriptors are for the relay's link
            keep_reserve(sock)
        tune(sock, SMALL_SEGMENT if self._connection.small_segments else SEGMENT)

        def on_connected(outcome: socket.socket | OSError) -> None:
            if isinstance(outcome, OSError):
                self._on_failure(address.host, outcome)
            elif self._proxy:
                self._ask_proxy(sock, address, ConnectRequest(self._proxy, self._connection.target))
            else:
                self._start_tls(sock, address)

        connect = Connect(self._loop, sock, on_connected)
        self._runners[address.host] = connect.close
        connect.start((address.host, address.port))

    def _ask_proxy(self, sock: socket.socket, address: Address, request: ConnectRequest) -> None:
        def cancel() -> None:
            self._loop.watch(sock, None, None)
            sock.close()

        def step(head: bytes = b"") -> None:
            try:
                if head:
                    sock.sendall(head)
                elif request.is_granted(sock.recv(_PROXY_ANSWER)):
                    self._start_tls(sock, address)
            except OSError as error:
                cancel()
                self._on_failure(address.host, error)

        self._runners[address.host] = cancel
        self._loop.watch(sock, step, None)
        step(request.head)

    def _start_tls(self, sock: socket.socket, address: Address) -> None:
        core, connection = self._driver.core, self._connection
        core.on_connected(connection)
        pipe = TlsPipe(self._loop, core, connection, address, self._on_ready, sock)
        self._runners[address.host] = pipe.close

    def _on_ready(self, pipe: Pipe, outcome: bytes | Exception) -> None:
        ip = pipe.remote.host
        if isinstance(outcome, Exception):
            self._on_failure(ip, outcome)
            return
        self._runners.pop(ip, None)
        if ip != self._first_hop.host:
            self._network.last_winners[self._first_hop.host] = ip
        self.close()
        self._driver.on_ready(pipe, outcome)

    def _on_failure(self, ip: str, error: Exception) -> None:
        self._runners.pop(ip, None)
        if self._untried:
            self._start_next()
        elif not self._runners:
            if self._proxy and isinstance(error, OSError) and error.strerror:
                error = OSError(f"the proxy {self._proxy.address}: {error.strerror}")
            self._driver.core.on_closed(self._connection, error, self._loop.now)
