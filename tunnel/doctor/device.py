"""Checks what the cluster network needs of this host: device, routes, kernel settings, firewall."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from ipaddress import IPv4Address
from pathlib import Path

import msgspec
import psutil

from tunnel.admin.status import AgentDetails
from tunnel.doctor.finding import Check, Finding, failed
from tunnel.doctor.firewall import check_firewall
from tunnel.errors import TunnelError
from tunnel.exits.namespace import enter_namespace
from tunnel.network import host
from tunnel.network.limits import DEVICE, MTU
from tunnel.network.plan import Plan, load_plan

_RP_FILTER = {0: "off", 1: "strict", 2: "loose"}


class _RouteLookup(msgspec.Struct):
    dev: str


def check_device(state: Path, details: AgentDetails) -> list[Finding]:
    """Call it before any thread starts."""
    if not details.network:
        return []
    check = Check("device", DEVICE)
    try:
        if not (plan := load_plan(state)):
            return [check.skip("it comes up once the agent has joined")]
        # A child, because there is no way back out of a user namespace.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            return child.submit(_inspect, plan, details).result()
    except TunnelError as error:
        return [check.fail(str(error), "once that is done, run this again")]


def _inspect(plan: Plan, details: AgentDetails) -> list[Finding]:
    if details.netns:
        enter_namespace(details.netns)
    if failed(device := [_check_state(plan)]):
        return device
    other = next(number for number in plan.ranges.numbers if number != plan.number)
    remote = [plan.ranges.address(other)]
    remote += [plan.ranges.pod_subnet(other)[1]] if details.cni else []
    return [
        *device,
        _check_routes(plan, details.cni, remote),
        _check_forwarding(details.cni),
        _check_reverse_path(plan, remote),
        *check_firewall(plan, details.cni),
    ]


def _check_state(plan: Plan) -> Finding:
    check, fix = Check("device", DEVICE), "restart the agent, which sets it up again"
    if not (state := psutil.net_if_stats().get(DEVICE)):
        return check.fail("it does not exist", fix)
    if "up" not in state.flags.split(","):
        return check.fail("it is down", fix)
    if str(plan.address) not in (each.address for each in psutil.net_if_addrs().get(DEVICE, ())):
        return check.fail(f"it lacks this node's address, {plan.address}", fix)
    if state.mtu != MTU:
        return check.warn(f"its MTU is {state.mtu}, and other nodes use {MTU}", fix)
    return check.ok(f"up, with the address {plan.address}")


def _check_routes(plan: Plan, pods: bool, remote: list[IPv4Address]) -> Finding:
    check, ranges = Check("routes", DEVICE), plan.routes(pods)
    if clashes := host.clashes(ranges):
        fix = "remove that route, or give the relay another --node-cidr or --pod-cidr"
        return check.fail(", and ".join(clashes), fix)
    for address in remote:
        if (device := _device_for(address, plan.address)) != DEVICE:
            return check.fail(
                f"packets to {address} leave by {device or 'no route'}, not by {DEVICE}",
                "restart the agent; if that does not help, look for a VPN's rule in `ip rule`",
            )
    return check.ok(f"it carries {' and '.join(map(str, ranges))}, and no other route overlaps")


def _check_forwarding(pods: bool) -> Finding:
    check = Check("forwarding", DEVICE)
    if not pods:
        return check.skip("needed only with --cni")
    if _setting("all", "forwarding") and _setting(DEVICE, "forwarding"):
        return check.ok("on")
    return check.fail(
        "off, so pods cannot reach other nodes",
        f"sysctl -w net.ipv4.ip_forward=1 net.ipv4.conf.{DEVICE}.forwarding=1, "
        "and remove what turns it off from /etc/sysctl.d",
    )


def _check_reverse_path(plan: Plan, remote: list[IPv4Address]) -> Finding:
    check = Check("rp_filter", DEVICE)
    mode = max(_setting("all", "rp_filter"), _setting(DEVICE, "rp_filter"))
    for address in remote if mode else ():
        if not _device_for(plan.address, address, "iif", DEVICE):
            return check.fail(
                f"reverse-path filtering drops packets from {address}",
                f"route the replies into {DEVICE}; the `routes` check says where they go now",
            )
    return check.ok(f"{_RP_FILTER.get(mode, mode)}; it lets other nodes' packets in")


def _device_for(destination: IPv4Address, source: IPv4Address, *arrival: str) -> str | None:
    """Where the kernel would send such a packet; None if it would drop it."""
    packet = (str(destination), "from", str(source), *arrival)
    try:
        text = host.run("ip", "-json", "route", "get", *packet)
    except TunnelError:
        return None
    return msgspec.json.decode(text, type=list[_RouteLookup])[0].dev


def _setting(device: str, name: str) -> int:
    return int(Path("/proc/sys/net/ipv4/conf", device, name).read_text())
