"""What the Kubernetes recipes need to know of the cluster, as one running process sees it."""

from collections.abc import Iterable

from msgspec import Struct

from tunnel.address import Address
from tunnel.admin.status import Status
from tunnel.errors import UsageError
from tunnel.protocol.directory import BUILT_IN_PORTS, Directory, Node, Target

LOCAL_APISERVER = Address("127.0.0.1", BUILT_IN_PORTS["apiserver"])
KUBERNETES_WAYS = ("proxy", "relay", "network")
DEFAULT_PROXY = "127.0.0.1:3128"


class Proxies(Struct, frozen=True):
    """The CONNECT entrances of one process: one for HTTPS_PROXY, one for the egress selector."""

    address: str
    socket: str

    def environment(self, own_ips: Iterable[str]) -> dict[str, str]:
        # Go never sends loopback to a proxy. etcd's gateway dials the listen address itself.
        direct = dict.fromkeys(["localhost", "127.0.0.1", "0.0.0.0", *own_ips])
        return {"HTTPS_PROXY": f"http://{self.address}", "NO_PROXY": ",".join(direct)}


def find_node(directory: Directory, name: str) -> Node:
    node = directory.nodes.get(name)
    if node is None:
        raise UsageError(
            f"there is no node called {name!r}; invite it on the relay, or see `tunnel status`"
        )
    if node.revoked:
        raise UsageError(f"{name} is revoked; invite it again first")
    return node


def nodes_with(directory: Directory, service: str) -> list[Node]:
    nodes = (directory.nodes[name] for name in sorted(directory.nodes))
    return [node for node in nodes if not node.revoked and node.service(service)]


def private_ip(node: Node, program: str) -> str:
    if not node.node_ips:
        raise UsageError(
            f"{program} knows {node.name} by its private address, and none is recorded; start "
            "its agent with --network and give no --via, or "
            f"on the relay, run `tunnel node {node.name} --node-ip IP`"
        )
    return node.node_ips[0]


def node_address(directory: Directory, node: Node) -> str:
    """Its IP on the cluster network. A node that is yet to join has one too."""
    if node.key and not node.network:
        raise UsageError(f"the agent of {node.name} has no device; start it with --network")
    if not (ip := directory.ip_of(node)):
        raise UsageError(
            f"{node.name} has no node address; give it a `number` where it is declared"
        )
    return ip


def proxies_of(status: Status, name: str) -> Proxies:
    """Those that `name` already has, if it is the process that answered; else ones to add."""
    details = status.agent or status.relay
    running = details.proxy if details and status.name == name else ()
    addresses = (proxy for proxy in running if not proxy.startswith("unix:"))
    sockets = (proxy.removeprefix("unix:") for proxy in running if proxy.startswith("unix:"))
    role = status.role if status.name == name else "agent"
    in_runtime_folder = f"/run/tunnel-{role}/proxy.sock"  # which the systemd units make
    return Proxies(next(addresses, DEFAULT_PROXY), next(sockets, in_runtime_folder))


def forward_flag(address: Address, servers: Iterable[Node]) -> str:
    targets = ",".join(str(Target(server.name, "apiserver")) for server in servers)
    return f"--forward={address}={targets}"


def choose_way(
    via: str | None, program: str, ways: tuple[str, ...], node: Node | None = None
) -> str:
    """`via`; else the network, if `node` has the device; else the first of `ways`."""
    if via is not None and via not in ways:
        choices = " or ".join(f"--via {way}" for way in ways)
        raise UsageError(f"{program} cannot work with --via {via}; use {choices}")
    return via or ("network" if node and node.network else ways[0])
