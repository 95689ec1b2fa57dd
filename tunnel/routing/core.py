"""What relays and agents share: their links, their peers, and who may open which flow."""

from abc import ABC, abstractmethod
from random import Random
from weakref import WeakKeyDictionary

from tunnel.address import Address
from tunnel.deadlines import Timed
from tunnel.events import Events
from tunnel.identity import Identity
from tunnel.limits import MAX_FLOWS, MAX_WORKER_FLOWS, PROCESS_BUDGET
from tunnel.link.connection import Connection, Stage
from tunnel.link.endpoint import Endpoint
from tunnel.link.link import Link
from tunnel.link.outbox import Action, LateFrames
from tunnel.protocol.budget import Budget
from tunnel.protocol.directory import Directory, Node, Role, Target
from tunnel.protocol.flow_end import FlowEnd
from tunnel.protocol.flow_numbers import FlowNumbers
from tunnel.protocol.frames import Frame
from tunnel.protocol.messages import Message
from tunnel.protocol.opening import Opening
from tunnel.protocol.reasons import ProtocolError, Reason, Refused
from tunnel.routing.path import LocalLink, Path
from tunnel.routing.peer import FlowContext, Peer
from tunnel.routing.states import describe_link

_LINKED = Stage.LINKED


class DialService(Action, frozen=True):
    """The exit's part: accept the flow with a socket, or close it."""

    peer: Peer
    end: FlowEnd
    is_splice: bool = False


def forbidden(opener: Node | None, exit: Node | None, service: str) -> Refused | None:
    """Why `opener` may not reach `service`. A relay, which is no node, may reach all."""
    if opener is None:
        return None
    stranger = exit and exit.name != opener.name and not opener.role.may_talk_to(exit.role)
    if opener.role.may_reach(service) and not stranger:
        return None
    text = f"{opener.name} is a {opener.role}: it may not reach {service}"
    return Refused(Reason.FORBIDDEN, text)


class Core(Endpoint, ABC):
    """A relay's has no name."""

    def __init__(
        self, events: Events, rng: Random, identity: Identity, name: str, resume_window: float
    ) -> None:
        super().__init__(events, rng, identity)
        self.name = name
        self.directory = Directory()
        self.links: dict[int, Link] = {}  # by the other end's incarnation
        self.peers: dict[int, Peer] = {}  # likewise
        self.node_peers: dict[str, Peer] = {}  # those that are nodes, by name
        self.flows = FlowContext(self.outbox, events, Budget(PROCESS_BUDGET), resume_window)
        self.accepts_flows = True
        self._logged: WeakKeyDictionary[Link, str] = WeakKeyDictionary()
        self._local_peers: dict[int, Peer] = {}
        self._own_node = self._local_pair(self.flows)
        # Two sockets of this process are joined by a flow too, which no one else need know of.
        unlisted = FlowContext(self.outbox, events, self.flows.budget, resume_window)
        unlisted.is_logged = False
        self._splices = self._local_pair(unlisted)

    @property
    def flow_count(self) -> int:
        return sum(self.flows.flow_counts.values()) - len(self._own_node[1].flows)

    def online(self, node: str) -> bool:
        peer = self._peer_for(node)
        return peer is not None and peer.online

    def open(self, target: Target, opening: Opening, now: float) -> tuple[Peer, FlowEnd]:
        """Raises Refused."""
        peer = self._peer_to_open(target)
        end = peer.open(opening, now)
        self._on_flow(peer, now)
        return peer, end

    def open_splice(self, now: float) -> tuple[Peer, FlowEnd]:
        return self._splices[0], self._splices[0].open(Opening("", "", False), now)

    def receive(self, connection: Connection, frame: Frame, now: float) -> None:
        if connection.stage is not _LINKED:
            super().receive(connection, frame, now)
            return
        link = self.links[connection.incarnation]
        passed = link.receive(connection, frame, now)
        if isinstance(passed, Frame):
            self._route(link, frame, now)
        elif passed:
            self._on_message(link, passed, now)

    def receive_local(self, incarnation: int, frame: Frame, now: float) -> None:
        peer = self._local_peers[incarnation]
        if peer not in self._splices:
            self._deliver(peer, frame, now)
        elif end := peer.receive(frame, now):
            self.outbox.actions.append(DialService(peer, end, is_splice=True))

    def on_partial_frame(self, connection: Connection, now: float) -> None:
        if connection.stage is _LINKED:
            self.links[connection.incarnation].note_use(connection, now)

    def confirm(self, connection: Connection, frame: Frame, now: float) -> None:
        if connection.stage is _LINKED:
            self.links[connection.incarnation].confirm(connection, frame, now)

    def on_moved(self, connection: Connection, remote: Address, now: float) -> None:
        super().on_moved(connection, remote, now)
        if connection.stage is _LINKED:  # QUIC follows to a new address, and no lane does
            self.links[connection.incarnation].probe(now)

    def close(self, now: float) -> None:
        self.reset_flows(now)
        self._close_links(now)
        for connection in self.gate.unfinished():
            self.outbox.close(connection)

    def reset_flows(self, now: float) -> None:
        self.accepts_flows = False
        for peer in (*self.peers.values(), *self._local_peers.values()):
            peer.reset_flows(Reason.SHUTDOWN, self._stopping, now)

    def _deliver(self, peer: Peer, frame: Frame, now: float) -> None:
        end = peer.receive(frame, now)
        if end is None:
            return
        most = MAX_WORKER_FLOWS if peer.node and peer.node.role is not Role.MEMBER else MAX_FLOWS
        own = self.directory.nodes.get(self.name)
        refusal = self._overload(peer, 1, most) or forbidden(peer.node, own, end.opening.service)
        if refusal or not self.name:
            peer.close(end, refusal or Refused(Reason.NOT_EXPOSED, "a relay has no services"), now)
        else:
            self.outbox.actions.append(DialService(peer, end))
            self._on_flow(peer, now)

    def _meet(self, peer: Peer, now: float) -> Peer:
        """A new peer: a node that the directory admits, or a relay."""
        if old := self.node_peers.get(peer.name) or self.peers.get(peer.incarnation):
            self._part(old, Reason.RESTARTED, f"{old} has restarted", now)
        self.peers[peer.incarnation] = peer
        if peer.name:
            self.node_peers[peer.name] = peer
        return peer

    def _new_peer(
        self, node: Node | None, incarnation: int, path: Path | None = None, last_flow: int = 0
    ) -> Peer:
        numbers = FlowNumbers(self.incarnation < incarnation, last_flow)
        return Peer(self.flows, node, incarnation, path or Path(incarnation), numbers)

    def _part(self, peer: Peer, reason: Reason, detail: str, now: float) -> None:
        peer.part(reason, detail, now)
        if self.peers.get(peer.incarnation) is peer:
            del self.peers[peer.incarnation]
            self.node_peers.pop(peer.name, None)

    def _end_forbidden(self, peer: Peer, now: float) -> None:
        own = self.directory.nodes.get(self.name)
        for end in list(peer.flows.values()):
            ends = (peer.node, own) if end.is_exit else (own, peer.node)
            if refusal := forbidden(*ends, end.opening.service):
                peer.close(end, refusal, now)

    def _on_connection_lost(self, connection: Connection, error: Exception, now: float) -> None:
        link = self.links[connection.incarnation]
        link.drop(connection, now)
        if isinstance(error, ProtocolError):
            self._on_violation(link, error, now)
        else:
            link.probe(now)

    def _on_due(self, timed: Timed, now: float) -> None:
        if isinstance(timed, Link):
            if self.links.get(timed.incarnation) is timed:
                self._review(timed, now)
                if self.events.debugging:
                    self._log_change(timed)
        elif isinstance(timed, Peer):
            timed.on_deadline(now)
        elif isinstance(timed, LateFrames):
            if link := self.links.get(timed.incarnation):
                link.flush_late(now)
        else:
            super()._on_due(timed, now)

    def _log_change(self, link: Link) -> None:
        text, peer = describe_link(link), self.peers.get(link.incarnation)
        if peer and text != self._logged.get(link):
            self._logged[link] = text
            self.events.debug("link_changed", f"the link to {peer} is {text}")

    def _on_fault(self, timed: Timed, now: float) -> None:
        if isinstance(timed, Link):
            for connection in list(timed.connections):
                timed.drop(connection, now)
        elif isinstance(timed, Peer):
            timed.reset_flows(Reason.INTERNAL, "an internal error", now)
        super()._on_fault(timed, now)

    def _local_pair(self, context: FlowContext) -> tuple[Peer, Peer]:
        first = -1 - len(self._local_peers)  # no real incarnation is negative
        for near, far in ((first, first - 1), (first - 1, first)):
            peer = Peer(context, None, near, Path(near), FlowNumbers(odd=near == first))
            peer.name = self.name
            peer.route(LocalLink(self.outbox, near, far), 0.0)
            self._local_peers[near] = peer
        return self._local_peers[first], self._local_peers[first - 1]

    def _peer_for(self, node: str) -> Peer | None:
        return self._own_node[0] if node and node == self.name else self.node_peers.get(node)

    def _peer_to_open(self, target: Target) -> Peer:
        nodes = self.directory.nodes
        node = nodes.get(target.node)
        if refusal := forbidden(nodes.get(self.name), node, target.service):
            raise refusal
        if self.name and not nodes:
            raise Refused(Reason.OFFLINE, "this agent has not reached a relay yet")
        if not node:
            raise Refused(Reason.UNKNOWN_NODE, f"no node is called {target.node}")
        if node.revoked:
            raise Refused(Reason.REVOKED, f"{node.name} was revoked")
        peer = self._peer_for(node.name)
        if not peer or not peer.online:
            raise Refused(Reason.OFFLINE, f"{node.name} is offline")
        if refusal := self._overload(peer, 0, MAX_FLOWS):
            raise refusal
        return peer

    def _overload(self, peer: Peer, counted: int, most: int) -> Refused | None:
        if not self.accepts_flows:
            return Refused(Reason.SHUTDOWN, self._stopping)
        if len(peer.flows) - counted >= most:
            return Refused(Reason.LIMIT, f"there are {most} flows with {peer}, the limit")
        return None

    @property
    def _stopping(self) -> str:
        return f"{self.name or 'the relay'} is stopping"

    def _on_flow(self, peer: Peer, now: float) -> None:
        """A flow to or from `peer` has begun."""

    @abstractmethod
    def _route(self, link: Link, frame: Frame, now: float) -> None:
        """Take a frame that is not for the link itself."""

    @abstractmethod
    def _on_message(self, link: Link, message: Message, now: float) -> None: ...

    @abstractmethod
    def _review(self, link: Link, now: float) -> None:
        """Review the link, and act on its news."""

    @abstractmethod
    def _on_violation(self, link: Link, error: ProtocolError, now: float) -> None: ...

    @abstractmethod
    def _close_links(self, now: float) -> None: ...
