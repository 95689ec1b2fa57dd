"""Assembles a relay: the registry, the links to its agents, and the public entrances."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial

from tunnel.admin.registry_commands import registry_handlers
from tunnel.admin.status import RelayStatus, Status
from tunnel.config.relay import RelaySettings
from tunnel.daemon.process import Runtime
from tunnel.daemon.report import Reporter, relay_details
from tunnel.entrances.relay import RelayEntrances
from tunnel.errors import TunnelError
from tunnel.identity import Identity, fingerprint
from tunnel.io.listener import LinkListener
from tunnel.io.network import Network
from tunnel.io.probe import request
from tunnel.io.switch import Switch
from tunnel.protocol.directory import Directory
from tunnel.registry.opening import open_registry
from tunnel.registry.registry import Registry
from tunnel.routing.relay import AskRegistry, RecordOffer, RelayCore


@asynccontextmanager
async def open_relay(runtime: Runtime, settings: RelaySettings) -> AsyncIterator["RelayDaemon"]:
    send = partial(request, Network(runtime.loop))
    async with open_registry(settings, runtime.events, send) as registry:
        with ExitStack() as stack:
            yield RelayDaemon(runtime, settings, registry, stack)


class RelayDaemon:
    reloadable = frozenset({"allow", "nodes", "proxy", "relays", "sni"})

    def __init__(
        self, runtime: Runtime, settings: RelaySettings, registry: Registry, stack: ExitStack
    ) -> None:
        loop, events = runtime.loop, runtime.events
        self.settings = settings
        self.handlers = registry_handlers(registry, settings.key, self._set_identity)
        self._events = events
        self._registry = registry
        self._identity = Identity.load(settings.key)
        self._accepting = True
        self._loop = loop
        self._core = RelayCore(events, loop.rng, self._identity, settings.resume_window)
        self._core.set_directory(registry.directory, loop.now)
        self.switch = Switch(loop, self._core)
        driver = self.switch.driver
        driver.handle(AskRegistry, lambda asked: runtime.tasks.start(self._answer, asked))
        driver.handle(
            RecordOffer, lambda it: registry.offer(it.name, it.offer.services, it.offer.network)
        )
        stack.callback(LinkListener(loop, driver, settings.listen).close)
        stack.callback(self.switch.close)  # before the listener, whose socket carries its goodbyes
        self._entrances = RelayEntrances(loop, runtime.tasks, self.switch, self._core.roles_at)
        stack.callback(self._close_entrances)
        self._entrances.apply(settings, registry.directory)
        registry.on_change = self._directory_changed
        registry.is_online = self.switch.online
        self._reporter = Reporter(events, self.switch)
        events.info(
            "started",
            f"relay {settings.public_address} is listening on {settings.listen}, UDP and TCP",
            key=self._identity.fingerprint,
            state=settings.state,
        )

    async def apply(self, settings: RelaySettings) -> None:
        # The listeners first: they can be put back, but a node removed has lost its flows.
        if self._accepting:
            self._entrances.apply(settings, self._registry.directory)
        self.settings = settings
        self._registry.reserve(settings.own_ports)
        await self._registry.declare(settings.nodes, settings.relays)

    def not_ready(self) -> str | None:
        return None  # even with its store down, a relay serves from its last copy

    def stop_accepting(self) -> None:
        self._core.drain()
        self._close_entrances()

    def status(self, ready: bool) -> Status:
        public, writer = self.settings.public_address, self._registry.replication.follows
        follows = writer.address if writer else None
        return self._reporter.status(
            relay_details(self.settings, self._registry.store_error, follows),
            name=str(public),
            key=self._identity.fingerprint,
            ready=ready,
            relays=[RelayStatus(str(public), online=True)],
            states=self._core.states(),
            host=public.host,
        )

    def _close_entrances(self) -> None:
        self._accepting = False
        self._entrances.close()

    def _directory_changed(self, directory: Directory) -> None:
        self._core.set_directory(directory, self._loop.now)
        try:
            if self._accepting:
                self._entrances.apply(self.settings, directory)
        except TunnelError as error:
            self._events.warn("apply_failed", str(error))

    def _set_identity(self, identity: Identity) -> None:
        self._identity = identity
        self._core.set_identity(identity, self._loop.now)

    async def _answer(self, asked: AskRegistry) -> None:
        hello, key = asked.hello, fingerprint(asked.hello.key)
        answer: bytes | TunnelError = TunnelError("the relay has failed to answer; see its log")
        try:
            if hello.secret:
                await self._registry.join(hello.name, key, hello.secret)
                answer = b""
            else:
                answer = await self._registry.answer(key, hello.request)
        except TunnelError as error:
            answer = error
        finally:
            self._core.on_answer(asked, answer, self._loop.now)
