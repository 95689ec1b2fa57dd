"""All the checks of a running relay: its public address, its store and its nodes."""

import statistics
from functools import partial

from tunnel.address import Address, parse_address
from tunnel.admin.status import NodeStatus, RelayDetails, StoreStatus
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


async def check_relay(loop: Loop, running: RunningProcess, details: RelayDetails) -> list[Finding]:
    nodes = [node for node in running.status.nodes if node.role.serves and not node.revoked]
    public, services, timeouts = await together(
        partial(_check_public, loop, running.status.key, details, nodes),
        RelayServiceChecks(running, details).run,
        partial(_check_timeouts, running),
    )
    own = [*check_process(running.status), _check_store(details.store), *public]
    quality = check_quality(await running.fresh_status(), {})
    return [*own, *map(_check_node, nodes), *quality, *services, *timeouts]


def _check_store(store: StoreStatus) -> Finding:
    check = Check("store")
    if store.healthy:
        return check.ok("the registry's store works")
    return check.fail(str(store.error), "mend it; until then no node can join or be revoked")


async def _check_public(
    loop: Loop, key: str, details: RelayDetails, nodes: list[NodeStatus]
) -> list[Finding]:
    network = Network(loop)
    network.proxy = None
    path = RelayPath(network, parse_address(details.public), Credentials(key), "auto")
    await path.probe(measure=False)
    return [path.lookup_finding(), _judge_public(path, parse_address(details.listen), nodes)]


def _judge_public(path: RelayPath, listen: Address, nodes: list[NodeStatus]) -> Finding:
    check, port = Check("public", str(path.relay)), path.relay.port
    if not path.ips:
        return check.skip("needs the name lookup")
    if any(isinstance(each.error, HandshakeError) for each in path.answers.values()):
        fix = "correct --public, or the DNS record or port forward behind it"
        return check.fail("a server with another key answers there", fix)
    linked = {node.transport for node in nodes if node.online and node.path == "relay"}
    if not path.reached:
        if linked:
            return check.ok("nodes reach it, though this host cannot from inside")
        if any(ip in OwnHost() for ip in path.ips):
            return check.fail(
                f"this host has that address, but the relay on {listen} is not reached there",
                f"start it with --listen [::]:{port}, and check this host's firewall",
            )
        return check.fail(
            "that is no address of this host, no relay answers there, and no node is linked",
            f"correct --public, or forward UDP and TCP {port} to {listen.port} here. "
            "Some NATs hide a forward from inside: try `tunnel doctor --join TOKEN` on a node",
        )
    only_workers = all(node.role is Role.WORKER for node in nodes if node.online)
    may_stand_by = only_workers and len(nodes) > STANDBY_ABOVE
    if linked == {"tls"} and not may_stand_by:
        cause = "every node links over TCP, so UDP may be blocked in front of the relay"
        return check.warn(cause, f"open UDP {port} in its firewall")
    for transport, carrier in CARRIER.items():
        if not path.answers[transport].reached and transport not in linked:
            fix = f"open and forward {carrier} {port}"
            return check.warn(f"{carrier} to it gets no answer", fix)
    beyond = "" if linked else "; only a node can show that no firewall is in the way"
    return check.ok(f"this relay answers there on UDP and TCP{beyond}")


async def _check_timeouts(running: RunningProcess) -> list[Finding]:
    members = [node.name for node in running.other_members() if node.service("etcd-peer")]
    echoes = await each_of(members, partial(time_echoes, running))
    times = {name: each for name, each in zip(members, echoes, strict=True) if each}
    slowest = sorted(times, key=lambda name: statistics.median(times[name]))[-2:]
    if not slowest:
        return []
    sums = [sum(pair) for pair in zip(*(times[name] for name in slowest), strict=False)]
    way = f"between {' and '.join(slowest)} by this relay" if slowest[1:] else f"to {slowest[0]}"
    return [check_timeouts(way, sums, None)]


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
