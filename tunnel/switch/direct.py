"""Direct links between agents: when to try for one, and how long to keep it."""

from collections.abc import Iterable
from math import inf
from typing import Protocol

from tunnel.address import Address
from tunnel.links.connection import Connection
from tunnel.links.greeting import Caller
from tunnel.links.link import Link
from tunnel.links.network import Network
from tunnel.links.punch import Punch
from tunnel.links.timers import Timer
from tunnel.protocol.frames import Frame
from tunnel.protocol.messages import Candidates, Message, Refusal, to_frame
from tunnel.protocol.reasons import ProtocolError
from tunnel.switch.peer import Peer
from tunnel.switch.switch import Switch
from tunnel.switch.uplink import Uplink

MAX_DIRECT = 64  # links and attempts; further peers stay on the relay
_PUNCH_TAKES = 4.0
_SOONEST_AGAIN = 1.0  # however often the peer asks
_FIRST_RETRY, _LAST_RETRY = 2.0, 300.0
_KEEP_UNUSED = 120.0


class DirectHolder(Protocol):
    switch: Switch
    network: Network
    caller: Caller
    uplinks: dict[Address, Uplink]

    def reroute(self, names: Iterable[str] | None = None) -> None: ...

    def shun(self, peer: Peer, error: ProtocolError) -> None: ...

    def is_shunned(self, peer: Peer) -> bool: ...


class DirectPaths:
    def __init__(self, spoke: DirectHolder) -> None:
        self._spoke = spoke
        self._paths: dict[Peer, _DirectPath] = {}
        spoke.switch.on_flow = self._on_flow

    def link_to(self, peer: Peer) -> Link | None:
        link = path.link if (path := self._paths.get(peer)) else None
        return link if link and link.healthy else None

    def on_candidates(self, peer: Peer, candidates: Candidates) -> None:
        if path := self._path(peer):
            path.on_candidates(candidates)

    def forget_parted(self) -> None:
        for peer in list(self._paths):
            if self._spoke.switch.nodes.get(peer.name) is not peer:
                self._paths.pop(peer).close()

    def close(self) -> None:
        while self._paths:
            self._paths.popitem()[1].close()

    def _on_flow(self, peer: Peer) -> None:
        if peer.key and (path := self._path(peer)):
            path.used_at = self._spoke.switch.loop.now

    def _path(self, peer: Peer) -> "_DirectPath | None":
        if peer not in self._paths:
            self._paths = {other: path for other, path in self._paths.items() if not path.closed}
        if peer not in self._paths or self._paths[peer].closed:
            if len(self._paths) >= MAX_DIRECT and peer not in self._paths:
                return None
            self._paths[peer] = _DirectPath(self._spoke, peer)
        return self._paths[peer]


class _DirectPath:
    """Punches towards one peer while flows run, ever more rarely, until a link stands."""

    def __init__(self, spoke: DirectHolder, peer: Peer) -> None:
        self.link: Link | None = None
        self.closed = False
        self._spoke = spoke
        self._peer = peer
        self._loop = spoke.switch.loop
        self._punch: Punch | None = None
        self._punched_at = -inf
        self._retry = _FIRST_RETRY
        self._timer = Timer(self._loop, self._review)
        self.used_at = self._loop.now
        self._timer.set(self._loop.now)

    def on_candidates(self, candidates: Candidates) -> None:
        fresh = self._punch and not self.link and not self._punch.has_candidates
        if not fresh and not candidates.reply:
            if self._loop.now < self._punched_at + _SOONEST_AGAIN:
                return
            self._start()  # the peer has no link to us, whatever we have
        if self._punch:
            self._punch.aim(candidates.addresses)

    def close(self) -> None:
        self.closed = True
        self._stop()
        self._timer.cancel()

    def on_frame(self, link: Link, frame: Frame) -> None:
        if frame.peer:
            raise ProtocolError("a frame for or from a third party on a direct link")
        if not self._spoke.is_shunned(self._peer):
            self._peer.receive(frame)

    def on_message(self, link: Link, message: Message) -> None:
        if not isinstance(message, Refusal):
            raise ProtocolError(f"an agent may not send {type(message).__name__}")
        self._lose()

    def on_loss(self, link: Link) -> None:
        self._peer.resync()

    def on_new_main(self, link: Link) -> None:
        pass

    def on_change(self, link: Link) -> None:
        if not link.online:
            self._lose()
            return
        # Both ends dial, so several connections may stand; one end picks which stays.
        if self._spoke.switch.incarnation < link.incarnation:
            for spare in link.sound("quic")[:-1]:
                link.drop(spare)
        self._spoke.reroute([self._peer.name])

    def on_violation(self, link: Link, error: ProtocolError) -> None:
        self._spoke.shun(self._peer, error)
        self._lose()

    def _review(self) -> None:
        now = self._loop.now
        if self._peer.flows:
            self.used_at = now
        if now > self.used_at + _KEEP_UNUSED:
            self.close()
            self._spoke.reroute([self._peer.name])
            return
        if self._punch and now >= self._punched_at + _PUNCH_TAKES:
            self._punch.finish()
            if not self.link:
                self._stop()
        wanted = now < self.used_at + _PUNCH_TAKES + self._retry
        if not self._punch and wanted and now >= self._punched_at + _PUNCH_TAKES + self._retry:
            self._retry = min(2 * self._retry, _LAST_RETRY)
            self._start()
        self._timer.set(now + 1)

    def _start(self) -> None:
        spoke, peer = self._spoke, self._peer
        observers = [u for u in spoke.uplinks.values() if u.link and u.link.healthy]
        self._stop()
        spoke.reroute([peer.name])
        if not observers or not peer.key or not peer.online:
            self._retry = _FIRST_RETRY
            return
        self._punched_at = self._loop.now
        observer = next((u for u in observers if u.link is peer.path), observers[0])
        assert observer.link
        assert observer.link.remote
        try:
            self._punch = Punch(
                spoke.network,
                spoke.switch.events,
                spoke.caller,
                (observer.link.remote, observer.relay.pin),
                (peer.key, peer.incarnation),
                lambda candidates: peer.send(to_frame(candidates)),
                self._adopt,
            )
        except OSError as error:
            spoke.switch.events.warn("direct_failed", f"cannot open a UDP socket: {error}")

    def _adopt(self, connection: Connection) -> None:
        peer = self._peer
        if not self.link:
            self.link = Link(self._loop, self, peer.name, peer.incarnation)
            self._retry = _FIRST_RETRY
            self._spoke.switch.events.info(
                "direct_up", f"linked directly to {peer} at {connection.remote}", node=peer.name
            )
        self.link.adopt(connection)

    def _lose(self) -> None:
        name = self._peer.name
        self._spoke.switch.events.info("direct_down", f"lost the direct link to {name}", node=name)
        self._stop()
        self._spoke.reroute([name])

    def _stop(self) -> None:
        if self.link:
            self.link.close(Refusal("closed"))
        if self._punch:
            self._punch.close()
        self.link = self._punch = None
