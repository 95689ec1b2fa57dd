"""One attempt to reach another agent through both NATs.

Each side opens a fresh UDP socket, asks a relay how it looks from outside, and sends the other its
candidate addresses. Then both dial all candidates. The first packets open each side's own NAT,
and whichever dial gets through is authenticated by the pinned key like any other.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count

from tunnel.address import Address, as_ip
from tunnel.events import Events
from tunnel.identity import fingerprint
from tunnel.limits import MAX_PAYLOAD
from tunnel.links.connection import Connection, ignore
from tunnel.links.gate import Gate
from tunnel.links.greeting import Caller, Greeting
from tunnel.links.network import Network
from tunnel.protocol.handshake import incarnation_of
from tunnel.protocol.messages import Candidates, Hello, Refusal, Welcome

MAX_CANDIDATES = 8


class Punch:
    def __init__(
        self,
        network: Network,
        events: Events,
        caller: Caller,
        relay: tuple[Address, str],
        peer: tuple[str, int],
        patience: float,
        send: Callable[[Candidates], None],
        on_connection: Callable[[Connection], None],
    ) -> None:
        """`relay` is an IP address with its pin; `peer` is a key with its incarnation.
        After `patience` it does without the relay's word: UDP may be blocked while the LAN is open.
        """
        self._network = network
        self._loop = loop = network.loop
        self._key, self._incarnation = peer
        # Both sides number the connections of one link, so one takes the odd numbers.
        self._caller = replace(
            caller, numbers=count(int(caller.incarnation < self._incarnation), 2)
        )
        self._send = send
        self._on_connection = on_connection
        relay_ip = as_ip(relay[0].host)
        self._on_loopback = bool(relay_ip and relay_ip.is_loopback)
        self._theirs: tuple[Address, ...] | None = None
        self._told = False
        self._dials: dict[Connection, None] = {}
        self._gate = Gate(loop, events, caller.identity, caller.incarnation, self._on_hello)
        self._endpoint = network.open_endpoint(self._gate)
        self._deadline = loop.call_later(patience, lambda: self._tell([]))
        self._dial(*relay, self._on_observed, observe=True)

    @property
    def has_candidates(self) -> bool:
        return self._theirs is not None

    def aim(self, theirs: tuple[Address, ...]) -> None:
        if self._theirs is None:
            self._theirs = theirs
            self._dial_candidates()

    def finish(self) -> None:
        """Stop trying; the connections that were made live on."""
        self._theirs = self._theirs or ()
        self._told = True
        self._deadline.cancel()
        self._endpoint.stop_accepting()
        self._gate.close()
        while self._dials:
            self._dials.popitem()[0].close()

    def close(self) -> None:
        self.finish()
        self._endpoint.close()

    def _on_observed(self, connection: Connection, welcome: Welcome) -> None:
        connection.close()
        self._tell([welcome.observed])

    def _tell(self, observed: list[Address]) -> None:
        if self._told:
            return
        self._told = True
        self._deadline.cancel()
        own = (Address(ip, self._endpoint.port) for ip in self._network.own_addresses())
        addresses = self._plausible([*observed, *own])[:MAX_CANDIDATES]
        self._send(Candidates(tuple(addresses), reply=self.has_candidates))
        self._dial_candidates()

    def _dial_candidates(self) -> None:
        if self._told and self._theirs:
            for address in self._plausible(self._theirs):
                self._dial(address, self._key, self._on_welcome)

    def _plausible(self, addresses: Iterable[Address]) -> list[Address]:
        """A peer's word must not aim our packets at this host, its link or a whole group."""
        kept = []
        for address in dict.fromkeys(addresses):
            ip = as_ip(address.host)
            if not ip or "%" in address.host or not 1024 <= address.port <= 65535:
                continue
            special = ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip.is_reserved
            if ip.is_loopback == self._on_loopback and (ip.is_loopback or not special):
                kept.append(Address(str(ip), address.port))
        return kept

    def _dial(
        self,
        address: Address,
        pin: str,
        on_welcome: Callable[[Connection, Welcome], None],
        *,
        observe: bool = False,
    ) -> None:
        connection = self._endpoint.dial(address)
        self._dials[connection] = None
        connection.on_secured = lambda _: self._greet(connection, pin, on_welcome, observe)

    def _greet(
        self,
        connection: Connection,
        pin: str,
        on_welcome: Callable[[Connection, Welcome], None],
        observe: bool,
    ) -> None:
        Greeting(
            self._loop,
            connection,
            self._caller,
            pin,
            on_welcome,
            ignore,
            max_payload=MAX_PAYLOAD,
            observe=observe,
        )

    def _on_welcome(self, connection: Connection, welcome: Welcome) -> None:
        if welcome.incarnation == self._incarnation:
            del self._dials[connection]
            self._on_connection(connection)

    def _on_hello(self, connection: Connection, hello: Hello) -> None:
        who = fingerprint(hello.key), incarnation_of(hello.key, hello.seed)
        if who != (self._key, self._incarnation):
            self._gate.refuse(connection, Refusal("not the expected node"))
            return
        self._gate.welcome(connection)
        connection.max_payload = MAX_PAYLOAD
        self._on_connection(connection)
