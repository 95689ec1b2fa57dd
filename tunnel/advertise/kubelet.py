"""The recipe for a kubelet: be known by the tunnel's name for it, and find the API servers."""

from tunnel.address import as_ip
from tunnel.admin.status import Status
from tunnel.advertise.cluster import (
    LOCAL_APISERVER,
    choose_way,
    find_node,
    forward_flag,
    nodes_with,
)
from tunnel.advertise.recipe import Recipe
from tunnel.protocol.directory import Directory, Node


def advise(status: Status, directory: Directory, name: str, via: str | None) -> Recipe:
    """The way matters to the API server alone: a kubelet is set up alike for both."""
    choose_way(via, "a kubelet", ("proxy", "relay"))
    node = find_node(directory, name)
    flags = {"kubelet": (f"--hostname-override={name}", *node_ip_flags(node))}
    notes = ["The kubelet and the container runtime get no HTTPS_PROXY."]
    servers = nodes_with(directory, "apiserver")
    if servers and node not in servers:
        flags["tunnel agent"] = (forward_flag(LOCAL_APISERVER, servers),)
        flags["kubectl config set-cluster"] = (f"--server=https://{LOCAL_APISERVER}",)
        notes.append(
            "Set that server in the kubelet's kubeconfig. "
            f"The API servers' certificates must name {LOCAL_APISERVER.host}."
        )
    if not node.service("kubelet"):
        flags["tunnel agent"] = ("--expose=kubelet", *flags.get("tunnel agent", ()))
    notes.append(f"For the API server's side, run `tunnel advertise {name} --for apiserver`.")
    return Recipe(summary=f"The kubelet on {name}.", flags=flags, notes=tuple(notes))


def kubelet_ips(node: Node) -> list[str]:
    """The first address of each family: a kubelet takes no more."""
    first_of_family: dict[int, str] = {}
    for ip in filter(None, map(as_ip, node.node_ips)):
        first_of_family.setdefault(ip.version, str(ip))
    return list(first_of_family.values())


def node_ip_flags(node: Node) -> tuple[str, ...]:
    return (f"--node-ip={','.join(kubelet_ips(node))}",) if node.node_ips else ()
