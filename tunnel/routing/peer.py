"""The flows between this process and one run of another, whichever links carry them."""

from enum import Enum, auto
from math import inf

from tunnel.deadlines import Timed
from tunnel.events import Events
from tunnel.limits import IDLE_OFFLINE_AFTER, OFFLINE_AFTER, PEER_BUDGET, SWEEP
from tunnel.link.link import Link
from tunnel.link.outbox import Action, Outbox
from tunnel.protocol.budget import Budget
from tunnel.protocol.directory import Node
from tunnel.protocol.flow import Flow
from tunnel.protocol.flow_end import FlowEnd, FlowState
from tunnel.protocol.flow_numbers import FlowNumbers, read_reset, reset_frame
from tunnel.protocol.frames import LOST, OPEN, RESET, Frame
from tunnel.protocol.messages import Message, to_frame
from tunnel.protocol.opening import Opening, split_opening
from tunnel.protocol.reasons import ProtocolError, Reason, Refused
from tunnel.protocol.throttle import Throttle
from tunnel.routing.path import LocalLink, Path

_IDLE_CHECKS_PER_SWEEP = 200
_UNANSWERED_MARGIN = 10.0  # beyond both ends' resume windows
_OPEN = FlowState.OPEN  # an enum's attribute costs as much as a call
_ROUTINE = (Reason.RESET, Reason.SHUTDOWN)


class Reach(Enum):
    REACHABLE = auto()
    LOST = auto()  # no link leads there, and new flows wait for one
    OFFLINE = auto()  # new flows are refused, and open ones wait out the resume window


class FlowContext:
    """What all the peers of a process share."""

    def __init__(self, outbox: Outbox, events: Events, budget: Budget, window: float) -> None:
        self.outbox = outbox
        self.events = events
        self.budget = budget
        self.resume_window = window
        self.is_logged = True
        self.flow_counts: dict[int, int] = {}  # by incarnation, of the peers that have any


class GiveTurns(Action, frozen=True):
    """Let each flow that `Peer.next_turn` names read from its socket."""

    peer: "Peer"


class Peer(Timed):
    def __init__(
        self,
        context: FlowContext,
        node: Node | None,
        incarnation: int,
        path: Path,
        numbers: FlowNumbers,
    ) -> None:
        self.node = node  # None for a relay
        self.name = node.name if node else ""
        self.incarnation = incarnation
        self.path = path
        self.numbers = numbers
        self.flows: dict[int, FlowEnd] = {}
        self.reach = Reach.OFFLINE
        self.bytes_received = 0
        self.packets_noted_until = -inf
        self._context = context
        self._outbox = context.outbox
        self._budget = Budget(PEER_BUDGET, context.budget)
        self._throttle = Throttle()
        self._outgoing: list[Frame] = []  # what a flow has just said
        self._emit = self._outgoing.append  # made once, for all its flows
        self._unsettled: dict[int, FlowEnd] = {}
        self._unchecked: list[int] = []  # idle flows, which a lost RESET may have orphaned
        self._lost_at = self._offline_at = inf
        self._sync_at = self._sweep_at = self._age_at = inf

    def __str__(self) -> str:
        return self.name or "the relay"

    @property
    def online(self) -> bool:
        return self.reach is not Reach.OFFLINE

    def is_held_back(self, now: float) -> bool:
        """Between its paced chunks, a throttle has room for moments."""
        return self._throttle.is_full or now < self._throttle.full_at + SWEEP

    def route(self, link: Link | LocalLink, now: float, bulk_link: Link | None = None) -> None:
        """These links lead there now."""
        path, for_bulk = self.path, bulk_link or link
        if for_bulk is not path.bulk_link:
            self._throttle.change_path(now)
        elif link is path.link and self.reach is Reach.REACHABLE:
            return
        path.link, path.bulk_link = link, for_bulk
        self.reach, self._lost_at, self._offline_at = Reach.REACHABLE, inf, inf
        self.resync(now)

    def lose(self, now: float, *, unaware: bool = False) -> None:
        """No link leads there. An `unaware` node has yet to notice, and is given time for that."""
        if self.reach is Reach.REACHABLE:
            self.reach, self._lost_at = Reach.LOST, now
        if self.reach is Reach.LOST:
            wait = IDLE_OFFLINE_AFTER if unaware else OFFLINE_AFTER
            self._offline_at = self._lost_at + min(wait, self._context.resume_window)
            self._outbox.wake(self, self._offline_at)

    def resync(self, now: float, *, tell: bool = True) -> None:
        """Frames may have been lost: have every flow, at both ends, find out which."""
        if tell and (self.flows or self.numbers):
            self.path.send(Frame(LOST), now)
        if self.flows:
            self._sync_at = now
            self._outbox.wake(self, now)

    def receive(self, frame: Frame, now: float) -> FlowEnd | None:
        """The flow that `frame` has opened, if any."""
        self.bytes_received += len(frame.payload)
        opening = None
        if frame.flags & OPEN:
            opening, frame.payload = split_opening(frame.payload)
        end = self.flows.get(frame.flow)
        if end and frame.kind < RESET:
            self._deliver(end, frame, now)
        elif frame.kind == LOST:
            self.resync(now, tell=False)
        elif frame.kind > LOST:
            raise ProtocolError(f"a frame of kind {frame.kind} among a flow's")
        elif end:
            self._on_reset(end, read_reset(frame), now)
        elif opening and self.numbers.is_new(frame):
            end = self._add(frame.flow, opening, b"", now)
            self._deliver(end, frame, now)
            return end
        elif answer := self.numbers.answer(frame):
            self.path.send(answer, now)
        if self._throttle.waiting:
            self._outbox.actions.append(GiveTurns(self))
        return None

    def tell(self, message: Message, now: float) -> None:
        """Send another agent a message, by whichever link leads there."""
        frame = to_frame(message)
        frame.offset = next(self._outbox.serials)
        self.path.send(frame, now)

    def next_turn(self) -> FlowEnd | None:
        number = self._throttle.next_turn()
        return None if number is None else self.flows[number]

    def open(self, opening: Opening, now: float) -> FlowEnd:
        number = self.numbers.own_number(next(self._outbox.serials))
        return self._add(number, opening, opening.encode(), now)

    def send(self, end: FlowEnd, data: bytes, now: float) -> None:
        end.flow.send(data, now)
        if self._throttle.resume_at < self.deadline:
            self._outbox.wake(self, self._throttle.resume_at)
        self.flush(end, now)

    def flush(self, end: FlowEnd, now: float) -> None:
        """Send what the flow has just said. Call it after each use of `end.flow`."""
        if end.settled and end.state is _OPEN:
            end.settled = False
            self._unsettled[end.flow.number] = end
            if self._sweep_at == inf:
                self._sweep_at = now + SWEEP
                self._outbox.wake(self, self._sweep_at)
        while self._outgoing:
            self.path.send(self._outgoing.pop(0), now, end)

    def close(self, end: FlowEnd, refusal: Refused | None, now: float, tell: bool = True) -> None:
        """End the flow: cleanly, or else as `refusal` says."""
        if end.state is FlowState.CLOSED:
            return
        flow = end.flow
        end.state, end.refusal = FlowState.CLOSED, refusal
        self._outbox.flows.append(end)
        del self.flows[flow.number]
        self._count_flows()
        self._unsettled.pop(flow.number, None)
        # Once both directions are whole, the other end is owed a clean close whatever happens.
        cut = refusal if not flow.done else None
        self.numbers.close(flow.number, cut.reason if cut else flow.inbound.received)
        flow.release()
        if self._age_at == inf:
            self._age_at = now + self._context.resume_window
            self._outbox.wake(self, self._age_at)
        if refusal:
            if tell:
                self.path.send(reset_frame(flow.number, refusal.reason, str(refusal)), now)
            if self._context.is_logged and not end.opening.check:
                self._report(end, refusal)

    def fail(self, end: FlowEnd, error: Exception, now: float) -> None:
        """A fault of ours in one flow ends only that one."""
        self._context.events.fault(error)
        self._outgoing.clear()
        self.close(end, Refused(Reason.INTERNAL, f"an internal error: {error!r}"), now)

    def reset_flows(self, reason: Reason, detail: str, now: float) -> None:
        refusal = Refused(reason, detail)
        for end in list(self.flows.values()):
            # Its last ACK may have come together with the goodbye.
            is_whole = end.flow.done and end.flow.inbound.is_consumed
            self.close(end, None if is_whole else refusal, now)

    def part(self, reason: Reason, detail: str, now: float) -> None:
        self.reset_flows(reason, detail, now)
        self.path.link = self.path.bulk_link = self.path.copy_link = None
        self.reach, self.deadline = Reach.OFFLINE, inf

    def on_deadline(self, now: float) -> None:
        window = self._context.resume_window
        if now >= self._offline_at:
            self.reach, self._offline_at = Reach.OFFLINE, inf
            for end in [end for end in self.flows.values() if end.flow.opening]:
                self.close(end, Refused(Reason.OFFLINE, f"{self} is offline"), now)
        if now >= self._lost_at + window:
            self._lost_at = inf
            self.reset_flows(Reason.EXPIRED, f"{self} was unreachable for {window:g} s", now)
        if now >= self._sync_at:
            self._sync_at = inf
            self._unchecked = [number for number, end in self.flows.items() if end.settled]
            self._sweep_at = min(self._sweep_at, now + SWEEP)
            self._sync(list(self._unsettled), now)
        if now >= self._sweep_at:
            self._sweep(now)
        self._throttle.on_time(now)
        if self._throttle.waiting:
            self._outbox.actions.append(GiveTurns(self))
        if now >= self._age_at:
            self.numbers.age()
            self._age_at = now + window if self.numbers else inf
        soonest = min(self._offline_at, self._lost_at + window, self._sweep_at, self._age_at)
        self._outbox.wake(self, min(soonest, self._throttle.resume_at))

    def _deliver(self, end: FlowEnd, frame: Frame, now: float) -> None:
        if end.state is _OPEN:
            try:
                if data := end.flow.receive(frame, now):
                    end.inbox.append(data)
                self._outbox.flows.append(end)
                if self._outgoing:
                    self.flush(end, now)
            except ProtocolError:
                raise
            except Exception as error:
                self.fail(end, error, now)

    def _on_reset(self, end: FlowEnd, refusal: Refused, now: float) -> None:
        if refusal.reason is not Reason.RESET and end.state is _OPEN:
            self.close(end, refusal, now, tell=False)
        elif end.state is _OPEN:
            end.state, end.refusal, end.flow.silent = FlowState.RESET, refusal, True
            self._outbox.flows.append(end)

    def _add(self, number: int, opening: Opening, encoded: bytes, now: float) -> FlowEnd:
        flow = Flow(number, encoded, self._budget, self._throttle, self._emit, now)
        end = self.flows[number] = FlowEnd(flow, opening)
        self._count_flows()
        return end

    def _count_flows(self) -> None:
        if self.flows:
            self._context.flow_counts[self.incarnation] = len(self.flows)
        else:
            del self._context.flow_counts[self.incarnation]

    def _sync(self, flows: list[int], now: float) -> None:
        for number in flows:
            if end := self.flows.get(number):
                end.flow.sync()
                self.flush(end, now)

    def _sweep(self, now: float) -> None:
        self._sync(self._unchecked[-_IDLE_CHECKS_PER_SWEEP:], now)
        del self._unchecked[-_IDLE_CHECKS_PER_SWEEP:]
        longest_wait = 2 * self._context.resume_window + _UNANSWERED_MARGIN
        for number, end in list(self._unsettled.items()):
            try:
                needs_more = end.flow.tick(now)
                self.flush(end, now)
            except Exception as error:
                self.fail(end, error, now)
                continue
            if not needs_more:
                end.settled = True
                del self._unsettled[number]
            elif now - end.flow.heard_at > longest_wait:
                refusal = Refused(Reason.EXPIRED, f"{self} has a link but does not answer")
                self.close(end, refusal, now)
        self._sweep_at = now + SWEEP if self._unsettled or self._unchecked else inf

    def _report(self, end: FlowEnd, refusal: Refused) -> None:
        events, opening = self._context.events, end.opening
        report = events.info if refusal.reason in _ROUTINE else events.warn
        way = f"from {self} to " if end.is_exit else f"to {self}/"
        report(
            "flow_reset",
            f"reset a flow {way}{opening.service}: {refusal}",
            reason=refusal.reason.label,
            source=opening.source,
            **({"node": self.name} if self.name else {}),
        )
