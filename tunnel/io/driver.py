"""Does what the core has put in its outbox, at the end of each turn of the loop."""

from collections.abc import Callable
from typing import Any, TypeVar

from tunnel.io.pipe import Pipe
from tunnel.io.pump import Pump
from tunnel.io.timers import Scheduler, Timer
from tunnel.link.connection import Connection
from tunnel.link.endpoint import Endpoint
from tunnel.link.outbox import Action, Close
from tunnel.protocol.flow_end import FlowEnd

A = TypeVar("A", bound=Action)

_PASSES = 4  # in one turn; a flow within this process could otherwise keep it for ever


class Driver:
    def __init__(self, loop: Scheduler, core: Endpoint) -> None:
        self.loop = loop
        self.core = core
        self._outbox = core.outbox
        self.pumps: dict[FlowEnd, Pump] = {}
        self.dials: dict[Connection, Callable[[], None]] = {}  # how to cancel each
        self._pipes: dict[Connection, Pipe] = {}
        self._handlers: dict[type[Action], Callable[[Any], object]] = {Close: self._close}
        self._alarm = Timer(loop, lambda: None)  # only ends the loop's wait
        loop.each_turn.append(self.flush)

    def handle(self, kind: type[A], handler: Callable[[A], object]) -> None:
        self._handlers[kind] = handler

    def accept(self, pipe: Pipe) -> None:
        self.dials[pipe.connection] = pipe.close
        self.core.on_accept(pipe.connection, self.loop.now)

    def on_ready(self, pipe: Pipe, outcome: bytes | Exception) -> None:
        connection = pipe.connection
        if isinstance(outcome, Exception):
            self.core.on_closed(connection, outcome, self.loop.now)
            return
        self._pipes[connection] = pipe
        connection.remote = pipe.remote
        self.core.on_secured(connection, outcome, self.loop.now)

    def flush(self) -> None:
        outbox, passes = self._outbox, _PASSES
        while (
            outbox.flows or outbox.actions or outbox.connections or outbox.earliest <= self.loop.now
        ):
            if not passes:
                self._alarm.set(self.loop.now)
                return
            passes -= 1
            if outbox.actions:
                self._act()
            if outbox.flows:
                flows, outbox.flows = outbox.flows, []
                if len(flows) > 1:  # users wait for bytes, and seldom for an end
                    flows.sort(key=lambda end: not end.inbox)
                for end in flows:
                    if pump := self.pumps.get(end):
                        pump.wake()
            if outbox.earliest <= self.loop.now:
                self.core.on_deadline(self.loop.now)
            if outbox.connections:
                connections, outbox.connections = outbox.connections, []
                for connection in connections:
                    self._send(connection)
        if outbox.earliest < self._alarm.deadline:
            self._alarm.set(outbox.earliest)

    def stop(self) -> None:
        self.flush()
        self.loop.each_turn = [each for each in self.loop.each_turn if each != self.flush]

    def _act(self) -> None:
        actions, self._outbox.actions = self._outbox.actions, []
        for action in actions:
            try:
                self._handlers[type(action)](action)
            except Exception as error:
                self.core.events.fault(error)

    def _send(self, connection: Connection) -> None:
        frames, connection.queue = connection.queue, []
        if frames and (pipe := self._pipes.get(connection)) and not pipe.closed:
            try:
                pipe.send(frames)
            except Exception as error:
                pipe.fail(error)

    def _close(self, action: Close) -> None:
        self._send(action.connection)
        if pipe := self._pipes.pop(action.connection, None):
            pipe.close()
        if cancel := self.dials.pop(action.connection, None):
            cancel()
