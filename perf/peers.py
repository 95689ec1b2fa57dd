"""The ways to reach a port on a site's node, each in its best ordinary set-up."""

from collections.abc import Callable
from functools import partial

from perf import generator
from perf.generator import Route
from perf.sites import Site
from perf.ssh import SshServer
from tests.lab import programs
from tests.lab.hosts import Host
from tunnel.address import Address
from tunnel.demo.processes import Process

SERVICE = "load"
_SSH_PORT = 17000
_WIREGUARD_PORT = 51820


def direct(site: Site, port: int) -> Route:
    return Route(site.relay, Address(site.node.address, port))


def ssh(site: Site, port: int, options: tuple[str, ...] = ()) -> Route:
    server = SshServer(site.relay)
    client = server.forward(site.node, port, _SSH_PORT, *options)
    return Route(site.relay, server.address(_SSH_PORT), (server.process, client))


def wireguard(site: Site, port: int) -> Route:
    relay, node = site.relay, site.node
    if relay is node:  # within one host the kernel would deliver locally, past the tunnel
        relay = node.lab.unplugged_host("relay")
        relay.address = "198.51.100.1"
        node.ip(f"link add wire type veth peer name wire netns {relay.pid}")
        node.ip("address add 198.51.100.2/24 dev wire", "link set wire up")
        relay.ip(f"address add {relay.address}/24 dev wire", "link set wire up")
    wg = programs.find("wg")
    relay_process, relay_key = _start_wireguard(relay, "192.0.2.1")
    node_process, node_key = _start_wireguard(node, "192.0.2.2")
    relay.run(wg, "set", "wg0", "peer", node_key, "allowed-ips", "192.0.2.2/32")
    node.run(
        *(wg, "set", "wg0", "peer", relay_key, "allowed-ips", "192.0.2.1/32"),
        *("endpoint", f"{relay.address}:{_WIREGUARD_PORT}", "persistent-keepalive", 25),
    )
    relay_process.wait_for(
        lambda: relay.run(wg, "show", "wg0", "latest-handshakes").stdout.split()[1] != "0",
        "a handshake",
    )
    return Route(relay, Address("192.0.2.2", port), (relay_process, node_process))


def _start_wireguard(host: Host, address: str) -> tuple[Process, str]:
    wg = programs.find("wg")
    host.run("mount", "-t", "tmpfs", "run", "/run")
    process = host.start(programs.find("wireguard-go"), "-f", "wg0")
    process.wait_for(lambda: host.run(wg, "show", "interfaces").stdout.strip(), "its device")
    host.ip(f"address add {address}/24 dev wg0", "link set wg0 up")
    (host.folder / "wg-key").write_text(host.run(wg, "genkey").stdout)
    host.run(wg, "set", "wg0", "private-key", "wg-key", "listen-port", _WIREGUARD_PORT)
    return process, host.run(wg, "show", "wg0", "public-key").stdout.strip()


def tunnel(site: Site, port: int, flags: tuple[str, ...] = ()) -> Route:
    relay = site.relay.lab.relay(site.relay)
    agent = relay.join(site.node, "--expose", f"{SERVICE}=127.0.0.1:{port}", *flags)
    address = relay.address_of(site.node.name, SERVICE)
    return Route(site.relay, address, (relay.process, agent.process))


PEERS: dict[str, Callable[[Site, int], Route]] = {
    "direct": direct,
    "ssh": ssh,
    "ssh-gcm": partial(ssh, options=("-c", "aes128-gcm@openssh.com")),
    "wireguard-go": wireguard,
    "tunnel": tunnel,
}
EVERY_PEER = tuple(PEERS)
EITHER_SSH = ("ssh", "ssh-gcm")


def reach(peer: str, site: Site) -> Route:
    """Start the generator's server on the site's node, and carry it by `peer`."""
    return PEERS[peer](site, generator.serve(site.node))
