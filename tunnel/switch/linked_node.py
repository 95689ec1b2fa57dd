"""A node as its relay holds it: the link, and the forwarding of what comes in on it."""

from typing import Protocol

from tunnel.limits import PENALTY
from tunnel.links.link import Link
from tunnel.protocol.directory import Node
from tunnel.protocol.frames import LOST, OPEN, RESET, Frame
from tunnel.protocol.ledger import reset_frame
from tunnel.protocol.messages import Message, Offer, Refusal, Shun, Sighting
from tunnel.protocol.opening import split_opening
from tunnel.protocol.reasons import ProtocolError
from tunnel.switch.states import NodeState, milliseconds
from tunnel.switch.switch import Switch, forbidden


class NodeHolder(Protocol):
    switch: Switch
    by_incarnation: dict[int, "LinkedNode"]

    def on_offer(self, linked: "LinkedNode", offer: Offer) -> None: ...

    def on_change(self, linked: "LinkedNode") -> None: ...

    def on_new_main(self, linked: "LinkedNode") -> None: ...

    def on_leave(self, linked: "LinkedNode") -> None: ...

    def on_violation(self, linked: "LinkedNode", error: ProtocolError) -> None: ...


class LinkedNode:
    def __init__(self, hub: NodeHolder, node: Node, incarnation: int) -> None:
        self.node = node
        self.link = Link(hub.switch.loop, self, node.name, incarnation)
        self.link.on_overflow = self._on_overflow
        self.peer = hub.switch.meet(node.name, incarnation)
        self.ready = False  # it has the directory, and has said what it offers
        self.partners: dict[int, None] = {}  # the incarnations that have sent frames to it
        self._hub = hub
        self._loop = hub.switch.loop
        self._shunned: dict[int, float] = {}

    @property
    def online(self) -> bool:
        return self.ready and self.link.online

    def sighting(self) -> Sighting:
        link = self.link
        reachable = self.ready and link.healthy
        return Sighting(
            link.name, link.incarnation, reachable, link.transport, link.has_tls, link.rtt
        )

    def state(self) -> NodeState:
        link, peer, online = self.link, self.peer, self.online
        return NodeState(
            online=online,
            transport=link.transport if online else None,
            rtt_ms=milliseconds(link.rtt) if online else None,
            flows=len(peer.flows),
            bytes_sent=peer.bytes_sent,
            bytes_received=peer.bytes_received,
            lanes=link.lanes,
            source=str(link.remote) if online else None,
        )

    def on_frame(self, link: Link, frame: Frame) -> None:
        if not frame.peer:
            self.peer.receive(frame)
            return
        addressee = self._hub.by_incarnation.get(frame.peer)
        if addressee is None:
            return
        if link.incarnation not in addressee.partners and not self._introduce(addressee):
            return
        if frame.flags & OPEN and frame.kind < RESET:
            service = split_opening(frame.payload)[0].service
            if refusal := forbidden(self.node, service):
                answer = reset_frame(frame.flow, refusal.reason, str(refusal))
                answer.peer = frame.peer
                link.send(answer)
                return
        frame.peer = link.incarnation
        self.peer.bytes_received += len(frame.payload)
        addressee.peer.bytes_sent += len(frame.payload)
        addressee.link.send(frame)

    def on_message(self, link: Link, message: Message) -> None:
        match message:
            case Offer():
                self.ready = True
                self.on_change(link)
                self._hub.on_offer(self, message)
            case Shun(incarnation=incarnation):
                known = self._hub.by_incarnation
                self._shunned = {key: t for key, t in self._shunned.items() if key in known}
                self._shunned[incarnation] = self._loop.now + PENALTY
                self.partners.pop(incarnation, None)
            case Refusal():
                self._hub.on_leave(self)
            case _:
                raise ProtocolError(f"an agent may not send {type(message).__name__}")

    def on_loss(self, link: Link) -> None:
        self.peer.resync()
        for incarnation in list(self.partners):
            if partner := self._hub.by_incarnation.get(incarnation):
                partner.link.send(Frame(LOST, peer=link.incarnation))
            else:
                del self.partners[incarnation]

    def on_new_main(self, link: Link) -> None:
        self._hub.on_new_main(self)

    def on_change(self, link: Link) -> None:
        self.peer.route(link if self.ready and link.healthy else None)
        self._hub.on_change(self)

    def on_violation(self, link: Link, error: ProtocolError) -> None:
        self._hub.on_violation(self, error)

    def _on_overflow(self) -> None:
        name = self.node.name
        text = f"{name} reads too slowly for what is sent to it; some frames must be sent again"
        self._hub.switch.events.warn("limit_reached", text, reason="queue", node=name)

    def _introduce(self, addressee: "LinkedNode") -> bool:
        if addressee is self:
            raise ProtocolError("a frame addressed to its own sender")
        incarnation = self.link.incarnation
        if not self.node.role.may_talk_to(addressee.node.role):
            return False
        if self._loop.now < addressee._shunned.get(incarnation, 0):
            return False
        known = self._hub.by_incarnation
        addressee.partners = dict.fromkeys(
            (incarnation, *(each for each in addressee.partners if each in known))
        )
        return True
