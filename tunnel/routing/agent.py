"""An agent's core: a link to each relay, and through them, or directly, a route to each node."""

from collections.abc import Iterable
from math import inf
from random import Random

from msgspec.structs import replace

from tunnel.deadlines import Timed
from tunnel.errors import TunnelError
from tunnel.events import Events
from tunnel.identity import Identity, fingerprint, incarnation_of
from tunnel.limits import OFFLINE_AFTER, PENALTY, SLOWEST_PACE
from tunnel.link.caller import Caller
from tunnel.link.connection import Connection, DirectPort
from tunnel.link.dialler import Demand
from tunnel.link.handshake import DialHandshake
from tunnel.link.link import Link, News
from tunnel.link.outbox import Action
from tunnel.protocol import messages
from tunnel.protocol.directory import Directory, Node, Target
from tunnel.protocol.enrolment import Enrolment
from tunnel.protocol.frames import CONTROL, LOST, PACKET, Frame
from tunnel.protocol.messages import Hello, Message, Offer, Refusal, Transport, Welcome
from tunnel.protocol.reasons import HungUp, ProtocolError, Reason, Refused
from tunnel.protocol.seal import RunKey
from tunnel.routing.core import Core
from tunnel.routing.direct import Attempt, DirectPath, RelayView
from tunnel.routing.directs import DirectPaths
from tunnel.routing.held_packets import HeldPackets
from tunnel.routing.known_nodes import KnownNodes
from tunnel.routing.path import Path
from tunnel.routing.peer import Peer, Reach
from tunnel.routing.route_table import RouteTable
from tunnel.routing.sealing import DeliverPacket as DeliverPacket
from tunnel.routing.sealing import Sealing, too_old
from tunnel.routing.states import NodeState, RelayState
from tunnel.routing.uplink import Uplink
from tunnel.routing.uplinks import Uplinks

TRANSPORTS: dict[str, tuple[Transport, ...]] = {
    "auto": ("quic", "tls"),
    "quic": ("quic",),
    "tls": ("tls",),
}
_PACKETS_MATTER_FOR = 30.0  # after the last one, a fault is mended as if flows were open


class ApplyDirectory(Action, frozen=True):
    directory: Directory


class AgentCore(Core):
    def __init__(
        self,
        events: Events,
        rng: Random,
        identity: Identity,
        enrolment: Enrolment,
        resume_window: float,
        *,
        transport: str = "auto",
        direct: bool = True,
        remembered: Directory | None = None,
    ) -> None:
        """No relay can take the agent back to a directory older than the `remembered` one."""
        super().__init__(events, rng, identity, enrolment.name, resume_window)
        self.caller = Caller(self.outbox, identity, enrolment.name, self.seed)
        self.caller.secret = enrolment.secret
        transports = TRANSPORTS[transport]
        self.uplinks = Uplinks(self.outbox, events, rng, self.caller, enrolment, transports)
        self.directs = DirectPaths(self.outbox, events, rng, self.caller, "tls" in transports)
        self._routes = RouteTable(events, self.uplinks, self.directs)
        self._known = KnownNodes(events, remembered or Directory())
        self._sealing = Sealing(self.outbox, events, RunKey(identity, self.seed, rng))
        self._offer = Offer({}, self._sealing.run_key.announcement, direct and transport != "tls")
        self._held = HeldPackets()
        self._blocked_until: dict[str, float] = {}
        self._packets_until = -inf
        self._attentive = False

    def start(self, now: float) -> None:
        for uplink in self.uplinks.all():
            self.outbox.wake(uplink, now)

    def offer(
        self,
        services: dict[str, int],
        states: dict[str, messages.ServiceState] | None = None,
        *,
        network: bool = False,
    ) -> None:
        self._set_offer(
            replace(self._offer, services=services, states=states or {}, network=network)
        )

    def relays(self) -> list[RelayState]:
        return [uplink.state() for uplink in self.uplinks.all()]

    def states(self) -> dict[str, NodeState]:
        return {name: self._routes.state(peer) for name, peer in self.node_peers.items()}

    def send_packet(self, number: int, payload: bytes, now: float, *, twice: bool = False) -> None:
        """To the node with that number, at most once. With no route, a few wait for a second."""
        node = self._known.by_number.get(number)
        peer = self.node_peers.get(node.name) if node else None
        if peer and peer.online:
            peer.path.send_packet(payload, now, twice=twice)
            if now >= peer.packets_noted_until:
                self._on_packets(peer, now)
        elif self._held.hold(number, payload, now) and not (
            node and node.name in self.directory.nodes
        ):
            self.uplinks.tell(messages.Lookup((number,)))

    def on_port(self, port: DirectPort, opened: list[str] | TunnelError, now: float) -> None:
        """`opened` holds this host's IP addresses."""
        if direct := self.directs.at(port):
            if isinstance(opened, TunnelError):
                direct.on_port_failure(opened, now)
            else:
                direct.on_port(opened, now)

    def on_spare_found(self, port: DirectPort, now: float) -> None:
        if direct := self.directs.at(port):
            direct.on_spare_found(now)

    def admits(self, transport: Transport, host: str, port: DirectPort | None, now: float) -> bool:
        direct = self.directs.at(port)
        return bool(direct and direct.admits(host)) and super().admits(transport, host, port, now)

    # Frames

    def _route(self, link: Link, frame: Frame, now: float) -> None:
        peer = self.peers.get(frame.peer or link.incarnation)
        if frame.peer and link.incarnation in self.directs.by_incarnation:
            raise ProtocolError("a frame for or from a third party on a direct link")
        if not peer or not peer.node:
            if peer and not frame.peer:
                self._deliver(peer, frame, now)  # from the relay itself
            return
        if self._blocked_until and now < self._blocked_until.get(peer.name, -inf):
            return
        try:
            if frame.kind == PACKET and now >= peer.packets_noted_until:
                self._on_packets(peer, now)
            is_direct = not frame.peer and frame.kind != PACKET and frame.kind != LOST
            inner = frame if is_direct else self._sealing.open(peer, link, frame, now)
            if inner and inner.kind == CONTROL:
                self._on_peer_message(peer, messages.from_frame(inner), now)
            elif inner:
                self._deliver(peer, inner, now)
        except ProtocolError as error:  # the sender's fault, so the relay's link stays
            self._block(peer, error, now)

    def _on_peer_message(self, peer: Peer, message: Message | None, now: float) -> None:
        if isinstance(message, messages.Candidates):
            if self._offer.direct and (direct := self.directs.use(peer, now)):
                direct.on_candidates(message, self._relay_view(peer), now)
                self._settle(direct, now)
        elif message is not None:
            raise ProtocolError(f"an agent may not send {type(message).__name__}")

    def _block(self, peer: Peer, error: ProtocolError, now: float) -> None:
        text = f"{peer} broke the protocol ({error}), and is ignored for {PENALTY:g} s"
        self.events.warn("protocol_violation", text, node=peer.name)
        peer.reset_flows(Reason.PROTOCOL, text, now)
        self._blocked_until[peer.name] = now + PENALTY
        self.uplinks.tell(messages.Block(peer.incarnation))

    def _peer_to_open(self, target: Target) -> Peer:
        peer = super()._peer_to_open(target)
        if peer.path.seal and not peer.path.seal.is_ready:
            if peer.path.seal.announcement:
                raise Refused(Reason.OFFLINE, f"{peer} is not online with its current key")
            own = (uplink.sightings.get(self.name) for uplink in self.uplinks.all())
            relay_is_old = not any(sighting and sighting.run_key for sighting in own)
            raise too_old("the relay" if relay_is_old else peer.name)
        return peer

    def _on_flow(self, peer: Peer, now: float) -> None:
        if not self._attentive:
            self._attentive = True
            for link in self.links.values():
                self.outbox.wake(link, now)
            self.uplinks.wake(now)
        if peer.path.seal and self._offer.direct:
            self.directs.use(peer, now)

    def _on_packets(self, peer: Peer, now: float) -> None:
        peer.packets_noted_until = now + 1
        self._packets_until = now + _PACKETS_MATTER_FOR
        self._on_flow(peer, now)

    def _demand(self, now: float) -> Demand:
        """Flows that have another relay, or a direct link, do not wait for this one."""
        busy = filter(None, map(self.peers.get, self.flows.flow_counts))
        packets = now < self._packets_until
        if any(peer.reach is not Reach.REACHABLE for peer in busy) or (
            packets and not any(link.healthy for link in self.links.values())
        ):
            return Demand.WAITING
        return Demand.FLOWS if packets or self.flows.flow_counts else Demand.IDLE

    # Links

    def _on_due(self, timed: Timed, now: float) -> None:
        if isinstance(timed, Uplink):
            self.uplinks.review(timed, self._demand(now), now)
        elif isinstance(timed, DirectPath):
            if timed.state is not Attempt.CLOSED:
                timed.review(self._relay_view(timed.peer), self.directs.may_start_birthday, now)
                self._settle(timed, now)
        else:
            super()._on_due(timed, now)

    def _review(self, link: Link, now: float) -> None:
        peer, was_healthy = self.peers[link.incarnation], link.healthy
        if direct := self.directs.by_incarnation.get(link.incarnation):
            in_use = bool(peer.flows) or now < peer.packets_noted_until + _PACKETS_MATTER_FOR
            news = link.review(in_use, OFFLINE_AFTER, now)
            if News.CHANGE in news:
                self._reroute(now, [peer.name])
                self.outbox.wake(direct, now)
            if News.LOSS in news:
                peer.resync(now)
            return
        uplink = self.uplinks.by_incarnation[link.incarnation]
        self._attentive = bool(self.flows.flow_counts) or now < self._packets_until
        news = link.review(self._attentive, OFFLINE_AFTER, now)
        if News.CHANGE in news:
            self._on_uplink_change(uplink, link, peer, was_healthy, now)
        if News.NEW_MAIN in news and uplink.directory:
            self._introduce_self(link)
        if News.LOSS in news:
            for each in self.peers.values():
                each.resync(now)

    def _on_uplink_change(
        self, uplink: Uplink, link: Link, relay: Peer, was_healthy: bool, now: float
    ) -> None:
        if link.healthy:
            relay.route(link, now)
            relay.path.copy_link = link if link.lanes.has_second_pipe else None
        else:
            relay.lose(now)
        if was_healthy and not link.healthy:
            # What silenced one link may have cut the idle ones too, just as they are needed.
            for other in self.uplinks.all():
                if other.link and other.link.healthy:
                    other.link.probe(now)
        if uplink.take_route_change():
            self._reroute(now)
        uplink.announce()
        self.outbox.wake(uplink, now)
        self._follow(now)

    def _on_welcome(
        self, connection: Connection, handshake: DialHandshake, welcome: Welcome, now: float
    ) -> None:
        direct = self.directs.at(connection.port)
        if not connection.port:
            uplink = self.uplinks.by_address[connection.target]
            uplink.dialler.on_welcome(connection)
            uplink.dialler.nodes = welcome.nodes
            if link := self._link_for(uplink, welcome.incarnation, now):
                link.adopt(connection, now)
                self.uplinks.on_linked(uplink, fingerprint(handshake.listener_key))
        elif direct and handshake.hello.observe:
            direct.on_observed(welcome.observed, now)
        elif direct and welcome.incarnation == direct.peer.incarnation:
            direct.adopt(connection, now)
            self._settle(direct, now)
        if not connection.incarnation:
            self.outbox.close(connection)

    def _link_for(self, uplink: Uplink, incarnation: int, now: float) -> Link | None:
        self.outbox.wake(uplink, now)
        if uplink.link and uplink.link.incarnation != incarnation:
            if uplink.link.is_confirmed:  # one address leads to several relays
                self.uplinks.pause(uplink, self._rng.random(), now)
                return None
            self._unlink(uplink, Reason.RESTARTED, "the relay has restarted", now)
        if not uplink.link:
            twin = self.uplinks.by_incarnation.get(incarnation)
            if twin and not twin.is_linked:
                moved = f"the relay has moved to {uplink.relay.address}"
                self._unlink(twin, Reason.SHUTDOWN, moved, now)
            if incarnation in self.peers:  # one relay, known by two addresses
                self.uplinks.pause(uplink, SLOWEST_PACE, now)
                return None
            uplink.link = self.links[incarnation] = Link(self.outbox, self._rng, incarnation)
            self.uplinks.by_incarnation[incarnation] = uplink
            self._meet(self._new_peer(None, incarnation), now)
        return uplink.link

    def _on_hello(self, connection: Connection, hello: Hello, now: float) -> None:
        direct = self.directs.at(connection.port)
        who = fingerprint(hello.key), incarnation_of(hello.key, hello.seed)
        if not direct or who != (direct.pin, direct.peer.incarnation):
            self._answer(connection, Refusal("not the expected node"))
            return
        self._welcome(connection, now)
        direct.adopt(connection, now)
        self._settle(direct, now)

    def _on_dial_failure(
        self, connection: Connection, error: Exception, reached: bool, now: float
    ) -> None:
        if not connection.port:
            self.uplinks.on_dial_failure(connection, error, reached, now)
        elif direct := self.directs.at(connection.port):
            direct.on_dial_failure(connection)

    def _on_connection_lost(self, connection: Connection, error: Exception, now: float) -> None:
        super()._on_connection_lost(connection, error, now)
        if isinstance(error, HungUp):
            self.uplinks.on_hang_up(connection.incarnation, now)

    def _on_violation(self, link: Link, error: ProtocolError, now: float) -> None:
        if direct := self.directs.by_incarnation.get(link.incarnation):
            self._block(direct.peer, error, now)
            direct.lose(now)
            self._settle(direct, now)
            return
        uplink = self.uplinks.by_incarnation[link.incarnation]
        text = f"the relay at {uplink.relay.address} broke the protocol ({error})"
        self._unlink(uplink, Reason.PROTOCOL, text, now)
        uplink.report("protocol_violation", text)
        self.uplinks.pause(uplink, PENALTY, now)

    def _unlink(
        self, uplink: Uplink, reason: Reason, detail: str, now: float, farewell: bool = False
    ) -> None:
        if link := uplink.link:
            self._part(self.peers[link.incarnation], reason, detail, now)
            link.close(Refusal("stopped", stopped=True) if farewell else None, now)
            del self.links[link.incarnation], self.uplinks.by_incarnation[link.incarnation]
            uplink.forget_link()
            self._reroute(now)
            self.outbox.wake(uplink, now)

    def _close_links(self, now: float) -> None:
        for direct in list(self.directs.by_incarnation.values()):
            direct.close(now)
            self._settle(direct, now)
        for uplink in self.uplinks.all():
            uplink.dialler.pause(inf)
            self._unlink(uplink, Reason.SHUTDOWN, "the agent has stopped", now, farewell=True)

    def _follow(self, now: float) -> None:
        for uplink in self.uplinks.follow(self.directory, now):
            self._unlink(uplink, Reason.SHUTDOWN, "the relay was taken off the list", now)

    # Messages

    def _on_message(self, link: Link, message: Message, now: float) -> None:
        if direct := self.directs.by_incarnation.get(link.incarnation):
            self._on_direct_message(direct, link, message, now)
            return
        uplink = self.uplinks.by_incarnation[link.incarnation]
        match message:
            case Directory():
                uplink.directory = message
                self._merge_directories(now)
                self._reroute(now)
                if not uplink.online:
                    self._introduce_self(link)
            case messages.DirectoryChange() if uplink.directory:
                uplink.on_change(message)
                self._merge_directories(now)
                self._reroute(now, message.directory.nodes)
            case messages.Contacts():
                uplink.on_contacts(message)
                before, new = self._known.by_name, message.nodes.keys() - self._known.contacts
                self._known.add_contacts(message)
                if new := new & self._known.contacts.keys():  # this relay may be stale
                    self.uplinks.tell(messages.Lookup(tuple(new)))
                self._on_nodes_changed(before, now)
            case messages.Presence():
                uplink.on_presence(message)
                names = [each.name for each in message.sightings]
                self._reroute(now, None if message.complete else names)
            case messages.Elsewhere(incarnation=incarnation):
                peer = self.peers.get(incarnation)
                routes = self._routes.through_relays(peer.node, incarnation) if peer else []
                if any(route.link is not link for route in routes):
                    link.tell(message)
            case messages.Draining():
                uplink.draining = True
                self._reroute(now)
            case messages.Clash(source=source):
                self.events.warn(
                    "clone_refused",
                    f"a clone at {source} has this agent's key, and was refused; clear its state "
                    "directory and invite it under a name of its own",
                    node=self.name,
                )
            case Refusal():
                reason = Reason.REVOKED if message.final else Reason.SHUTDOWN
                self._unlink(uplink, reason, message.text, now)
                self.uplinks.on_refusal(uplink, message, now)
                self._follow(now)
            case messages.DirectoryChange():
                pass  # it has overtaken the whole directory, which is on its way
            case _:
                raise ProtocolError(f"a relay may not send {type(message).__name__}")

    def _on_direct_message(
        self, direct: DirectPath, link: Link, message: Message, now: float
    ) -> None:
        if isinstance(message, messages.Gauge):
            direct.bulk.on_gauge(link, message, now)
        elif isinstance(message, Refusal):
            direct.lose(now)
        else:
            self._on_peer_message(direct.peer, message, now)
        self._settle(direct, now)

    def _set_offer(self, offer: Offer) -> None:
        if offer != self._offer:
            self._offer = offer
            self.uplinks.tell(offer)

    def _introduce_self(self, link: Link) -> None:
        link.tell(self._offer)
        if self._known.contacts:
            link.tell(messages.Lookup(tuple(self._known.contacts)))

    # Who is known, and where

    def _merge_directories(self, now: float) -> None:
        directory = self.uplinks.merge_directories(self._known.newest, now)
        if directory != self.directory:
            before, self.directory = self._known.by_name, directory
            self._known.set_directory(directory)
            self._on_nodes_changed(before, now)
            self.outbox.actions.append(ApplyDirectory(directory))
            self._follow(now)

    def _on_nodes_changed(self, before: dict[str, Node], now: float) -> None:
        """Ends the flows that are no longer allowed."""
        nodes = self._known.by_name
        own, own_before = nodes.get(self.name), before.get(self.name)
        own_role_changed = own and own_before and own.role != own_before.role
        for peer in (*self.node_peers.values(), *self._own_node):
            old, peer.node = peer.node, nodes.get(peer.name, peer.node)
            is_gone = peer.name not in nodes or nodes[peer.name].revoked
            if peer not in self._own_node and (
                is_gone or (old and old.key != nodes[peer.name].key)
            ):
                self._part(peer, Reason.REVOKED, f"{peer} was revoked", now)
            elif own_role_changed or (old and peer.node and old.role != peer.node.role):
                self._end_forbidden(peer, now)
        self._reroute(now, [name for name, node in nodes.items() if node is not before.get(name)])

    def _part(self, peer: Peer, reason: Reason, detail: str, now: float) -> None:
        super()._part(peer, reason, detail, now)
        self._routes.best.pop(peer.name, None)
        if direct := self.directs.by_incarnation.get(peer.incarnation):
            direct.close(now)
            self._settle(direct, now)
        self._sealing.end(peer)
        self._set_offer(replace(self._offer, run_key=self._sealing.run_key.announcement))

    def _reroute(self, now: float, names: Iterable[str] | None = None) -> None:
        for name in self._known.by_name if names is None else names:
            node = self._known.by_name.get(name)
            if node and not node.revoked and (peer := self._peer_of(node, now)):
                self._routes.update(peer, now)
                for payload in self._held.release(node.number, now) if peer.online else ():
                    self.send_packet(node.number, payload, now)

    def _peer_of(self, node: Node, now: float) -> Peer | None:
        """The run of `node` that the relays see, or else the one that was met last."""
        peer = self.node_peers.get(node.name)
        sighted = [route.incarnation for route in self._routes.through_relays(node)]
        if not sighted or (peer and peer.incarnation in sighted):
            return peer
        if node.name == self.name or not node.key or sighted[0] in self.peers:
            return peer
        self.uplinks.forget_other_runs(node.name, sighted[0])
        seal, last_flow = self._sealing.begin(node.key, sighted[0])
        return self._meet(self._new_peer(node, sighted[0], Path(sighted[0], seal), last_flow), now)

    def _settle(self, direct: DirectPath, now: float) -> None:
        """Take in what has become of a direct link."""
        incarnation = direct.peer.incarnation
        if direct.link:
            self.links[incarnation] = direct.link
        else:
            self.links.pop(incarnation, None)
        if direct.state is Attempt.CLOSED:
            del self.directs.by_incarnation[incarnation]
        if self.peers.get(incarnation) is direct.peer:
            self._reroute(now, [direct.peer.name])

    def _relay_view(self, peer: Peer) -> RelayView | None:
        ranges = self.directory.ranges
        avoid = (ranges.node_network, ranges.pod_network) if self._offer.network else ()
        return self._routes.relay_view(peer, avoid)
