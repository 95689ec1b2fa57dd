"""The one place that picks the link for each frame to one peer, and seals it if a relay is next."""

from msgspec.structs import replace

from tunnel.limits import MAX_COPIED
from tunnel.link.link import Link
from tunnel.link.outbox import Action, Outbox
from tunnel.protocol.flow_end import FlowEnd
from tunnel.protocol.frames import ACK, COPY, DATA, FIN, PACKET, SEALED, Frame
from tunnel.protocol.quiet import quiet_from
from tunnel.protocol.seal import Seal


class LoopBack(Action, frozen=True):
    """Hand this frame to `Core.receive_local`."""

    incarnation: int
    frame: Frame


class LocalLink:
    """From a process to itself."""

    def __init__(self, outbox: Outbox, incarnation: int, far_end: int) -> None:
        self.incarnation = incarnation
        self._outbox = outbox
        self._far_end = far_end

    def send(self, frame: Frame, now: float) -> None:
        self._outbox.actions.append(LoopBack(self._far_end, frame))

    send_late = send


class Path:
    def __init__(self, incarnation: int, seal: Seal | None = None) -> None:
        self.seal = seal  # between two agents
        self.link: Link | LocalLink | None = None  # kept while unreachable: it may yet deliver
        self.bulk_link: Link | LocalLink | None = None
        self.copy_link: Link | None = None  # for the second of two; perhaps the same link
        self.bytes_sent = 0
        self._incarnation = incarnation

    def send(self, frame: Frame, now: float, end: FlowEnd | None = None) -> None:
        link, twice = self.link, False
        if end and frame.kind in (DATA, FIN):
            if end.flow.outbound.is_heavy:
                link = self.bulk_link
            elif self.copy_link:
                end.quiet_from = quiet_from(end.quiet_from, len(frame.payload), now)
                twice = end.quiet_from <= now
        if link is None:
            return
        self.bytes_sent += len(frame.payload)
        if not (ready := self._ready_for(link, frame)):
            return
        if twice and (second := self.copy_link) and _has_room_for_copy(second, frame, now):
            # So that neither a lost packet nor a dead path holds a heartbeat up. On one link the
            # copy takes TLS, which costs a fraction of what QUIC does, and so it goes first.
            link.send(_as_copy(ready) if second is link else ready, now)
            if late := self._ready_for(second, frame, ready):
                second.send_late(late, now)
        elif frame.kind == ACK and end and end.flow.done:  # it only lets the other end forget
            link.send_late(ready, now)
        else:
            link.send(ready, now)

    def send_packet(self, payload: bytes, now: float, *, twice: bool = False) -> None:
        """Packets are sealed on a direct link too, since that is what weeds out their copies."""
        link, second = self.link, self.copy_link
        if not (link and self.seal and (frame := self.seal.seal(PACKET, 0, payload))):
            return
        self.bytes_sent += len(payload)
        if twice and second and _has_room_for_copy(second, frame, now):
            second.send(self._addressed(_as_copy(frame) if second is link else frame, second), now)
        link.send(self._addressed(frame, link), now)

    def _ready_for(
        self, link: Link | LocalLink, frame: Frame, earlier: Frame | None = None
    ) -> Frame | None:
        """Sealed if a relay will forward it, and only once: `earlier` is for another link."""
        if link.incarnation == self._incarnation:
            return frame
        if earlier and earlier is not frame:
            return earlier
        return self.seal.seal(SEALED, frame.flow, frame.encode()) if self.seal else None

    def _addressed(self, frame: Frame, link: Link | LocalLink) -> Frame:
        return replace(frame, peer=0) if link.incarnation == self._incarnation else frame


def _as_copy(frame: Frame) -> Frame:
    return replace(frame, flags=frame.flags | COPY)


def _has_room_for_copy(link: Link, frame: Frame, now: float) -> bool:
    return len(frame.payload) <= MAX_COPIED and not link.delay_is_rising and link.copies.allow(now)
