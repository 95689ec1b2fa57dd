"""The direct link to one other agent: when to try for it, and how long to keep it.

Each side opens a fresh port, asks a relay how it looks from outside, and sends the other its
candidate addresses. Then both dial all candidates. The first packets open each side's own NAT,
and whichever dial gets through is authenticated by the pinned key like any other.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from ipaddress import IPv4Network
from math import inf
from random import Random

from msgspec import Struct

from tunnel.address import Address, as_ip
from tunnel.deadlines import Timed
from tunnel.errors import TunnelError
from tunnel.events import Events
from tunnel.limits import HEAD_START, MAX_CANDIDATES, MAX_QUIC_CONNECTIONS
from tunnel.link.caller import Caller
from tunnel.link.connection import Connection, DirectPort
from tunnel.link.dialler import Demand, Dialler
from tunnel.link.link import Link
from tunnel.link.outbox import Action, Outbox
from tunnel.protocol.messages import Candidates, Refusal, Transport
from tunnel.routing import birthday
from tunnel.routing.bulk import PERIOD, BulkChoice
from tunnel.routing.peer import Peer

# A handshake is three round trips, and an attempt has three in a row: two observe, one dials.
_HANDSHAKE_TAKES, _HANDSHAKE_TRIPS, _HANDSHAKES = 1.0, 4, 3
_SOONEST_AGAIN = 1.0  # however often the peer asks
_FIRST_RETRY, _LAST_RETRY = 1.0, 300.0  # from the end of one attempt; it doubles
_RETRY_JITTER = 0.75, 1.0
_KEEP_UNUSED = 120.0  # so that a client that calls once a minute finds the link standing
_TCP_TRIES = 3  # then a NAT is taken to be in the way


class OpenPort(Action, frozen=True):
    """Answered by `AgentCore.on_port`. Its addresses leave out the ranges to `avoid`."""

    port: DirectPort
    with_tcp: bool
    avoid: Sequence[IPv4Network]


class ClosePort(Action, frozen=True):
    port: DirectPort


class Attempt(Enum):
    """`DirectPath._enter` makes every move."""

    RESTING = auto()  # between attempts
    OBSERVING = auto()  # the port is open, and a relay is asked how it looks
    PUNCHING = auto()  # candidates are told and dialled
    BIRTHDAY = auto()  # that has not helped
    LINKED = auto()
    CLOSED = auto()


class RelayView(Struct, frozen=True):
    """What the relays offer towards one peer."""

    rtt: float
    relay: Address  # the IP address of one
    pin: str
    observes: bool  # it answers over QUIC, and so can tell how a UDP socket looks from outside
    sources: frozenset[str]  # the IP addresses at which relays see the peer
    avoid: Sequence[IPv4Network]  # the cluster network's: the tunnel must not run through itself


class DirectPath(Timed):
    """Tries while flows run, ever more rarely, until a link stands."""

    def __init__(
        self,
        outbox: Outbox,
        events: Events,
        rng: Random,
        caller: Caller,
        peer: Peer,
        with_tcp: bool,
    ) -> None:
        self.state = Attempt.RESTING
        self.peer = peer
        self.pin = (peer.node and peer.node.key) or "no key"
        self.port: DirectPort | None = None
        self.link: Link | None = None
        self.bulk = BulkChoice()
        self.used_at = -inf
        self._outbox = outbox
        self._events = events
        self._rng = rng
        self._caller = caller
        self._is_lower = caller.incarnation < peer.incarnation
        self._transports: tuple[Transport, ...] = ("tls",) if with_tcp else ()
        self._dialler = Dialler(outbox, rng, ())
        self._dials: list[Connection] = []  # of the attempt, not of the dialler
        self._view: RelayView | None = None
        self._own_hosts: list[str] = []
        self._own: Candidates | None = None
        self._theirs: Candidates | None = None
        self._entered_at = self._began_at = self._rest_until = self._measure_at = -inf
        self._tcp_at = self._probe_at = inf
        self._retry = _FIRST_RETRY
        self._bytes = 0

    def review(self, view: RelayView | None, may_birthday: bool, now: float) -> None:
        peer, state = self.peer, self.state
        if peer.flows or self._bytes != peer.path.bytes_sent:
            self.used_at, self._bytes = now, peer.path.bytes_sent
        since = now - self._entered_at
        if now > self.used_at + _KEEP_UNUSED:
            self.close(now)
        elif state is Attempt.LINKED:
            self._review_link(bool(view), now)
        elif state is Attempt.RESTING:
            if view and self.used_at >= self._entered_at and now >= self._rest_until:
                self._start(view, now)
        elif state is Attempt.OBSERVING:
            if since >= self._handshake_time:  # UDP may be blocked while the LAN is open
                self.on_observed(None, now)
        elif state is Attempt.BIRTHDAY and since < birthday.DURATION:
            self._send_probes(now)
        elif state is Attempt.BIRTHDAY or now >= self._began_at + self._attempt_time:
            self._report("direct_failed", f"found no direct path to {peer}; staying on the relay")
            self._enter(Attempt.RESTING, now)
        elif since >= self._handshake_time and may_birthday and (part := self._birthday_part()):
            self._start_birthday(part, now)
        elif now >= self._tcp_at:
            self._tcp_at = inf
            self._dial_candidates("tls", now)
        if self.state is not Attempt.CLOSED:
            self._outbox.wake(self, min(now + PERIOD, self._probe_at, self._tcp_at))

    def on_candidates(self, theirs: Candidates, view: RelayView | None, now: float) -> None:
        expected = self.state in (Attempt.OBSERVING, Attempt.PUNCHING) and not self._theirs
        if not expected:
            if theirs.reply or not view or now < self._began_at + _SOONEST_AGAIN:
                return
            self._start(view, now)  # the peer has no link to us, whatever we have
        self._theirs = theirs
        if self.state is Attempt.PUNCHING:
            self._punch(now)

    def on_port(self, own_hosts: list[str], now: float) -> None:
        assert self._view
        self._own_hosts = own_hosts
        if self._view.observes:
            self._dial("quic", self._view.relay, self._view.pin, now, observe=True)
        else:
            self.on_observed(None, now)

    def on_port_failure(self, error: TunnelError, now: float) -> None:
        self._events.warn("direct_failed", str(error))
        self._enter(Attempt.RESTING, now)

    def on_observed(self, observed: Address | None, now: float) -> None:
        if self.state is not Attempt.OBSERVING or not self.port:
            return
        own = [Address(host, self.port.number) for host in self._own_hosts]
        self._own = Candidates(
            tuple(self._plausible([*filter(None, [observed]), *own])[:MAX_CANDIDATES]),
            reply=self._theirs is not None,
            observed=observed,
            translated=bool(observed and observed.port != self.port.number),
            coin=self._rng.randint(1, 2) if self._retry > 2 * _FIRST_RETRY else 0,
        )
        self._enter(Attempt.PUNCHING, now)
        self.peer.tell(self._own, now)
        self._bytes = self.peer.path.bytes_sent
        if self._theirs:
            self._punch(now)

    def on_spare_found(self, now: float) -> None:
        if self.state is Attempt.BIRTHDAY and self._theirs and self._theirs.observed:
            self._dial("quic", self._theirs.observed, self.pin, now)

    def admits(self, host: str) -> bool:
        return not self.link or any(each.remote.host == host for each in self.link.connections)

    def adopt(self, connection: Connection, now: float) -> None:
        if connection in self._dials:
            self._dials.remove(connection)
        elif connection.is_dialled:
            self._dialler.on_welcome(connection)
        if not self.link:
            self._enter(Attempt.LINKED, now)
            self._report("direct_up", f"linked directly to {self.peer} at {connection.remote}")
        assert self.link
        # Both ends dial all candidates. One end keeps the first to stand, and so the quickest.
        # The other holds a few, and must not let a latecomer push that one out.
        most = 1 if self._is_lower else MAX_QUIC_CONNECTIONS - 1
        is_extra = connection.transport == "quic" and len(self.link.sound("quic")) >= most
        self.link.adopt(connection, now)
        if is_extra:
            self.link.drop(connection, now)

    def on_dial_failure(self, connection: Connection) -> None:
        if connection in self._dials:
            self._dials.remove(connection)
        else:
            self._dialler.on_failure(connection, crowded_out=False)

    def lose(self, now: float) -> None:
        self._report("direct_down", f"lost the direct link to {self.peer}")
        self._enter(Attempt.RESTING, now)

    def close(self, now: float) -> None:
        self._enter(Attempt.CLOSED, now)

    def _enter(self, state: Attempt, now: float) -> None:
        if self.state is Attempt.BIRTHDAY and self.port:
            self._outbox.actions.append(birthday.CloseSpares(self.port))
        self.state, self._entered_at = state, now
        self._probe_at = self._tcp_at = inf
        if state in (Attempt.RESTING, Attempt.OBSERVING, Attempt.CLOSED):
            self._let_go(now)
            self._rest_until = now + self._retry * self._rng.uniform(*_RETRY_JITTER)
        elif state is Attempt.LINKED:
            self.link = Link(self._outbox, self._rng, self.peer.incarnation)
            self.bulk = BulkChoice()
            self._dialler = Dialler(self._outbox, self._rng, self._transports)
            # One end goes first, so that both do not dial the same lanes.
            self._dialler.pause(now if self._is_lower else now + HEAD_START)
            self._retry = _FIRST_RETRY
        self._outbox.wake(self, now if state is Attempt.LINKED else now + PERIOD)

    def _let_go(self, now: float) -> None:
        self._dialler.pause(inf)
        while self._dials:
            self._outbox.close(self._dials.pop())
        if self.link:
            self.link.close(Refusal("closed"), now)
        if self.port:
            self._outbox.actions.append(ClosePort(self.port))
        self.link = self.port = self._own = self._theirs = None

    def _start(self, view: RelayView, now: float) -> None:
        self._retry = min(2 * self._retry, _LAST_RETRY)
        self._enter(Attempt.OBSERVING, now)
        self._view, self._began_at = view, now
        self.port = DirectPort(self.peer.incarnation)
        self._outbox.actions.append(OpenPort(self.port, bool(self._transports), view.avoid))

    def _punch(self, now: float) -> None:
        self._dial_candidates("quic", now)
        if self._transports:
            self._tcp_at = now + self._handshake_time / 2

    def _review_link(self, has_relay: bool, now: float) -> None:
        link = self.link
        assert link
        # With no relay to punch through again, a silent link is the only hope.
        if not link.online and (has_relay or not link.connections):
            self.lose(now)
            return
        if not link.sound("tls"):
            self.bulk.count(link, self.peer.path.bytes_sent, self.peer.is_held_back(now), now)
        if self._measure_at <= now < self._entered_at + self._attempt_time:
            self._measure_at = now + PERIOD
            link.measure(now)  # or one slow first answer could keep flows off it for long
        # Where the other end's UDP port can be dialled, so can its TCP port of the same number.
        known = next((c for c in link.connections if c.transport == "quic" or c.is_dialled), None)
        if known and link.healthy and self._dialler.failures.get("tls", 0) < _TCP_TRIES:
            transport, again = self._dialler.review(link, Demand.FLOWS, now, shed=self._is_lower)
            if transport:
                dial = self._caller.dial(transport, known.remote, self.pin, now, port=self.port)
                self._dialler.on_dial(dial, now)
            self._outbox.wake(self, again)

    def _birthday_part(self) -> birthday.Part | None:
        own, theirs, view = self._own, self._theirs, self._view
        if not (own and theirs and theirs.observed and view):
            return None
        if theirs.observed.host not in view.sources or not self._plausible([theirs.observed]):
            return None
        return birthday.part_in(own, theirs, self._is_lower)

    def _start_birthday(self, part: birthday.Part, now: float) -> None:
        assert self.port and self._theirs and self._theirs.observed
        self._enter(Attempt.BIRTHDAY, now)
        if part is birthday.Part.OPEN_SPARES:
            self._outbox.actions.append(birthday.OpenSpares(self.port, self._theirs.observed))
        else:
            self._probe_at = now + PERIOD  # by when the other side has opened its sockets

    def _send_probes(self, now: float) -> None:
        assert self.port and self._theirs and self._theirs.observed
        if now >= self._probe_at:
            self._probe_at = now + birthday.BATCH_EVERY
            host = self._theirs.observed.host
            self._outbox.actions.append(birthday.probes(self._rng, self.port, host))

    def _dial_candidates(self, transport: Transport, now: float) -> None:
        assert self._theirs
        for address in self._plausible(self._theirs.addresses):
            self._dial(transport, address, self.pin, now)

    def _dial(
        self, transport: Transport, address: Address, pin: str, now: float, observe: bool = False
    ) -> None:
        dial = self._caller.dial(transport, address, pin, now, port=self.port, observe=observe)
        self._dials.append(dial)

    def _plausible(self, addresses: Iterable[Address]) -> list[Address]:
        """A peer's word must not aim our packets at this host, its link or a whole group."""
        assert self._view
        relay_ip = as_ip(self._view.relay.host)
        on_loopback = bool(relay_ip and relay_ip.is_loopback)
        kept = []
        for address in dict.fromkeys(addresses):
            ip = as_ip(address.host)
            if not ip or "%" in address.host or any(ip in each for each in self._view.avoid):
                continue
            special = ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip.is_reserved
            usable = ip.is_loopback == on_loopback and (ip.is_loopback or not special)
            if usable and birthday.FIRST_PORT <= address.port <= birthday.LAST_PORT:
                kept.append(Address(str(ip), address.port))
        return kept

    @property
    def _handshake_time(self) -> float:
        return _HANDSHAKE_TAKES + _HANDSHAKE_TRIPS * (self._view.rtt if self._view else 0)

    @property
    def _attempt_time(self) -> float:
        return _HANDSHAKES * self._handshake_time

    def _report(self, event: str, message: str) -> None:
        self._events.info(event, message, node=self.peer.name)
