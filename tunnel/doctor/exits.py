"""Dials each exposed service as the agent does, and finds out where it really listens."""

import errno
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import psutil
import trio
from msgspec import Struct

from tunnel.address import Address, UnixAddress, as_dialled, is_loopback, of_socket, parse_address
from tunnel.admin.status import AgentDetails
from tunnel.config.agent import Exposed
from tunnel.config.endpoints import parse_socket
from tunnel.doctor import limits
from tunnel.doctor.context import ETCD, WAYS, AgentContext
from tunnel.doctor.etcd_flags import read_flags
from tunnel.doctor.finding import Check, Finding
from tunnel.doctor.probe import Behaviour, Reply, fetch_certificate
from tunnel.doctor.together import each_of
from tunnel.errors import describe
from tunnel.exits.endpoint import BROKE_OFF
from tunnel.exits.exit import ExitContext, ServiceExit
from tunnel.exits.listeners import ListeningSocket, find_listeners
from tunnel.exits.namespace import Namespace
from tunnel.exits.states import read_used
from tunnel.io.own_addresses import own_addresses
from tunnel.protocol.directory import BUILT_IN_PORTS, DEFAULT_SERVICES, Role

_USUAL_PROGRAMS = ("etcd", "kubelet", "kube-apiserver", "k3s")


class LocalService(Struct, frozen=True):
    """A service that accepts connections."""

    exit: ServiceExit
    address: str
    source: str | None  # from which it is dialled; None for a socket file
    listener: ListeningSocket | None
    reply: Reply  # None unless it is built in

    @property
    def name(self) -> str:
        return self.exit.exposed.name


class _Missing(Struct, frozen=True):
    exit: ServiceExit
    error: OSError


class ExitChecks:
    def __init__(self, agent: AgentContext, namespace: Namespace, context: ExitContext) -> None:
        self.found: list[LocalService] = []  # once `run` has returned
        self._agent = agent
        self._namespace = namespace
        self._context = context
        self._used = read_used(agent.state)
        context.foreign_hosts = agent.directory.addresses_of_others(agent.name)
        if not agent.details.netns:
            context.own_listeners = frozenset(map(parse_address, agent.details.forward))

    async def run(self) -> list[Finding]:
        """Raises NamespaceError."""
        singles, ranges = _exposed(self._agent.details)
        results = await each_of(singles[: limits.MOST_SERVICES], self._dial)
        self.found = [each for each in results if isinstance(each, LocalService)]
        findings = await each_of(results, self._judge)
        if left_out := len(singles) - len(results):
            findings.append(Check("exit").skip(f"{left_out} more services were not tried"))
        return findings + await each_of(ranges, lambda name: self._sample(name, ranges[name]))

    async def _dial(self, exposed: Exposed) -> LocalService | _Missing:
        service = ServiceExit(exposed, self._namespace, self._context)
        try:
            with await service.connect() as sock:
                ends = (sock.getpeername(), sock.getsockname())
                reply = await fetch_certificate(sock) if exposed.name in BUILT_IN_PORTS else None
        except OSError as error:
            return _Missing(service, error)
        if not service.port:
            return LocalService(service, str(exposed.address), None, None, reply)
        address, source = map(of_socket, ends)
        covering = (address.host, "0.0.0.0", "::")
        listeners = await self._listeners(address, set)
        listener = next((each for each in listeners if each.address.host in covering), None)
        return LocalService(service, str(address), source.host, listener, reply)

    async def _listeners(
        self, address: Address | UnixAddress, suspects: Callable[[], set[int] | None]
    ) -> list[ListeningSocket]:
        """Those on its port, here and in the other namespaces that hold one of `suspects`."""
        if not (isinstance(address, Address) and await is_local(address.host, self._namespace)):
            return []
        search = partial(find_listeners, beside=self._namespace.pid, budget=limits.SEARCH_BUDGET)
        found = await trio.to_thread.run_sync(lambda: search(address.port, suspects=suspects()))
        return [each for each in found if each.address.host not in self._context.foreign_hosts]

    async def _judge(self, result: LocalService | _Missing) -> Finding:
        check = Check("exit", result.exit.exposed.name)
        if isinstance(result, _Missing):
            return await self._explain(check, result.exit, result.error)
        if result.reply is Behaviour.SILENT:
            return check.fail(
                f"{result.address} accepts connections, but does not answer",
                "restart it if it hangs; etcd serves clients only once it has had a quorum",
            )
        if not (listener := result.listener):
            return check.ok(f"answers at {result.address}")
        who = f"{listener.program} (pid {listener.pid})" if listener.program else "a program"
        netns = self._agent.details.netns
        where = f"network namespace {netns}" if netns else "this network namespace"
        return check.ok(f"{who} listens on {listener.address}, in {where}")

    async def _explain(self, check: Check, service: ServiceExit, error: OSError) -> Finding:
        name, given = service.exposed.name, service.exposed.address
        others = "" if given else " or on this host's other addresses"
        cause = f"cannot reach {name} at {service.address}{others} ({describe(error)})"
        if error.errno in (*BROKE_OFF, errno.ENOTCONN):
            return check.fail(f"{name} accepts a connection and resets it", "see its log")
        # --netns would lose the services that answer here, and one that did so has not moved.
        stays_here = name in self._used or (self.found and not given)
        suspects = set if stays_here else (lambda: None) if given else _usual_programs
        is_entrance = error.errno == errno.EADDRINUSE  # one that leads to another node
        for each in [] if is_entrance else await self._listeners(service.address, suspects):
            if each.here or self._may_be_ours(name, each):
                return check.fail(
                    f"{cause}: {each.describe()}", f"{each.remedy(name)} on the agent"
                )
        if name in self._used:
            return check.fail(
                f"it has stopped: {cause}",
                "start it, and see its log; if it is gone for good, leave it out of --expose",
            )
        if given:
            return check.fail(cause, f"start it, or correct --expose {name}")
        if name in ETCD and any(each.name in ETCD for each in self.found):
            return check.fail(
                f"etcd runs, but nothing answers on port {service.port}",
                f"start the agent with --expose {name}=HOST:PORT, and name its other services too",
            )
        cause = f"not running: nothing answers on port {service.port}"
        elsewhere = f"if it runs elsewhere, use --expose {name}=HOST:PORT"
        if self.found:  # such as a member that runs etcd and no kubelet
            return check.skip(f"{cause}; {elsewhere}")
        return check.warn(cause, f"start it if this node should run it; {elsewhere}")

    def _may_be_ours(self, service: str, listener: ListeningSocket) -> bool:
        """Whether a listener in another namespace is worth naming. A host may run several etcds."""
        if service not in ETCD or (listener.program or "").startswith("k3s"):  # which embeds etcd
            return True
        if not (etcd := read_flags(listener)):
            return False
        own, host = self._agent.etcd_addresses("etcd-peer", *WAYS), own_addresses()
        return etcd.name == self._agent.name or any(
            url in own or (url.host in host and not is_loopback(url.host))
            for url in etcd.advertised["etcd-peer"]
        )

    async def _sample(self, name: str, services: list[Exposed]) -> Finding:
        async def answers(exposed: Exposed) -> bool:
            try:
                (await ServiceExit(exposed, self._namespace, self._context).connect()).close()
            except OSError:
                return False
            return True

        tried = await each_of(services[: limits.RANGE_SAMPLE], answers)
        count = f"{sum(tried)} of the first {len(tried)} ports of {len(services)} answer"
        check = Check("exit", name)
        return check.ok(count) if any(tried) else check.skip(f"{count}, as is usual for a range")


async def is_local(host: str, namespace: Namespace) -> bool:
    return is_loopback(as_dialled(host)) or host in await namespace.addresses()


def _exposed(details: AgentDetails) -> tuple[list[Exposed], dict[str, list[Exposed]]]:
    """Single services, and port ranges by their name."""
    # Until a relay has told the role, it may be a member's.
    role = details.role or Role.MEMBER
    names = details.exposed or dict.fromkeys(DEFAULT_SERVICES[role])
    groups = defaultdict(list)
    for name, where in names.items() if role.serves else ():
        address = parse_socket(where) if where else None
        stem = name.removesuffix(f"-{address.port}") if isinstance(address, Address) else name
        groups[stem if stem == name else f"{stem}-*"].append(Exposed(name, address))
    singles = [group[0] for group in groups.values() if len(group) == 1]
    return singles, {name: group for name, group in groups.items() if len(group) > 1}


def _usual_programs() -> set[int]:
    """Any pod may use a built-in service's port, so only these count as the service itself."""
    processes = psutil.process_iter(["name"], "")
    return {each.pid for each in processes if each.info["name"].startswith(_USUAL_PROGRAMS)}
