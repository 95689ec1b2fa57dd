"""Assembles an agent: links to the relays, its exits, and any entrances of its own."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import trio

from tunnel.address import Address
from tunnel.admin.server import Handlers
from tunnel.admin.status import Status
from tunnel.config.agent import AgentSettings
from tunnel.daemon.enrolment import EnrolmentFile
from tunnel.daemon.process import Runtime
from tunnel.daemon.report import Reporter, agent_details, own_state, relay_status
from tunnel.entrances.agent import AgentEntrances
from tunnel.errors import TunnelError
from tunnel.exits.exits import Exits
from tunnel.identity import Identity
from tunnel.links.network import Network
from tunnel.protocol.directory import Directory, Role
from tunnel.switch.spoke import Spoke


@asynccontextmanager
async def open_agent(runtime: Runtime, settings: AgentSettings) -> AsyncIterator["Agent"]:
    enrolment = EnrolmentFile(settings, runtime.events)
    runtime.nursery.start_soon(enrolment.keep_saved)
    with ExitStack() as stack:
        agent = Agent(runtime, settings, enrolment, stack)
        await agent.apply(settings)  # first, so that a port in use does not spend the token
        agent.start()
        yield agent


class Agent:
    reloadable = frozenset({"expose", "forward", "mesh", "netns", "proxy"})

    def __init__(
        self, runtime: Runtime, settings: AgentSettings, enrolment: EnrolmentFile, stack: ExitStack
    ) -> None:
        loop, nursery, events = runtime.loop, runtime.nursery, runtime.events
        self.settings = settings
        self.handlers: Handlers = {}
        self._events = events
        self._name = enrolment.initial.name
        self._identity = Identity.load_or_create(settings.state / "key")
        self._accepting = True
        self._offered: dict[str, int] | None = None
        self._exits = Exits(loop, nursery, events)
        stack.callback(self._exits.close)
        self._network = Network(loop)
        self._spoke = Spoke(
            loop,
            events,
            self._identity,
            self._network,
            self._exits,
            enrolment.initial,
            transport=settings.transport,
            direct=settings.direct,
            resume_window=settings.resume_window,
            on_enrolment=enrolment.update,
            on_directory=self._directory_changed,
            on_fatal=runtime.fail,
        )
        stack.callback(self._spoke.close)
        self.switch = self._spoke.switch
        self._entrances = AgentEntrances(loop, nursery, events, self.switch, self._name)
        stack.callback(self.stop_accepting)
        self._reporter = Reporter(events, self.switch)

    def start(self) -> None:
        relays = ", ".join(str(relay.address) for relay in self._spoke.relays())
        self._events.info(
            "started",
            f"agent {self._name} is dialling {relays}",
            key=self._identity.fingerprint,
            state=self.settings.state,
        )
        self._spoke.start()

    async def apply(self, settings: AgentSettings) -> None:
        await trio.lowlevel.checkpoint()
        self._arrange(settings, self.switch.directory)
        self._network.own_proxies = [each for each in settings.proxy if isinstance(each, Address)]
        self.settings = settings

    def not_ready(self) -> str | None:
        linked = any(relay.online for relay in self._spoke.relays())
        return None if linked and self._role(self.switch.directory) else "no link to a relay"

    def stop_accepting(self) -> None:
        self._accepting = False
        self._entrances.close()

    def status(self, ready: bool) -> Status:
        directory, relays = self.switch.directory, self._spoke.relays()
        return self._reporter.status(
            agent_details(self.settings, self._role(directory), self._exits.exposed()),
            name=self._name,
            key=self._identity.fingerprint,
            ready=ready,
            relays=[relay_status(relay) for relay in relays],
            states=self._spoke.states() | {self._name: own_state(relays)},
            host=directory.relays[0].host if directory.relays else "",
        )

    def _directory_changed(self, directory: Directory) -> None:
        try:
            self._arrange(self.settings, directory)
        except TunnelError as error:
            self._events.warn("apply_failed", str(error))

    def _arrange(self, settings: AgentSettings, directory: Directory) -> None:
        self._exits.apply(settings, self._role(directory))
        self._exits.pass_over(directory.addresses_of_others(self._name))
        if self._accepting:
            self._entrances.apply(settings, directory)
        if (offered := dict(self._exits.offered())) != self._offered:
            self._offered = offered
            self._spoke.offer(offered)

    def _role(self, directory: Directory) -> Role | None:
        node = directory.nodes.get(self._name)
        return node.role if node else None
