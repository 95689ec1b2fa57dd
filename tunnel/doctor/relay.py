"""All the checks of a running relay: its public address, its store and its nodes."""

import statistics
from functools import partial

from tunnel.address import Address, parse_address
from tunnel.admin.status import NodeStatus, RelayDetails
from tunnel.doctor.context import RunningProcess
from tunnel.doctor.finding import Check, Finding
from tunnel.doctor.path import CARRIER, RelayPath
from tunnel.doctor.process import check_process
from tunnel.doctor.quality import check_quality
from tunnel.doctor.relay_services import RelayServiceChecks
from tunnel.doctor.timing import check_timeouts, time_echoes
from tunnel.doctor.together import each_of, together
from tunnel.io.loop import Loop
from tunnel.io.network import Network
from tunnel.io.own_addresses import OwnHost
from tunnel.limits import STANDBY_ABOVE
from tunnel.link.handshake import HandshakeError
from tunnel.link.probe import Credentials
from tunnel.protocol.directory import Role


class RelayChecks:
    def __init__(self, running: RunningProcess, details: RelayDetails) -> None:
        self._running = running
        self._details = details
        self._nodes = [n for n in running.status.nodes if n.role.serves and not n.revoked]
        self._listen = parse_address(details.listen)

    async def run(self, loop: Loop) -> list[Finding]:
        check_services = RelayServiceChecks(self._running, self._details).run
        public, services, timeouts = await together(
            partial(self._check_public, loop), check_services, self._check_timeouts
        )
        process = check_process(self._running.status)
        nodes = [_check_node(node) for node in self._nodes]
        quality = check_quality(await self._running.fresh_status(), {})
        return [*process, self._check_store(), *public, *nodes, *quality, *services, *timeouts]

    def _check_store(self) -> Finding:
        check, store = Check("store"), self._details.store
        if store.healthy:
            return check.ok("the registry's store works")
        return check.fail(str(store.error), "mend it; until then no node can join or be revoked")

    async def _check_public(self, loop: Loop) -> list[Finding]:
        network = Network(loop)
        network.proxy = None
        public = parse_address(self._details.public)
        path = RelayPath(network, public, Credentials(self._running.status.key), "auto")
        await path.probe(measure=False)
        lookup, check = path.lookup_finding(), Check("public", str(public))
        if not path.ips:
            return [lookup, check.skip("needs the name lookup")]
        if any(isinstance(each.error, HandshakeError) for each in path.answers.values()):
            fix = "correct --public, or the DNS record or port forward behind it"
            return [lookup, check.fail("a server with another key answers there", fix)]
        linked = {node.transport for node in self._nodes if node.online and node.path == "relay"}
        if linked and not path.reached:
            return [lookup, check.ok("nodes reach it, though this host cannot from inside")]
        if not path.reached:
            own = any(ip in OwnHost() for ip in path.ips)
            return [lookup, self._unreachable(check, public, own=own)]
        only_workers = all(node.role is Role.WORKER for node in self._nodes if node.online)
        may_stand_by = only_workers and len(self._nodes) > STANDBY_ABOVE
        if linked == {"tls"} and not may_stand_by:
            cause = "every node links over TCP, so UDP may be blocked in front of the relay"
            return [lookup, check.warn(cause, f"open UDP {public.port} in its firewall")]
        for transport, carrier in CARRIER.items():
            if not path.answers[transport].reached and transport not in linked:
                fix = f"open and forward {carrier} {public.port}"
                return [lookup, check.warn(f"{carrier} to it gets no answer", fix)]
        beyond = "" if linked else "; only a node can show that no firewall is in the way"
        return [lookup, check.ok(f"this relay answers there on UDP and TCP{beyond}")]

    def _unreachable(self, check: Check, public: Address, *, own: bool) -> Finding:
        if own:
            return check.fail(
                f"this host has that address, but the relay on {self._listen} is not reached there",
                f"start it with --listen [::]:{public.port}, and check this host's firewall",
            )
        return check.fail(
            "that is no address of this host, no relay answers there, and no node is linked",
            f"correct --public, or forward UDP and TCP {public.port} to {self._listen.port} here. "
            "Some NATs hide a forward from inside: try `tunnel doctor --join TOKEN` on a node",
        )

    async def _check_timeouts(self) -> list[Finding]:
        members = [n.name for n in self._running.other_members() if n.service("etcd-peer")]
        echoes = await each_of(members, partial(time_echoes, self._running))
        times = {name: each for name, each in zip(members, echoes, strict=True) if each}
        slowest = sorted(times, key=lambda name: statistics.median(times[name]))[-2:]
        if not slowest:
            return []
        sums = [sum(pair) for pair in zip(*(times[name] for name in slowest), strict=False)]
        way = f"between {' and '.join(slowest)} by this relay" if slowest[1:] else ""
        return [check_timeouts(way or f"to {slowest[0]}", sums, None)]


def _check_node(node: NodeStatus) -> Finding:
    check = Check("node", node.name)
    if node.online:
        return check.ok(f"online over {node.transport} from {node.source}, {node.rtt_ms} ms")
    last = f"; its last error: {node.last_error.message}" if node.last_error else ""
    if not node.joined:
        fix = "start its agent, or run `tunnel doctor --join TOKEN` there"
        return check.warn(f"invited, but has not joined{last}", fix)
    return check.fault(
        f"the {node.role} {node.name} is offline{last}",
        f"run `tunnel doctor` on it, or `tunnel revoke {node.name}` if it is gone for good",
        fatal=node.role is Role.MEMBER,  # workers come and go
    )
