"""Assembles an agent: links to the relays, its exits, and any entrances of its own."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import trio
from msgspec.structs import replace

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
from tunnel.io.direct_ports import DirectPorts
from tunnel.io.network import Network
from tunnel.io.switch import Switch
from tunnel.network.node import NetworkNode
from tunnel.network.setup import SetupStep
from tunnel.protocol.directory import Directory, Role
from tunnel.routing.agent import AgentCore, ApplyDirectory, DeliverPacket
from tunnel.routing.uplinks import GiveUp, StoreEnrolment


@asynccontextmanager
async def open_agent(
    runtime: Runtime, settings: AgentSettings, setup: SetupStep | None = None
) -> AsyncIterator["AgentDaemon"]:
    """`setup` comes with `--network`."""
    enrolment = EnrolmentFile(settings, runtime.events)
    runtime.tasks.keep_running(enrolment.keep_saved)
    with ExitStack() as stack:
        agent = AgentDaemon(runtime, settings, enrolment, setup, stack)
        await agent.apply(settings)  # first, so that a port in use does not spend the token
        agent.start()
        yield agent


class AgentDaemon:
    reloadable = frozenset({"expose", "forward", "mesh", "netns", "proxy"})

    def __init__(
        self,
        runtime: Runtime,
        settings: AgentSettings,
        enrolment: EnrolmentFile,
        setup: SetupStep | None,
        stack: ExitStack,
    ) -> None:
        loop, nursery, events = runtime.loop, runtime.nursery, runtime.events
        self.settings = settings
        self.handlers: Handlers = {}
        self._events = events
        self._enrolment = enrolment
        self._name = enrolment.initial.name
        self._identity = Identity.load_or_create(settings.state / "key")
        self._accepting = True
        self._exits = Exits(loop, nursery, events)
        stack.callback(self._exits.close)
        self._network = Network(loop)
        self._core = AgentCore(
            events,
            loop.rng,
            self._identity,
            enrolment.initial,
            settings.resume_window,
            transport=settings.transport,
            direct=settings.direct,
            remembered=enrolment.directory,
        )
        self.switch = Switch(loop, self._core, self._exits.dial)
        stack.callback(self.switch.close)
        self._exits.on_states_changed = self._offer
        driver = self.switch.driver
        self._network.serve(driver)
        DirectPorts(self._network, driver, self._core)
        driver.handle(StoreEnrolment, lambda action: enrolment.update(action.enrolment))
        driver.handle(ApplyDirectory, lambda action: self._directory_changed(action.directory))
        driver.handle(GiveUp, lambda action: runtime.fail(action.error))
        self._node = node = NetworkNode(
            loop, events, settings, setup, self._core.send_packet, runtime.fail
        )
        stack.callback(node.close)
        driver.handle(DeliverPacket, lambda action: node.receive(action.sender, action.payload))
        self._entrances = AgentEntrances(loop, runtime.tasks, self.switch, self._name)
        stack.callback(self.stop_accepting)
        self._reporter = Reporter(events, self.switch)

    def start(self) -> None:
        relays = ", ".join(str(relay.address) for relay in self._core.relays())
        self._events.info(
            "started",
            f"agent {self._name} is dialling {relays}",
            key=self._identity.fingerprint,
            state=self.settings.state,
        )
        self._core.start(self._network.loop.now)

    async def apply(self, settings: AgentSettings) -> None:
        await trio.lowlevel.checkpoint()
        self._arrange(settings, self.switch.directory)
        self._network.own_proxies = [each for each in settings.proxy if isinstance(each, Address)]
        self.settings = settings

    def not_ready(self) -> str | None:
        linked = any(relay.online for relay in self._core.relays())
        return None if linked and self._role(self.switch.directory) else "no link to a relay"

    def stop_accepting(self) -> None:
        self._accepting = False
        self._entrances.close()

    def status(self, ready: bool) -> Status:
        directory, relays = self.switch.directory, self._core.relays()
        details = agent_details(self.settings, self._role(directory), self._exits.exposed())
        status = self._reporter.status(
            replace(details, packets_dropped=self._node.dropped()),
            name=self._name,
            key=self._identity.fingerprint,
            ready=ready,
            relays=[relay_status(relay) for relay in relays],
            states=self._core.states() | {self._name: own_state(relays, self._exits.states())},
            host=directory.relays[0].host if directory.relays else "",
        )
        plan = self._node.plan  # it holds with no relay in reach, and against one that disagrees
        return (
            replace(status, ip=str(plan.address), pod_cidr=str(plan.pod_subnet)) if plan else status
        )

    def _directory_changed(self, directory: Directory) -> None:
        self._enrolment.update_directory(directory)
        if self.settings.network:
            self._node.apply(directory, self._name)
        try:
            self._arrange(self.settings, directory)
        except TunnelError as error:
            self._events.warn("apply_failed", str(error))

    def _arrange(self, settings: AgentSettings, directory: Directory) -> None:
        self._exits.apply(settings, self._role(directory))
        self._exits.pass_over(directory.addresses_of_others(self._name))
        if self._accepting:
            self._entrances.apply(settings, directory)
        self._offer()

    def _offer(self) -> None:
        services, states = dict(self._exits.offered()), self._exits.states()
        self._core.offer(services, states, network=self.settings.network)

    def _role(self, directory: Directory) -> Role | None:
        node = directory.nodes.get(self._name)
        return node.role if node else None
