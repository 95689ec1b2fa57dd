"""Builds a Status from what the parts of a running process know."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import trio

from tunnel import __version__
from tunnel.address import Address
from tunnel.admin.status import (
    AgentDetails,
    NodeStatus,
    RelayDetails,
    RelayStatus,
    ServiceStatus,
    Status,
    StoreStatus,
)
from tunnel.config.agent import AgentSettings, Exposed
from tunnel.config.relay import RelaySettings
from tunnel.events import Events
from tunnel.io.switch import Switch
from tunnel.protocol.directory import Node, Role
from tunnel.protocol.messages import ServiceState
from tunnel.routing.states import LinkState, NodeState, RelayState

_UNLINKED = NodeState()


class Reporter:
    def __init__(self, events: Events, switch: Switch) -> None:
        self._events = events
        self._switch = switch
        self._started = time.monotonic()

    def status(
        self,
        details: RelayDetails | AgentDetails,
        *,
        name: str,
        key: str,
        ready: bool,
        relays: Sequence[RelayStatus],
        states: Mapping[str, NodeState],
        host: str,
    ) -> Status:
        """`host` is the relay host whose virtual addresses are shown."""
        directory = self._switch.directory
        own = directory.nodes.get(name) if isinstance(details, AgentDetails) else None
        return Status(
            role="relay" if isinstance(details, RelayDetails) else "agent",
            name=name,
            version=__version__,
            pid=os.getpid(),
            key=key,
            uptime_s=round(time.monotonic() - self._started, 3),
            ready=ready,
            flows=self._switch.flow_count,
            tasks=trio.lowlevel.current_statistics().tasks_living,
            directory_version=directory.version,
            ip=directory.ip_of(own) if own else None,
            pod_cidr=directory.pod_cidr_of(own) if own else None,
            relays=tuple(relays),
            nodes=tuple(
                self._node(node, states.get(name, _UNLINKED), host)
                for name, node in sorted(directory.nodes.items())
            ),
            problems=tuple(self._events.problems),
            relay=details if isinstance(details, RelayDetails) else None,
            agent=details if isinstance(details, AgentDetails) else None,
        )

    def _node(self, node: Node, state: NodeState, host: str) -> NodeStatus:
        services = {
            each.name: ServiceStatus(
                str(Address(host, each.port)), each.node_port, state.services.get(each.name)
            )
            for each in node.services
        }
        return NodeStatus(
            **_link_fields(state),
            path=state.path if state.online else None,
            flows=state.flows,
            bytes_sent=state.bytes_sent,
            bytes_received=state.bytes_received,
            source=state.source,
            services=services,
            name=node.name,
            role=node.role,
            joined=node.key is not None,
            revoked=node.revoked,
            ip=self._switch.directory.ip_of(node),
            pod_cidr=self._switch.directory.pod_cidr_of(node),
            network=node.network,
            last_error=self._events.last_error.get(node.name),
        )


def relay_status(state: RelayState) -> RelayStatus:
    return RelayStatus(str(state.address), error=state.error, **_link_fields(state))


def _link_fields(state: LinkState) -> dict[str, Any]:
    return {name: getattr(state, name) for name in LinkState.__struct_fields__}


def relay_details(
    settings: RelaySettings, store_error: str | None, follows: Address | None
) -> RelayDetails:
    return RelayDetails(
        public=str(settings.public_address),
        listen=str(settings.listen),
        allow=settings.allow.words(),
        sni={str(sni.address): sni.service for sni in settings.sni},
        proxy=tuple(map(str, settings.proxy)),
        store=StoreStatus(store_error is None, store_error),
        follows=str(follows) if follows else None,
    )


def agent_details(
    settings: AgentSettings, role: Role | None, exposed: Sequence[Exposed]
) -> AgentDetails:
    return AgentDetails(
        role=role,
        transport=settings.transport,
        direct=settings.direct,
        exposed={each.name: str(each.address) if each.address else None for each in exposed},
        netns=settings.netns,
        network=settings.network,
        cni=settings.cni,
        cni_dir=str(settings.cni_dir),
        mesh=settings.mesh,
        proxy=tuple(map(str, settings.proxy)),
        forward={str(each.address): tuple(map(str, each.targets)) for each in settings.forward},
    )


def own_state(relays: Sequence[RelayState], services: Mapping[str, ServiceState]) -> NodeState:
    """An agent's own node, as the others see it: online while it has a link to a relay."""
    linked = next((relay for relay in relays if relay.online), None)
    transport = linked.transport if linked else None
    return NodeState(online=bool(linked), transport=transport, services=dict(services))
