"""A relay's core: which nodes get a link, and what is forwarded between them."""

from math import inf
from random import Random

from tunnel.deadlines import Timed
from tunnel.errors import TunnelError
from tunnel.events import Events
from tunnel.identity import Identity
from tunnel.limits import (
    IDLE_OFFLINE_AFTER,
    MAX_JOINS,
    OFFLINE_AFTER,
    PENALTY,
    REPLY_TIMEOUT,
    RESUME_WINDOW,
)
from tunnel.link.connection import Connection
from tunnel.link.link import Link, News
from tunnel.link.outbox import Action
from tunnel.protocol.directory import Directory, Role
from tunnel.protocol.frames import LOST, Frame
from tunnel.protocol.messages import (
    Block,
    Draining,
    Elsewhere,
    Hello,
    Lookup,
    Message,
    Offer,
    Refusal,
    Sighting,
)
from tunnel.protocol.reasons import HungUp, ProtocolError, Reason
from tunnel.routing.admission import Admission, Applicant, Verdict, revoked
from tunnel.routing.core import Core
from tunnel.routing.linked_node import LinkedNode
from tunnel.routing.presence import PresenceBroadcaster
from tunnel.routing.states import NodeState

_MEMBERS_ASKED = 3  # whether another relay reaches a node that this one has lost
_LONGEST_REFUSAL = 2000


class AskRegistry(Action, frozen=True):
    """Spend `hello.secret`, or else answer `hello.request`. Then call `RelayCore.on_answer`,
    after any `set_directory` that follows from it.
    """

    connection: Connection
    hello: Hello


class RecordOffer(Action, frozen=True):
    name: str
    offer: Offer


class RelayCore(Core):
    def __init__(
        self, events: Events, rng: Random, identity: Identity, resume_window: float = RESUME_WINDOW
    ) -> None:
        super().__init__(events, rng, identity, "", resume_window)
        self.linked: dict[str, LinkedNode] = {}
        self.by_incarnation: dict[int, LinkedNode] = {}
        self._joins = 0  # that wait for the registry
        self._presence = PresenceBroadcaster(self.outbox)
        self._nodes_at: dict[str, set[str]] = {}  # online, by IP address
        self._admission = Admission(self.outbox, events)
        self._draining = False

    def set_directory(self, directory: Directory, now: float) -> None:
        self.directory = directory
        for name, linked in list(self.linked.items()):
            node = directory.nodes.get(name)
            if not node or node.revoked or node.key != linked.node.key:
                self._unlink(linked, Reason.REVOKED, revoked(name), now)
                continue
            if (node.role, node.network) != (linked.node.role, linked.node.network):
                linked.partners.clear()
                for each in self.linked.values():
                    each.partners.pop(linked.link.incarnation, None)
                # That it is online is news to those who could not know it until now.
                for sighting in (Sighting(name), linked.sighting()):
                    self._presence.sighted(sighting, now)
            linked.node = linked.peer.node = node
        self._presence.set_directory(directory, now)

    def set_identity(self, identity: Identity, now: float) -> None:
        """Agents pin the new key at their next dial, so each is given cause for one."""
        self.identity = identity
        for link in self.links.values():
            if link.connections:
                link.drop(link.connections[-1], now)

    def roles_at(self, ip: str) -> set[Role]:
        return {self.linked[name].node.role for name in self._nodes_at.get(ip, ())}

    def states(self) -> dict[str, NodeState]:
        return {name: linked.state() for name, linked in self.linked.items()}

    def drain(self) -> None:
        self._draining = True
        for link in self.links.values():
            link.tell(Draining())

    def on_answer(self, asked: AskRegistry, answer: bytes | TunnelError, now: float) -> None:
        """An error with a true `retry` attribute has the agent try again; any other is final."""
        connection, hello = asked.connection, asked.hello
        self._joins -= 1
        if isinstance(answer, TunnelError):
            refusal = Refusal(str(answer)[:_LONGEST_REFUSAL], not getattr(answer, "retry", False))
            if hello.secret:
                self._refuse(Applicant(connection, hello), "join", refusal)
            else:
                self._answer(connection, refusal)
        elif hello.secret:
            self._admit(Applicant(connection, hello), now)
        else:
            self._answer(connection, reply=answer)
            connection.deadline = inf
            self.outbox.wake(connection, now + REPLY_TIMEOUT)

    def _route(self, link: Link, frame: Frame, now: float) -> None:
        sender = self.by_incarnation[link.incarnation]
        if not frame.peer:
            self._deliver(sender.peer, frame, now)
            return
        addressee = self.by_incarnation.get(frame.peer)
        if addressee and (
            link.incarnation in addressee.partners or self._pair(sender, addressee, now)
        ):
            frame.peer = link.incarnation
            sender.peer.bytes_received += len(frame.payload)
            addressee.peer.path.bytes_sent += len(frame.payload)
            addressee.link.send(frame, now)

    def _pair(self, sender: LinkedNode, addressee: LinkedNode, now: float) -> bool:
        """Whether frames may pass from now on."""
        if addressee is sender:
            raise ProtocolError("a frame addressed to its own sender")
        incarnation = sender.link.incarnation
        if now < addressee.blocked_until.get(incarnation, 0):
            return False
        if not sender.node.role.may_talk_to(addressee.node.role):
            if not (sender.node.network and addressee.node.network):
                return False
            self._presence.introduce(addressee, [sender.node.number])
        addressee.partners = dict.fromkeys(
            (incarnation, *(each for each in addressee.partners if each in self.by_incarnation))
        )
        return True

    def _on_message(self, link: Link, message: Message, now: float) -> None:
        linked = self.by_incarnation[link.incarnation]
        name = linked.node.name
        match message:
            case Offer():
                linked.offer = message
                self._on_change(linked, now)
                self.outbox.actions.append(RecordOffer(name, message))
            case Lookup(numbers=numbers):
                self._look_up(linked, numbers, now)
            case Block(incarnation=incarnation):
                before = linked.blocked_until.items()
                linked.blocked_until = {key: t for key, t in before if key in self.by_incarnation}
                linked.blocked_until[incarnation] = now + PENALTY
                linked.partners.pop(incarnation, None)
            case Elsewhere(incarnation=incarnation):
                lost = self.by_incarnation.get(incarnation)
                overdue = lost and now >= lost.link.down_since + OFFLINE_AFTER
                if lost and overdue and linked.node.role is Role.MEMBER:
                    text = f"this relay has lost {lost.node.name}, and another reaches it"
                    lost.peer.reset_flows(Reason.EXPIRED, text, now)
            case Refusal():
                self.events.info("node_offline", f"{name} is offline: its agent stopped", node=name)
                self._unlink(linked, Reason.SHUTDOWN, Refusal(f"{name} has stopped"), now)
            case _:
                raise ProtocolError(f"an agent may not send {type(message).__name__}")

    def _look_up(self, linked: LinkedNode, numbers: tuple[int, ...], now: float) -> None:
        if linked.node.network:
            if new := set(numbers) - linked.contacts:  # it is kept up to date on the others
                self._presence.introduce(linked, new)
            for node in filter(None, map(self._presence.node_numbered, numbers)):
                other = self.linked.get(node.name)
                if other and other is not linked and linked.link.incarnation not in other.partners:
                    self._pair(linked, other, now)  # so that it knows the first packet's sender

    def _on_due(self, timed: Timed, now: float) -> None:
        match timed:
            case PresenceBroadcaster():
                timed.publish(self.linked, now)
            case Applicant():
                self._admit(timed, now)
            case LinkedNode():
                self._ask_elsewhere(timed, now)
            case _:
                super()._on_due(timed, now)

    def _review(self, link: Link, now: float) -> None:
        linked = self.by_incarnation[link.incarnation]
        offline_after = IDLE_OFFLINE_AFTER if linked.may_be_unaware else OFFLINE_AFTER
        news, name = link.review(False, offline_after, now), linked.node.name
        if News.CHANGE in news:
            self._on_change(linked, now)
        if News.NEW_MAIN in news:
            self._presence.brief(linked)
            if self._draining:
                link.tell(Draining())
        if News.LOSS in news:
            linked.peer.resync(now)
            for partner in filter(None, map(self.links.get, linked.partners)):
                partner.send(Frame(LOST, peer=link.incarnation), now)
                link.send(Frame(LOST, peer=partner.incarnation), now)
        if News.OVERFLOW in news:
            text = f"{name} reads too slowly for what is sent to it; some frames must be sent again"
            self.events.warn("limit_reached", text, reason="queue", node=name)

    def _on_change(self, linked: LinkedNode, now: float) -> None:
        name, link, peer = linked.node.name, linked.link, linked.peer
        if link.is_confirmed:
            linked.hung_up = False
        if linked.offer and link.healthy:
            peer.route(link, now)
            peer.path.copy_link = link if link.lanes.has_second_pipe else None
        else:
            peer.lose(now, unaware=linked.may_be_unaware)
            self.outbox.wake(linked, link.down_since + OFFLINE_AFTER)
        self._presence.sighted(linked.sighting(), now)
        if linked.online and linked.sources is None:
            self.events.info(
                "node_online", f"{name} is online", node=name, source=link.remote or ""
            )
        elif not linked.online and linked.sources is not None:
            self.events.warn("node_offline", f"{name} is offline: its link is silent", node=name)
        self._place(linked, {c.remote.host for c in link.connections} if linked.online else None)

    def _ask_elsewhere(self, lost: LinkedNode, now: float) -> None:
        """etcd tries another relay's URL only once its sockets to this one have closed. So flows
        to a lost node are given up early if, and only if, that would lead somewhere.
        """
        is_alone = len(self.directory.relays) <= 1
        if lost.link.healthy or not lost.peer.flows or lost.may_be_unaware or is_alone:
            return
        members = [
            each.link
            for each in self.linked.values()
            if each.node.role is Role.MEMBER and each.link.healthy
        ]
        for link in self._rng.sample(members, min(len(members), _MEMBERS_ASKED)):
            link.tell(Elsewhere(lost.link.incarnation))
        self.outbox.wake(lost, now + OFFLINE_AFTER / 2)

    def _on_connection_lost(self, connection: Connection, error: Exception, now: float) -> None:
        self.by_incarnation[connection.incarnation].hung_up |= isinstance(error, HungUp)
        super()._on_connection_lost(connection, error, now)

    def _on_violation(self, link: Link, error: ProtocolError, now: float) -> None:
        linked = self.by_incarnation[link.incarnation]
        name = linked.node.name
        text = f"{name} broke the protocol ({error}), and is kept out for {PENALTY:g} s"
        self.events.warn("protocol_violation", text, node=name)
        self._admission.bar(name, Refusal(text), now)
        self._unlink(linked, Reason.PROTOCOL, Refusal(text), now)

    def _close_links(self, now: float) -> None:
        for linked in list(self.linked.values()):
            farewell = Refusal("the relay has stopped", stopped=True)
            self._unlink(linked, Reason.SHUTDOWN, farewell, now)

    def _on_hello(self, connection: Connection, hello: Hello, now: float) -> None:
        applicant = Applicant(connection, hello)
        # A token is spent even by an agent whose key is admitted already.
        if not (hello.secret or hello.request):
            self._admit(applicant, now)
        elif self._joins >= MAX_JOINS:
            self._refuse(applicant, "busy", Refusal("too many joins wait; trying again"))
        else:
            self._joins += 1
            self.outbox.actions.append(AskRegistry(connection, hello))

    def _admit(self, applicant: Applicant, now: float) -> None:
        connection, incarnation = applicant.connection, applicant.incarnation
        name = applicant.hello.name
        node, linked = self.directory.nodes.get(name), self.linked.get(name)
        if connection.closed:
            return
        match self._admission.judge(applicant, node, linked, now):
            case Refusal() as refusal:
                self._answer(connection, refusal)
            case Verdict.OBSERVE:
                self._answer(connection)
            case Verdict.REPLACE if linked:
                self._unlink(linked, Reason.RESTARTED, Refusal(f"{name} has restarted"), now)
                self._admit(applicant, now)
            case Verdict.LINK if linked:
                self._welcome(connection, now, len(self.directory.nodes))
                linked.link.adopt(connection, now)
            case Verdict.LINK if incarnation in self.peers:  # two keys can be made to match
                self._refuse(applicant, "handshake", Refusal("restart this agent"))
            case Verdict.LINK if node:
                link = self.links[incarnation] = Link(self.outbox, self._rng, incarnation)
                peer = self._meet(self._new_peer(node, incarnation), now)
                linked = LinkedNode(node, link, peer, applicant.hello.takes_changes)
                self.linked[name] = self.by_incarnation[incarnation] = linked
                self._admit(applicant, now)

    def _refuse(self, applicant: Applicant, reason: str, refusal: Refusal) -> None:
        node = self.directory.nodes.get(applicant.hello.name)
        self._answer(applicant.connection, self._admission.refuse(applicant, node, reason, refusal))

    def _unlink(self, linked: LinkedNode, reason: Reason, farewell: Refusal, now: float) -> None:
        name, incarnation = linked.node.name, linked.link.incarnation
        self._part(linked.peer, reason, farewell.text, now)
        linked.link.close(farewell, now)
        self._place(linked, None)
        del self.linked[name], self.by_incarnation[incarnation], self.links[incarnation]
        self._presence.sighted(Sighting(name), now)

    def _place(self, linked: LinkedNode, sources: set[str] | None) -> None:
        for ip in linked.sources or ():
            self._nodes_at[ip].discard(linked.node.name)
            if not self._nodes_at[ip]:
                del self._nodes_at[ip]
        linked.sources = sources
        for ip in sources or ():
            self._nodes_at.setdefault(ip, set()).add(linked.node.name)
