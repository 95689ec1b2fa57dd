"""The table of what an agent exposes. It dials nothing else, whatever a relay asks."""

import socket
from collections.abc import Callable

import trio

from tunnel.config.agent import AgentSettings, Exposed
from tunnel.events import Events
from tunnel.exits import limits, responder
from tunnel.exits.exit import OUT_OF_DESCRIPTORS, Done, ExitContext, ServiceExit
from tunnel.exits.namespace import Namespace, NamespaceError, OtherNamespace
from tunnel.exits.states import FILE_NAME, read_used
from tunnel.io.listening import keep_reserve
from tunnel.io.loop import Loop
from tunnel.io.saved import SavedFile
from tunnel.protocol.directory import DEFAULT_SERVICES, RESPONDER, Role
from tunnel.protocol.messages import ServiceState
from tunnel.protocol.reasons import Reason, Refused


class Exits:
    def __init__(self, loop: Loop, nursery: trio.Nursery, events: Events) -> None:
        self.on_states_changed: Callable[[], object] = lambda: None
        self._nursery = nursery
        self._context = ExitContext(loop, nursery, events)
        self._netns: str | None = None
        self._namespace = Namespace()
        self._exits: dict[str, ServiceExit] = {}
        self._applied: tuple[AgentSettings, Role | None] | None = None
        self._used: frozenset[str] = frozenset()
        self._watching = trio.CancelScope()
        self._changed = trio.Event()

    def apply(self, settings: AgentSettings, role: Role | None) -> None:
        """`role` is None until a relay has told it; the role's defaults wait until then."""
        if self._applied == (settings, role):
            return
        if self._applied is None:
            self._used = read_used(settings.state)
            used_file = SavedFile(settings.state / FILE_NAME, self._context.events)
            self._context.tasks.keep_running(used_file.keep_saved)
            self._watching = self._context.tasks.keep_running(self._watch_states, used_file)
        self._applied = settings, role
        self._changed.set()
        if settings.netns != self._netns:
            self._use_namespace(settings.netns)
        wanted = settings.expose or [
            Exposed(name) for name in (DEFAULT_SERVICES[role] if role else ())
        ]
        if settings.network and role is Role.MEMBER and all(e.name != "apiserver" for e in wanted):
            wanted = [*wanted, Exposed("apiserver")]  # every node's API endpoint leads to it
        if role and not role.serves and wanted:
            self._context.events.warn("expose_ignored", f"a {role} exposes nothing; drop --expose")
            wanted = ()
        kept = {service.exposed: service for service in self._exits.values()}
        self._exits = {
            exposed.name: kept.get(exposed) or self._new_exit(exposed) for exposed in wanted
        }
        own = frozenset() if settings.netns else settings.tcp_addresses
        if own != self._context.own_listeners:
            self._context.own_listeners = own
            self._forget_endpoints()

    def pass_over(self, hosts: frozenset[str]) -> None:
        """Never look for a service at `hosts`, even if this host has those addresses."""
        if hosts != self._context.foreign_hosts:
            self._context.foreign_hosts = hosts
            self._forget_endpoints()

    def offered(self) -> dict[str, int]:
        """Each service's port on this node; 0 for a socket file."""
        return {name: service.port for name, service in self._exits.items()}

    def exposed(self) -> tuple[Exposed, ...]:
        return tuple(service.exposed for service in self._exits.values())

    def states(self) -> dict[str, ServiceState]:
        return {each.exposed.name: each.state for each in self._watched()}

    def dial(self, service: str, guarded: bool, done: Done) -> None:
        if exposed := self._exits.get(service):
            exposed.dial(guarded, done)
        elif service == RESPONDER and not guarded:
            done(self._responder())
        else:
            detail = f"the node does not expose {service}; start its agent with --expose {service}"
            done(Refused(Reason.NOT_EXPOSED, detail))

    def close(self) -> None:
        self._watching.cancel()
        self._namespace.close()

    def _new_exit(self, exposed: Exposed) -> ServiceExit:
        service = ServiceExit(exposed, self._namespace, self._context)
        service.state = "down" if exposed.name in self._used else "unused"
        return service

    def _watched(self) -> list[ServiceExit]:
        """The ports of a range come and go, so they have no state."""
        return [each for name, each in self._exits.items() if not name.endswith(f"-{each.port}")]

    async def _watch_states(self, used_file: SavedFile) -> None:
        told: dict[str, ServiceState] = {}
        while True:
            self._changed = trio.Event()
            async with trio.open_nursery() as checks:
                for service in self._watched():
                    checks.start_soon(service.refresh_state)
            if not self._changed.is_set() and (states := self.states()) != told:
                self._log_changes(told, states)
                told = states
                self.on_states_changed()
            used = frozenset(name for name, state in told.items() if state != "unused")
            if told and used != self._used:  # with no services, the role is not known yet
                self._used = used
                used_file.set(sorted(used))
            with trio.move_on_after(limits.STATE_INTERVAL):
                await self._changed.wait()

    def _log_changes(self, old: dict[str, ServiceState], new: dict[str, ServiceState]) -> None:
        for name, state in new.items():
            if state == "down" != old.get(name):
                self._context.events.warn("service_down", f"{name} does not answer", service=name)
            elif (old.get(name), state) == ("down", "up"):
                self._context.events.info("service_up", f"{name} answers again", service=name)

    def _forget_endpoints(self) -> None:
        for service in self._exits.values():
            service.forget_endpoint()

    def _use_namespace(self, netns: str | None) -> None:
        self._namespace.close()
        self._netns = netns
        self._namespace = OtherNamespace(netns, self._nursery) if netns else Namespace()
        self._exits = {}
        if netns:
            self._context.tasks.start(self._enter_early, self._namespace)

    async def _enter_early(self, namespace: Namespace) -> None:
        """So that a mistake shows at the start, and the first dial does not wait."""
        try:
            await namespace.addresses()
        except (NamespaceError, OSError) as error:
            message = f"{error}. The agent tries again at each connection"
            self._context.events.warn("netns_unavailable", message)

    def _responder(self) -> socket.socket | Refused:
        try:
            ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            keep_reserve(ours, theirs)
        except OSError:
            return Refused(Reason.LIMIT, OUT_OF_DESCRIPTORS)
        responder.serve(self._context.loop, ours)
        return theirs
