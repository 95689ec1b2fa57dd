"""Dialling one exposed service: finding it, remembering where, and explaining a failure."""

import errno
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf

import trio

from tunnel.address import Address, UnixAddress, as_ip, is_loopback, overlap
from tunnel.config.agent import Exposed
from tunnel.errors import describe
from tunnel.events import Events
from tunnel.exits import limits
from tunnel.exits.anonymous import QUESTIONS, GuardVerdict
from tunnel.exits.endpoint import (
    BROKE_OFF,
    ServiceEndpoint,
    connect_first,
    connect_soon,
    resolve_or_recall,
    tcp_endpoint,
    timed_out,
)
from tunnel.exits.guard import Guard
from tunnel.exits.instance import find_instance, instance_at_hand
from tunnel.exits.listeners import Hints, explain
from tunnel.exits.namespace import Kind, Namespace, NamespaceError
from tunnel.io.loop import Loop
from tunnel.io.own_addresses import LOOPBACK
from tunnel.io.resolver import Resolver
from tunnel.io.tasks import Tasks
from tunnel.protocol.directory import BUILT_IN_PORTS
from tunnel.protocol.messages import ServiceState
from tunnel.protocol.reasons import Reason, Refused

Outcome = socket.socket | Refused
Done = Callable[[Outcome], None]

OUT_OF_DESCRIPTORS = "the node's agent has too many open files; raise its limit on them"


class ExitContext:
    """What the exits of one agent share."""

    def __init__(self, loop: Loop, nursery: trio.Nursery, events: Events) -> None:
        self.loop = loop
        self.tasks = Tasks(nursery, events)
        self.events = events
        self.resolver = Resolver(loop)
        self.hints = Hints(self.tasks)
        self.own_listeners: frozenset[Address] = frozenset()
        self.foreign_hosts: frozenset[str] = frozenset()  # where a relay answers for other nodes


class ServiceExit:
    def __init__(self, exposed: Exposed, namespace: Namespace, context: ExitContext) -> None:
        self.exposed = exposed
        self.address = exposed.address or Address(LOOPBACK[0], BUILT_IN_PORTS[exposed.name])
        self.state: ServiceState = "unused"
        self._name = exposed.name
        self._namespace = namespace
        self._context = context
        self._guard = Guard(self._name, namespace) if self._name in QUESTIONS else None
        self._endpoint: ServiceEndpoint | None = None  # the one that worked last
        self._endpoint_expires = 0.0
        self._owner_checked_at = 0.0
        self._seen_listening = False
        self._is_local = False  # as of the last search

    @property
    def port(self) -> int:
        return self.address.port if isinstance(self.address, Address) else 0

    def forget_endpoint(self) -> None:
        self._endpoint_expires = 0.0

    def dial(self, guarded: bool, done: Done) -> None:
        if guarded and self._guard is None:
            detail = f"{self._name} is no built-in service; admit the client with --allow CIDR"
            done(Refused(Reason.UNGUARDED, detail))
            return
        endpoint = self._known_endpoint()
        try:
            sock = endpoint and self._namespace.socket_at_hand(endpoint.kind)
        except OSError:
            sock = None  # the search meets the same error, and reports it
        if endpoint and sock:
            connected = partial(self._connected, endpoint, guarded, done)
            connect_soon(self._context.loop, sock, endpoint, connected)
        else:
            self._answer_later(partial(self._search, guarded), done)

    async def connect(self) -> socket.socket:
        """Search for the service afresh. Raises OSError or NamespaceError."""
        return (await self._connect_anywhere())[0]

    async def refresh_state(self) -> None:
        """etcd and the kubelet log each connection that says nothing, so ask the kernel first."""
        was_seen, self._seen_listening = self._seen_listening, False
        with trio.move_on_after(limits.STATE_INTERVAL), suppress(OSError, NamespaceError):
            await self._endpoints()
        if self._seen_listening:
            self.state = "up"
        elif was_seen or self.state == "down":
            with suppress(OSError, NamespaceError):
                (await self.connect()).close()

    def _known_endpoint(self) -> ServiceEndpoint | None:
        now, endpoint = time.monotonic(), self._endpoint
        if not endpoint or now >= self._endpoint_expires:
            return None
        # A relay on this host takes over a port that the service has let go of.
        if endpoint.local and now - self._owner_checked_at > limits.OWNER_LIFE:
            self._owner_checked_at = now
            if (instance := instance_at_hand(self._namespace, endpoint)) and instance.is_relay:
                self.forget_endpoint()
                return None
        return endpoint

    def _connected(
        self, endpoint: ServiceEndpoint, guarded: bool, done: Done, outcome: socket.socket | OSError
    ) -> None:
        if isinstance(outcome, OSError):
            if outcome.errno in (errno.ETIMEDOUT, *BROKE_OFF):
                self._note_failure(outcome)
                done(self._refusal(outcome))
            else:
                self._answer_later(partial(self._search, guarded), done)
        elif not (guarded and self._guard):
            done(outcome)
        elif verdict := self._guard.known(endpoint):
            done(self._judge(outcome, verdict))
        else:
            self._answer_later(partial(self._check, self._guard, outcome, endpoint), done)

    def _answer_later(self, work: Callable[[], Awaitable[Outcome]], done: Done) -> None:
        async def answer() -> None:
            try:
                outcome = await work()
            except Exception as error:
                self._context.events.fault(error, service=self._name)
                outcome = Refused(Reason.RESET, "the node's agent met an internal error")
            done(outcome)

        self._context.tasks.start(answer)

    async def _search(self, guarded: bool) -> Outcome:
        try:
            sock, endpoint = await self._connect_anywhere()
        except NamespaceError as error:
            return Refused(Reason.UNREACHABLE, f"cannot reach {self._name}: {error}")
        except OSError as error:
            return self._refusal(error, self._hint(error))
        return await self._check(self._guard, sock, endpoint) if guarded and self._guard else sock

    async def _connect_anywhere(self) -> tuple[socket.socket, ServiceEndpoint]:
        try:
            with trio.move_on_after(limits.DIAL_TIMEOUT):
                sock, endpoint = await connect_first(self._namespace, await self._endpoints())
                self._remember(endpoint)
                return sock, endpoint
            raise timed_out()
        except (OSError, NamespaceError) as error:
            self._note_failure(error)
            raise

    async def _endpoints(self) -> list[ServiceEndpoint]:
        address = self.address
        if isinstance(address, UnixAddress):
            return [ServiceEndpoint(Kind(socket.AF_UNIX), address.path)]
        own = await self._namespace.addresses()
        if self.exposed.address:
            hosts = await resolve_or_recall(self._context.resolver, address.host)
        else:
            nearest_first = dict.fromkeys([*LOOPBACK, *sorted(own, key=lambda h: (":" in h, h))])
            hosts = [host for host in nearest_first if not self._is_entrance(host)]
        endpoints = []
        for host in hosts:
            local = host in own or is_loopback(host)
            # etcd compares a peer's certificate with its source address, and the certificates
            # that kubeadm, k3s and `tunnel advertise` make all name the loopback address.
            from_loopback = local and self._name == "etcd-peer"
            endpoint = tcp_endpoint(host, address.port, local=local, from_loopback=from_loopback)
            instance = await find_instance(self._namespace, endpoint)
            if not (instance and instance.is_relay):
                endpoints.append(endpoint)
                self._seen_listening |= instance is not None
        if not endpoints:
            raise OSError(errno.EADDRINUSE, "an entrance of tunnel holds that port")
        self._is_local = endpoints[0].local
        return endpoints

    def _is_entrance(self, host: str) -> bool:
        """An entrance of this agent, or of a relay beside it, leads to another node's service."""
        address = Address(host, self.port)
        is_own = any(overlap(address, own) for own in self._context.own_listeners)
        return is_own or host in self._context.foreign_hosts

    def _remember(self, endpoint: ServiceEndpoint) -> None:
        if endpoint != self._endpoint:
            events = self._context.events
            report = events.debug if self.exposed.address else events.info
            report("service_found", f"found {self._name} at {endpoint}", service=self._name)
        named = isinstance(self.address, Address) and not as_ip(self.address.host)
        self.state = "up"
        self._endpoint = endpoint
        self._endpoint_expires = time.monotonic() + (limits.RESOLVED_LIFE if named else inf)

    def _note_failure(self, error: OSError | NamespaceError) -> None:
        code = error.errno if isinstance(error, OSError) else None
        self._context.events.debug("dial_failed", str(error), service=self._name)
        if code == errno.EMFILE:  # that says nothing of the service
            return
        self.forget_endpoint()
        if self._guard:
            self._guard.forget()
        if self.state == "up" and code not in BROKE_OFF:
            self.state = "down"

    async def _check(self, guard: Guard, sock: socket.socket, endpoint: ServiceEndpoint) -> Outcome:
        try:
            return self._judge(sock, await guard.check(endpoint))
        except BaseException:
            sock.close()
            raise

    def _judge(self, sock: socket.socket, verdict: GuardVerdict) -> Outcome:
        if verdict.guarded:
            return sock
        sock.close()
        return Refused(
            Reason.UNGUARDED,
            f"{self._name} {verdict.evidence}, and strangers may share a node's address; "
            f"{QUESTIONS[self._name].remedy}, or use --mesh, "
            "or start the relay with --allow members or --allow CIDR",
        )

    def _hint(self, error: OSError) -> str:
        if error.errno != errno.ECONNREFUSED or not (self.port and self._is_local):
            return ""
        found = self._context.hints.listeners(self.port, self._namespace.pid)
        if found is None:
            return ""
        # If it has answered here, what listens in another namespace is some other program.
        return explain(self._name, [each for each in found if each.here or self.state == "unused"])

    def _refusal(self, error: OSError, hint: str = "") -> Refused:
        if error.errno in BROKE_OFF:
            return Refused(Reason.RESET, f"{self._name} broke off ({describe(error)})")
        if error.errno == errno.EMFILE:
            return Refused(Reason.LIMIT, OUT_OF_DESCRIPTORS)
        elsewhere = "" if self.exposed.address else " or on this host's other addresses"
        return Refused(
            Reason.UNREACHABLE,
            f"cannot reach {self._name} at {self.address}{elsewhere} ({describe(error)}). "
            + (hint or "Check that it runs and listens there, or correct --expose"),
        )
