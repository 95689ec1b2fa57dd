"""The recipe for a kubelet: be known by the tunnel's name for it, and find the API servers."""

from tunnel.address import as_ip
from tunnel.admin.status import Status
from tunnel.advertise.cluster import (
    KUBERNETES_WAYS,
    LOCAL_APISERVER,
    choose_way,
    find_node,
    forward_flag,
    node_address,
    nodes_with,
)
from tunnel.advertise.recipe import Recipe
from tunnel.entrances.agent import API_ENDPOINT
from tunnel.protocol.directory import Directory, Node

_SERVER_NOTE = (
    "Set that server in the kubelet's kubeconfig. "
    "The API servers' certificates must name 127.0.0.1."
)


def advise(status: Status, directory: Directory, name: str, via: str | None) -> Recipe:
    node = find_node(directory, name)
    if choose_way(via, "a kubelet", KUBERNETES_WAYS, node) == "network":
        return Recipe(
            summary=f"The kubelet on {name}, at its node address.",
            flags={
                "kubelet": (
                    f"--hostname-override={name}",
                    f"--node-ip={node_address(directory, node)}",
                ),
                "kubectl config set-cluster": (f"--server=https://{API_ENDPOINT}",),
            },
            notes=(_SERVER_NOTE,),
        )
    flags = {"kubelet": (f"--hostname-override={name}", *node_ip_flags(node))}
    notes = ["The kubelet and the container runtime get no HTTPS_PROXY."]
    servers = nodes_with(directory, "apiserver")
    if servers and node not in servers:
        flags["tunnel agent"] = (forward_flag(LOCAL_APISERVER, servers),)
        flags["kubectl config set-cluster"] = (f"--server=https://{LOCAL_APISERVER}",)
        notes.append(_SERVER_NOTE)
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
