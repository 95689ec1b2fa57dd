"""The recipe for a k3s server with embedded etcd, or for a k3s agent."""

from tunnel.address import Address
from tunnel.admin.status import Status
from tunnel.advertise.apiserver import EGRESS_FILE, egress_selector
from tunnel.advertise.cluster import (
    choose_way,
    control_plane_flags,
    find_node,
    forward_flag,
    member_ips,
    nodes_with,
    private_ip,
    proxies_of,
)
from tunnel.advertise.kubelet import kubelet_ips
from tunnel.advertise.recipe import Recipe, as_yaml
from tunnel.errors import UsageError
from tunnel.protocol.directory import BUILT_IN_PORTS, Directory, Node, Role

CONFIG_FILE = "/etc/rancher/k3s/config.yaml.d/tunnel.yaml"
UNIT_FILE = "/etc/systemd/system/k3s.service.d/tunnel.conf"
# k3s joins without looking at HTTPS_PROXY, and keeps 6443 and 6444 for itself.
JOIN_ADDRESS = Address("127.0.0.1", 16443)
_UNTRIED_NOTE = "This follows k3s's source code. It has not been tried with k3s itself."


def advise(status: Status, directory: Directory, name: str, via: str | None) -> Recipe:
    # etcd's URLs are made from node-ip, which must be local, so the relay cannot stand in.
    choose_way(via, "k3s", ("proxy",))
    node = find_node(directory, name)
    node_ip = private_ip(node, "k3s")
    others = [server for server in nodes_with(directory, "apiserver") if server != node]
    config: dict[str, object] = {"node-name": name, "node-ip": ",".join(kubelet_ips(node))}
    if node.role is Role.WORKER:
        config["server"] = _public_url(others)
        return Recipe(
            summary=f"{name} as a k3s agent.",
            files={CONFIG_FILE: as_yaml(config)},
            notes=("A k3s agent gets no HTTPS_PROXY.", _UNTRIED_NOTE),
        )

    proxies = proxies_of(status, name)
    agent = [
        *control_plane_flags(node_ip),
        f"--proxy={proxies.address}",
        f"--proxy=unix:{proxies.socket}",
    ]
    config["egress-selector-mode"] = "disabled"
    config["kube-apiserver-arg+"] = [f"egress-selector-config-file={EGRESS_FILE}"]
    names = member_ips(directory)
    if node.address:
        config["advertise-address"] = node.address
        names.append(node.address)
    config["tls-san+"] = names
    flags: dict[str, tuple[str, ...]] = {"k3s server (the first)": ("--cluster-init",)}
    if others:
        agent.append(forward_flag(JOIN_ADDRESS, others))
        flags["k3s server (any other)"] = (f"--server=https://{JOIN_ADDRESS}",)
    # containerd inherits k3s's environment, and has no use for the tunnel.
    variables = proxies.environment(own_ips=()) | {"CONTAINERD_NO_PROXY": "*"}
    unit = "".join(f"Environment={variable}={value}\n" for variable, value in variables.items())
    return Recipe(
        summary=f"{name} as a k3s server, with etcd at {node_ip}.",
        files={
            CONFIG_FILE: as_yaml(config),
            EGRESS_FILE: egress_selector(proxies.socket),
            UNIT_FILE: f"[Service]\n{unit}",
        },
        flags={"tunnel agent": tuple(agent), **flags},
        environment={"k3s server": variables},
        notes=(
            "Under systemd, tunnel.conf sets that environment: run `systemctl daemon-reload`.",
            "Start each server's tunnel agent before you ask for the next server's recipe.",
            _UNTRIED_NOTE,
        ),
    )


def _public_url(servers: list[Node]) -> str:
    """A k3s agent dials every server at its advertised address, past any proxy or forward."""
    if not servers:
        raise UsageError(
            "no member exposes an API server; "
            "set up a server first, with `tunnel advertise MEMBER --for k3s`"
        )
    for server in servers:
        if server.address is None:
            raise UsageError(
                "a k3s agent dials each server itself, so each needs an IP on the relay; run "
                f"`tunnel node {server.name} --address IP` there, then apply its recipe again"
            )
    return f"https://{Address(str(servers[0].address), BUILT_IN_PORTS['apiserver'])}"
