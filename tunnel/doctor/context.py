"""What is known of the agent or the relay before the checks begin."""

import socket
from contextlib import suppress
from pathlib import Path

import trio
from msgspec import Struct

from tunnel.address import Address
from tunnel.admin.client import get_status, open_flow
from tunnel.admin.status import AgentDetails, Status
from tunnel.advertise.etcd_urls import advertised
from tunnel.doctor import limits
from tunnel.errors import TunnelError, UsageError
from tunnel.identity import Identity
from tunnel.protocol.directory import Directory, Node, Role, Target
from tunnel.protocol.enrolment import Enrolment

ETCD = ("etcd-peer", "etcd-client")
WAYS = ("relay", "mesh", "network", "proxy")  # of `tunnel advertise --via`


class RunningProcess(Struct, frozen=True):
    state: Path
    status: Status
    directory: Directory

    async def open_flow(self, target: Target) -> socket.socket:
        """A non-blocking socket to `target`, by the process's own links. Raises TunnelError."""
        with trio.move_on_after(limits.PATIENCE):
            flow = await trio.to_thread.run_sync(
                open_flow, self.state, target, abandon_on_cancel=True
            )
            flow.setblocking(False)
            return flow
        raise TunnelError(
            f"{target} did not accept a connection in {limits.PATIENCE:g} s; "
            f"run `tunnel doctor` on {target.node}"
        )

    async def fresh_status(self) -> Status:
        """A path is measured most while it is in use, as it is during the checks."""
        return await trio.to_thread.run_sync(get_status, self.state)

    def online(self, name: str) -> bool:
        node = self.status.node(name)
        return bool(node and node.online)

    def other_members(self) -> list[Node]:
        return [
            node
            for name, node in sorted(self.directory.nodes.items())
            if node.role is Role.MEMBER and node.key and not node.revoked
            if name != self.status.name
        ]


class AgentContext(Struct, frozen=True):
    state: Path
    details: AgentDetails  # of the running agent, or else of its settings
    directory: Directory  # the running agent's, or else the one that it stored
    running: RunningProcess | None
    enrolment: Enrolment | None  # None while a running agent has yet to join
    identity: Identity | None  # None unless a relay should know it

    @property
    def name(self) -> str:
        named = self.running.status if self.running else self.enrolment
        assert named
        return named.name

    @property
    def node(self) -> Node | None:
        running = self.running
        return running.directory.nodes.get(running.status.name) if running else None

    @property
    def linked(self) -> RunningProcess | None:
        running = self.running
        return running if running and any(each.online for each in running.status.relays) else None

    def etcd_addresses(self, service: str, *ways: str) -> list[Address]:
        """What `tunnel advertise` gives this node's etcd by any of those ways."""
        addresses: list[Address] = []
        if self.running and self.node and service in ETCD:
            for way in ways:
                with suppress(UsageError):
                    addresses += advertised(self.running.directory, self.node, service, way)
        return addresses
