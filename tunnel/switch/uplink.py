"""A relay as an agent holds it: the link, its dialler, and what the relay has said."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Protocol

from tunnel.address import Address
from tunnel.errors import TunnelError
from tunnel.identity import fingerprint
from tunnel.limits import PENALTY, SLOWEST_PACE
from tunnel.links.connection import Connection
from tunnel.links.dialler import Dialler
from tunnel.links.greeting import Caller, TurnedAway
from tunnel.links.link import Link
from tunnel.links.network import Network
from tunnel.protocol.directory import Directory
from tunnel.protocol.enrolment import KnownRelay
from tunnel.protocol.frames import Frame
from tunnel.protocol.handshake import HandshakeError
from tunnel.protocol.messages import (
    Clash,
    Draining,
    Message,
    Offer,
    Presence,
    Refusal,
    Sighting,
    Transport,
    Welcome,
)
from tunnel.protocol.reasons import ProtocolError, Reason
from tunnel.switch.newsroom import is_other_rtt
from tunnel.switch.peer import Peer
from tunnel.switch.states import RelayState, milliseconds
from tunnel.switch.switch import Switch


class UplinkHolder(Protocol):
    switch: Switch
    network: Network
    caller: Caller
    offered: Offer
    uplinks: dict[Address, "Uplink"]

    def on_forwarded(self, link: Link, frame: Frame) -> None: ...

    def probe_relays(self) -> None: ...

    def on_welcome(self) -> None: ...

    def on_directory(self) -> None: ...

    def on_dead_end(self, uplink: "Uplink") -> None: ...

    def reroute(self, names: Iterable[str] | None = None) -> None: ...


class Uplink:
    def __init__(
        self, spoke: UplinkHolder, relay: KnownRelay, transports: Sequence[Transport]
    ) -> None:
        self.relay = relay
        self.link: Link | None = None
        self.directory: Directory | None = None
        self.sightings: dict[str, Sighting] = {}
        self.draining = False
        self.dead_end: TunnelError | None = None  # why dialling again will hardly help
        self._spoke = spoke
        self._switch = spoke.switch
        self._events = spoke.switch.events
        self._peer: Peer | None = None
        self._errors: dict[Transport, str] = {}
        self._error: str | None = None
        self._announced: Transport | None = None
        self._routed: tuple[tuple[bool, bool], float] = ((False, False), -inf)
        self.dialler = Dialler(self._switch.loop, spoke.network, spoke.caller, self, transports)

    @property
    def online(self) -> bool:
        """The link stands, and the relay sends flows this way."""
        own = self.sightings.get(self._spoke.caller.name)
        ready = self._announced or (own and own.reachable)
        return bool(self.link and self.link.online and ready)

    def state(self) -> RelayState:
        link = self.link
        if not (link and self.online):
            return RelayState(self.relay.address, error=self._error)
        return RelayState(
            self.relay.address, True, link.transport, milliseconds(link.rtt), link.lanes
        )

    def send_offer(self) -> None:
        if self.link and self.directory:
            self.link.tell(self._spoke.offered)

    def close(self) -> None:
        self.dialler.close()
        self._unlink(Reason.SHUTDOWN, "the agent has stopped", Refusal("stopped"))

    def has_flows(self) -> bool:
        return self._switch.flow_count > 0

    def is_awaited(self) -> bool:
        """Flows that have another relay, or a direct link, do not wait for this one."""
        return any(peer.flows and peer.is_lost for peer in self._switch.peers.values())

    def on_connection(self, connection: Connection, welcome: Welcome) -> None:
        if self.link and self.link.incarnation != welcome.incarnation:
            self._unlink(Reason.RESTARTED, "the relay has restarted")
        if not self.link:
            for other in list(self._spoke.uplinks.values()):
                link = other.link
                if link and link.incarnation == welcome.incarnation and not link.online:
                    other._unlink(Reason.SHUTDOWN, f"the relay has moved to {self.relay.address}")
            if welcome.incarnation in self._switch.peers:  # one relay, known by two addresses
                connection.close()
                self.dialler.pause(SLOWEST_PACE)
                return
            self.link = Link(self._switch.loop, self, "", welcome.incarnation, self.has_flows)
            self._peer = self._switch.meet("", welcome.incarnation)
        self.relay = KnownRelay(self.relay.address, fingerprint(connection.listener_key))
        self.dead_end = None
        self._errors.clear()
        self._spoke.on_welcome()
        self.link.adopt(connection)

    def on_dial_failure(self, transport: Transport, error: Exception) -> None:
        address = self.relay.address
        if isinstance(error, TurnedAway):
            self._turned_away(Refusal(str(error), error.final))
        elif isinstance(error, HandshakeError):
            self.dead_end = TunnelError(f"cannot trust the relay at {address}: {error}")
            self._fault("relay_untrusted", str(self.dead_end))
            self._spoke.on_dead_end(self)
        elif not (self.link and self.link.online):
            self._errors[transport] = (getattr(error, "strerror", None) or "").lower() or str(error)
            causes = ", ".join(f"{kind}: {text}" for kind, text in sorted(self._errors.items()))
            self._fault("relay_unreachable", f"waiting for the relay at {address} ({causes})")

    def on_frame(self, link: Link, frame: Frame) -> None:
        if frame.peer:
            self._spoke.on_forwarded(link, frame)
        elif self._peer:
            self._peer.receive(frame)

    def on_message(self, link: Link, message: Message) -> None:
        match message:
            case Directory():
                self.directory = message
                self._spoke.on_directory()
                if not self._announced:
                    self.send_offer()
            case Presence():
                if message.complete:
                    self.sightings.clear()
                self.sightings.update((each.name, each) for each in message.sightings)
                names = [each.name for each in message.sightings]
                self._spoke.reroute(None if message.complete else names)
                self._announce()
            case Draining():
                self.draining = True
                self._spoke.reroute()
            case Clash(source=source):
                self._events.warn(
                    "clone_refused",
                    f"a clone at {source} has this agent's key, and was refused; clear its state "
                    "directory and invite it under a name of its own",
                    node=self._spoke.caller.name,
                )
            case Refusal():
                self._unlink(Reason.REVOKED if message.final else Reason.SHUTDOWN, message.text)
                self._turned_away(message)
            case _:
                raise ProtocolError(f"a relay may not send {type(message).__name__}")

    def on_loss(self, link: Link) -> None:
        for peer in self._switch.peers.values():
            peer.resync()

    def on_new_main(self, link: Link) -> None:
        self.send_offer()

    def on_change(self, link: Link) -> None:
        assert self._peer
        self._peer.route(link if link.healthy else None)
        self.dialler.wake()
        fitness, (old_fitness, old_rtt) = (link.healthy, link.has_tls), self._routed
        if fitness != old_fitness or is_other_rtt(old_rtt, link.rtt):
            self._routed = fitness, link.rtt
            if old_fitness[0] and not link.healthy:
                self._spoke.probe_relays()
            self._spoke.reroute()
        self._announce()

    def on_violation(self, link: Link, error: ProtocolError) -> None:
        text = f"the relay at {self.relay.address} broke the protocol ({error})"
        self._unlink(Reason.PROTOCOL, text)
        self._fault("protocol_violation", text)
        self.dialler.pause(PENALTY)

    def _announce(self) -> None:
        transport = self.link.transport if self.link and self.online else None
        if transport == self._announced:
            return
        self._announced = transport
        address = self.relay.address
        if transport:
            self._error = None
            self._events.info(
                "relay_online", f"online at {address} over {transport}", transport=transport
            )
        else:
            self._fault("relay_offline", f"the relay at {address} is silent; dialling again")

    def _turned_away(self, refusal: Refusal) -> None:
        text = f"the relay at {self.relay.address} says: {refusal.text}"
        if refusal.final:
            self.dead_end = TurnedAway(Refusal(text, final=True))
            self._spoke.on_dead_end(self)
        self._fault("link_refused", text)

    def _fault(self, event: str, text: str) -> None:
        if text != self._error:
            self._error = text
            self._events.warn(event, text)

    def _unlink(self, reason: Reason, detail: str, farewell: Refusal | None = None) -> None:
        if self.link and self._peer:
            self._switch.part(self._peer, reason, detail)
            self.link.close(farewell)
        self.link = self._peer = self._announced = None
        self.sightings.clear()
        self.draining = False
        self._routed = (False, False), -inf
        self._spoke.reroute()
        self.dialler.wake()
