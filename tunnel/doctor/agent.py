"""All the checks of an agent, whether it runs, has stopped or has yet to join."""

import statistics
from functools import partial

import trio

from tunnel.address import Address, parse_address
from tunnel.config.endpoints import parse_socket
from tunnel.config.values import parse_target
from tunnel.doctor.context import ETCD, AgentContext, RunningProcess
from tunnel.doctor.exits import ExitChecks
from tunnel.doctor.finding import Check, Finding, as_warnings, failed
from tunnel.doctor.nat import check_nat
from tunnel.doctor.packets import check_packets
from tunnel.doctor.path import RelayPath
from tunnel.doctor.process import check_process
from tunnel.doctor.quality import check_quality
from tunnel.doctor.services import ServiceChecks
from tunnel.doctor.timing import check_timeouts, time_echoes
from tunnel.doctor.together import each_of, together
from tunnel.errors import TunnelError
from tunnel.events import Events
from tunnel.exits.exit import ExitContext
from tunnel.exits.namespace import Namespace, NamespaceError, OtherNamespace
from tunnel.identity import Identity
from tunnel.io.loop import Loop
from tunnel.io.network import Network
from tunnel.link.handshake import TurnedAway
from tunnel.link.probe import Credentials
from tunnel.protocol.directory import Role
from tunnel.registry import requests

_NEED_THE_LINK = ("address", "peer", "packets", "forward", "timeouts")


async def check_agent(loop: Loop, agent: AgentContext) -> list[Finding]:
    network, proxies = Network(loop), map(parse_socket, agent.details.proxy)
    network.own_proxies = [each for each in proxies if isinstance(each, Address)]
    paths = [
        RelayPath(network, relay, credentials, agent.details.transport)
        for relay, credentials in _relays(agent).items()
    ]
    way_out, services, forwards = await together(
        partial(_check_paths, network, paths),
        partial(_check_services, loop, agent),
        partial(_check_forwards, agent),
    )
    link = _check_link(agent, paths)
    local = [*services, *forwards]
    if not (agent.linked and any(path.reached for path in paths)) or failed(link):
        local = [each for each in local if each.check not in _NEED_THE_LINK]
        local.append(Check("address").skip("virtual addresses and round trips need the link"))
    status = await agent.running.fresh_status() if agent.running else None
    quality = check_quality(status, {str(path.relay): path.loss for path in paths})
    token = await _check_token(agent, paths)
    return [*_check_running(agent, paths), *way_out, *token, *link, *quality, *local]


def _relays(agent: AgentContext) -> dict[Address, Credentials]:
    enrolment = agent.enrolment
    known = {
        relay.address: Credentials(relay.pin, enrolment.name, agent.identity)
        for relay in (enrolment.relays if enrolment else ())
        if enrolment
    }
    if not agent.running or (enrolment and enrolment.secret):
        return known
    dialled = (parse_address(relay.address) for relay in agent.running.status.relays)
    return {address: known.get(address, Credentials(None)) for address in dialled}


def _check_running(agent: AgentContext, paths: list[RelayPath]) -> list[Finding]:
    if agent.running:
        return check_process(agent.running.status)
    check = Check("process", f"agent {agent.name}")
    if not agent.identity:
        return [check.skip("not started yet")]
    if any(path.refusal for path in paths):
        return [check.skip("not running, and the relay would refuse it")]
    fix = "start `tunnel agent` with that --state; if it has exited, its log's last line says why"
    return [check.fail(f"no agent is running in {agent.state}", fix)]


async def _check_paths(network: Network, paths: list[RelayPath]) -> list[Finding]:
    await each_of(paths, RelayPath.probe)
    findings = [each for path in paths for each in path.findings()]
    observers = {path.quic_address: path.credentials for path in paths if not path.refusal}
    nat = await check_nat(network, {at: credentials for at, credentials in observers.items() if at})
    return [*(as_warnings(findings) if any(path.reached for path in paths) else findings), nat]


async def _check_token(agent: AgentContext, paths: list[RelayPath]) -> list[Finding]:
    check, reached = Check("token", agent.name), [path for path in paths if path.reached]
    if agent.running or not (agent.enrolment and agent.enrolment.secret and reached):
        return []
    key = agent.state / "key"  # the machine that used a token may use it again
    identity = Identity.load(key) if key.exists() else Identity()
    request = requests.encode(requests.CheckToken(agent.name, agent.enrolment.secret))
    errors = await each_of(reached, lambda path: path.ask(identity, request))
    if not all(errors):
        return [check.ok("the relay would accept it, and it is not spent")]
    for error in errors:
        if isinstance(error, TurnedAway) and error.refusal.final:
            return [check.fail(str(error), "run `tunnel invite` on the relay")]
    return [check.skip("the relay did not say whether it is valid; it may be an older version")]


def _check_link(agent: AgentContext, paths: list[RelayPath]) -> list[Finding]:
    relays = {each.address: each for each in agent.running.status.relays} if agent.running else {}
    findings = []
    for path in paths:
        check, state = Check("link", str(path.relay)), relays.get(str(path.relay))
        if path.refusal and not (state and state.online):
            findings.append(check.fail(str(path.refusal), "run `tunnel doctor` on the relay"))
        elif state and state.online and path.reached:
            findings.append(check.ok(f"online over {state.transport}, {state.rtt_ms} ms"))
        elif state and state.online:
            findings.append(
                check.skip(
                    "the agent still counts it as online; if the agent has HTTPS_PROXY, "
                    "give this command the same"
                )
            )
        elif state and path.reached:
            fix = "this command reaches the relay, so compare the agent's HTTPS_PROXY and network"
            findings.append(check.fail(state.error or "the agent has no link yet", fix))
    return as_warnings(findings) if agent.linked else findings


async def _check_services(loop: Loop, agent: AgentContext) -> list[Finding]:
    netns = agent.details.netns
    async with trio.open_nursery() as nursery:
        namespace = OtherNamespace(netns, nursery) if netns else Namespace()
        try:
            await namespace.addresses()
            exits = ExitChecks(agent, namespace, ExitContext(loop, nursery, Events()))
            findings = await exits.run()
            checks = ServiceChecks(agent, namespace, exits.found)
            parts = await together(
                checks.run,
                partial(_check_peers, agent, checks),
                partial(check_packets, agent, namespace),
            )
            findings += [each for part in parts for each in part]
        except NamespaceError as error:
            findings = [
                Check("netns", netns or "").fail(str(error), "correct --netns on the agent")
            ]
        finally:
            namespace.close()
            nursery.cancel_scope.cancel()
    return findings


async def _check_peers(agent: AgentContext, checks: ServiceChecks) -> list[Finding]:
    running, node = agent.linked, agent.node
    if not (running and node):
        return []
    peers = [each.name for each in running.other_members()]
    echoes = await each_of(peers, partial(time_echoes, running))
    times = dict(zip(peers, echoes, strict=True))
    findings = [_describe_peer(running, name, times[name]) for name in peers]
    if node.role is Role.MEMBER and any(map(node.service, ETCD)):
        ways = {f"to {name}": each for name, each in times.items() if each}
        to_relay = [each.rtt_ms for each in running.status.relays if each.rtt_ms is not None]
        if to_relay and checks.way_to("etcd-peer") == "relay":  # even beside a direct path
            ways["to the relay"] = [min(to_relay)]
        if ways:
            way = max(ways, key=lambda each: statistics.median(ways[each]))
            actual = checks.etcd.timeouts if checks.etcd else None
            findings.append(check_timeouts(way, ways[way], actual))
    return findings


def _describe_peer(running: RunningProcess, name: str, times: list[float]) -> Finding:
    check, state = Check("peer", name), running.status.node(name)
    if not (times and state):
        what = "does not answer" if running.online(name) else "is offline"
        return check.warn(f"the member {name} {what}", f"run `tunnel doctor` on {name}")
    path = "a direct path" if state.path == "direct" else "the relay"
    return check.ok(f"answers in {statistics.median(times):.1f} ms, by {path}")


async def _check_forwards(agent: AgentContext) -> list[Finding]:
    running = agent.linked
    if not running:
        return []

    async def refusal(target: str) -> str:
        try:
            (await running.open_flow(parse_target(target))).close()
        except TunnelError as error:
            return f"{target}: {error}"
        return ""

    async def check_forward(address: str) -> Finding:
        check, targets = Check("forward", address), agent.details.forward[address]
        refusals = list(filter(None, await each_of(targets, refusal)))
        if not refusals:
            return check.ok(f"leads to {', '.join(targets)}")
        return check.fault(
            " | ".join(refusals),
            "correct --forward, or run `tunnel doctor` on that node",
            fatal=len(refusals) == len(targets),
        )

    return await each_of(agent.details.forward, check_forward)
