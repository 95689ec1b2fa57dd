"""Relays and agents started on a host with the commands that a user would type."""

import json
import random
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import psutil

import tunnel
from tunnel.address import Address, parse_address
from tunnel.admin.client import NotRunning, get_status
from tunnel.demo.host import Host
from tunnel.demo.processes import PATIENCE_SECONDS, Process

Json = dict[str, Any]

# Run this very copy of the package, installed or not, from whatever folder.
_LAUNCH = (
    f"import runpy, sys; sys.path.insert(0, {str(Path(tunnel.__file__).parent.parent)!r}); "
    "runpy.run_module('tunnel', run_name='__main__')"
)
TUNNEL = (sys.executable, "-c", _LAUNCH)

PORTS_PER_RELAY = 100


def free_ports(count: int) -> range:
    """Consecutive ports that nothing on this machine uses, below those given to clients."""
    taken = {each.laddr.port for each in psutil.net_connections() if each.laddr}
    blocks = (range(low, low + count) for low in range(10000, 32000 - count, count))
    return random.choice([block for block in blocks if taken.isdisjoint(block)])


def loopback_flags() -> list[str]:
    """For a relay that shares this machine's own loopback with whatever else runs there."""
    ports = free_ports(PORTS_PER_RELAY)
    return ["--listen", f"127.0.0.1:{ports[0]}", "--ports", f"{ports[1]}-{ports[-1]}"]


class Daemon:
    kind: str
    process: Process

    def __init__(
        self,
        host: Host,
        *flags: object,
        state: Path | None = None,
        env: Mapping[str, str] | None = None,
        under: Sequence[object] = (),
    ) -> None:
        """`under` is a command to run it with, such as `setpriv` and its options."""
        self.host = host
        self.flags = list(flags)
        self.state = state or host.folder / self.kind
        self.env = env
        self.under = under

    def start(self, *, wait: bool = True) -> Self:
        command = [*self.under, *TUNNEL, self.kind, "--state", self.state, *self.flags]
        self.process = self.host.start(*command, name=self.state.name, env=self.env)
        if wait:
            self.wait_until_ready()
        return self

    def stop(self) -> int:
        return self.process.stop()

    def kill(self) -> None:
        self.process.kill()

    def log(self) -> str:
        return self.process.log()

    def cli(
        self, *arguments: object, check: bool = True, timeout: float = PATIENCE_SECONDS
    ) -> "subprocess.CompletedProcess[str]":
        """Run `tunnel ARGUMENTS` on its host, with its `--state`."""
        command = [*TUNNEL, *arguments, "--state", self.state]
        return self.host.run(*command, check=check, timeout=timeout)

    def status(self) -> Json:
        """What `tunnel status --json` prints, without the cost of a new interpreter."""
        status: Json = json.loads(msgspec.json.encode(get_status(self.state)))
        return status

    def node(self, name: str) -> Json:
        """That node's entry in the status; empty if there is none."""
        return next((node for node in self.status()["nodes"] if node["name"] == name), {})

    def address_of(self, node: str, service: str) -> Address:
        """The service's virtual address on the relay, once it has one."""
        self.wait_until(
            lambda _: service in self.node(node).get("services", ()), f"{node}/{service}"
        )
        return parse_address(self.node(node)["services"][service]["address"])

    def wait_until(
        self, condition: Callable[[Json], object], what: str, timeout: float = PATIENCE_SECONDS
    ) -> None:
        """Wait until `condition` holds for the status."""

        def holds() -> bool:
            try:
                return bool(condition(self.status()))
            except NotRunning:
                return False

        self.process.wait_for(holds, what, timeout)

    def wait_until_ready(self) -> None:
        self.wait_until(lambda status: status["ready"], "readiness")

    def wait_until_online(self, *names: str) -> None:
        def all_online(status: Json) -> bool:
            return {node["name"] for node in status["nodes"] if node["online"]} >= set(names)

        self.wait_until(all_online, f"{', '.join(names)} to be online")


class Agent(Daemon):
    kind = "agent"


class Relay(Daemon):
    kind = "relay"

    def invite(self, name: str, *flags: object, role: str = "member") -> str:
        return self.cli("invite", name, "--role", role, *flags).stdout.strip()

    def join(
        self,
        host: Host,
        *flags: object,
        name: str = "",
        role: str = "member",
        invite: Sequence[object] = (),
        env: Mapping[str, str] | None = None,
        under: Sequence[object] = (),
        wait: bool = True,
    ) -> Agent:
        """Invite a node, by default under its host's name, and start its agent with `flags`."""
        name = name or host.name
        token = self.invite(name, *invite, role=role)
        state = host.folder / f"agent-{name}"
        agent = Agent(host, "--join", token, *flags, state=state, env=env, under=under)
        agent.start(wait=wait)
        if wait:
            self.wait_until_online(name)
        return agent
