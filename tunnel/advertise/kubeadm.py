"""The recipe for a kubeadm node: what `init` and `join` get, and patches for the static pods."""

from pathlib import PurePosixPath

from tunnel.address import Address
from tunnel.admin.status import Status
from tunnel.advertise.apiserver import EGRESS_FILE, egress_selector
from tunnel.advertise.cluster import (
    LOCAL_APISERVER,
    choose_way,
    control_plane_flags,
    find_node,
    forward_flag,
    member_ips,
    private_ip,
    proxies_of,
)
from tunnel.advertise.kubelet import node_ip_flags
from tunnel.advertise.recipe import Recipe, as_yaml
from tunnel.errors import UsageError
from tunnel.protocol.directory import Directory, Node, Role

PATCHES = "/etc/kubernetes/tunnel/patches"
INIT_FILE = "/etc/kubernetes/tunnel/kubeadm-init.yaml"
_PORT_CHECK = f"Port-{LOCAL_APISERVER.port}"  # fails, since the agent has that port on loopback
_UNPROXIED = {"HTTPS_PROXY": ""}  # kubeadm copies its own into the control plane's pods
_PROBES = ("livenessProbe", "readinessProbe", "startupProbe")
_KUBELET_NOTE = "The kubelet's flags go into KUBELET_EXTRA_ARGS. It gets no HTTPS_PROXY."
_JOIN_NOTE = "Add the credentials that `kubeadm token create --print-join-command` gives to join."


def advise(status: Status, directory: Directory, name: str, via: str | None) -> Recipe:
    way = choose_way(via, "kubeadm", ("proxy", "relay"))
    node = find_node(directory, name)
    node_ip = private_ip(node, "kubeadm")
    forward = forward_flag(LOCAL_APISERVER, _control_planes(directory, node))
    if node.role is Role.WORKER:
        return Recipe(
            summary=f"{name} as a kubeadm worker.",
            flags={
                "tunnel agent": (forward,),
                "kubelet": node_ip_flags(node),
                "kubeadm join": (str(LOCAL_APISERVER), f"--node-name={name}"),
            },
            notes=(_KUBELET_NOTE, _JOIN_NOTE),
        )

    proxies = proxies_of(status, name)
    agent = [*control_plane_flags(node_ip), forward, f"--proxy=unix:{proxies.socket}"]
    files = {EGRESS_FILE: egress_selector(proxies.socket)}
    files |= _apiserver_patches(node_ip, proxies.socket)
    notes = [
        _KUBELET_NOTE,
        _JOIN_NOTE,
        "Start the agent first. Only the first node runs init; add your own settings to its file.",
    ]
    environment = {}
    if way == "proxy":
        advertised, etcd_names = node_ip, member_ips(directory)
        variables = proxies.environment(node.node_ips)
        agent.append(f"--proxy={proxies.address}")
        files[f"{PATCHES}/etcd+strategic.yaml"] = as_yaml(_pod("etcd", env=_env(variables)))
        # With its own address in NO_PROXY, gRPC skips the proxy for all members if it is first.
        environment["kubeadm join"] = proxies.environment(own_ips=())
        for program in ("kube-controller-manager", "kube-scheduler"):
            files[f"{PATCHES}/{program}+strategic.yaml"] = as_yaml(
                _pod(program, env=_env(_UNPROXIED))
            )
        notes.append("kubeadm upgrade and reset dial the other members too: give them the same.")
    else:
        advertised, etcd_names = _relay_address(node), []
        # The advertised address is the relay's, so etcd cannot listen on it. A later flag replaces
        # kubeadm's, except that etcd ignores one that only repeats a URL of the earlier.
        files[f"{PATCHES}/etcd+json.yaml"] = _more_flags(
            "--listen-peer-urls=https://127.0.0.1:2380",
            f"--listen-client-urls=https://127.0.0.1:2379,https://{Address(node_ip, 2379)}",
        )
    files[INIT_FILE] = _init_configuration(name, advertised, etcd_names)
    return Recipe(
        summary=f"{name} as a kubeadm control plane node, with etcd at {advertised}.",
        files=files,
        flags={
            "tunnel agent": tuple(agent),
            "kubelet": node_ip_flags(node),
            "kubeadm init": (f"--config={INIT_FILE}",),
            "kubeadm join": (
                str(LOCAL_APISERVER),
                "--control-plane",
                f"--node-name={name}",
                f"--apiserver-advertise-address={advertised}",
                f"--patches={PATCHES}",
                f"--ignore-preflight-errors={_PORT_CHECK}",
            ),
        },
        environment=environment,
        notes=tuple(notes),
    )


def _control_planes(directory: Directory, node: Node) -> list[Node]:
    """Members that expose an API server, or are yet to join and may; and `node` if a member."""
    servers = [
        member
        for _, member in sorted(directory.nodes.items())
        if member.role is Role.MEMBER and not member.revoked
        if member == node or member.key is None or member.service("apiserver")
    ]
    if not servers:
        raise UsageError(
            "no member exposes an API server; "
            "set up a control plane node first, with `tunnel advertise MEMBER --for kubeadm`"
        )
    return servers


def _relay_address(node: Node) -> str:
    if node.address is None:
        raise UsageError(
            f"kubeadm fixes etcd's ports, so --via relay needs an IP on the relay for {node.name}; "
            f"run `tunnel node {node.name} --address IP` there, or use --via proxy"
        )
    return node.address


def _init_configuration(name: str, advertised: str, etcd_names: list[str]) -> str:
    """A file, because no flag of `kubeadm init` sets the names in etcd's certificates."""
    version = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
    init = {
        "kind": "InitConfiguration",
        "nodeRegistration": {"name": name, "ignorePreflightErrors": [_PORT_CHECK]},
        "localAPIEndpoint": {"advertiseAddress": advertised},
        "patches": {"directory": PATCHES},
    }
    cluster = {
        "kind": "ClusterConfiguration",
        "controlPlaneEndpoint": str(LOCAL_APISERVER),
        "etcd": {"local": {"serverCertSANs": etcd_names}},
    }
    return "---\n".join(as_yaml({**version, **document}) for document in (init, cluster))


def _apiserver_patches(node_ip: str, socket: str) -> dict[str, str]:
    # The socket's folder is mounted, since the agent makes the socket anew at each start.
    mounted = (
        ("tunnel-egress-selector", EGRESS_FILE, "File"),
        ("tunnel-socket", str(PurePosixPath(socket).parent), "Directory"),
    )
    pod = _pod(
        "kube-apiserver",
        env=_env(_UNPROXIED),
        volumeMounts=[
            {"name": name, "mountPath": path, "readOnly": True} for name, path, _ in mounted
        ],
        # kubeadm probes the advertised address, which may be the relay's. An outage there must
        # not restart the API server.
        **{probe: {"httpGet": {"host": node_ip}} for probe in _PROBES},
    )
    pod["spec"]["volumes"] = [
        {"name": name, "hostPath": {"path": path, "type": kind}} for name, path, kind in mounted
    ]
    return {
        f"{PATCHES}/kube-apiserver+strategic.yaml": as_yaml(pod),
        f"{PATCHES}/kube-apiserver+json.yaml": _more_flags(
            f"--egress-selector-config-file={EGRESS_FILE}",
            f"--bind-address={node_ip}",  # leaves loopback to the agent's --forward
        ),
    }


def _pod(container: str, **fields: object) -> dict[str, dict[str, object]]:
    return {"spec": {"containers": [{"name": container, **fields}]}}


def _env(variables: dict[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in variables.items()]


def _more_flags(*flags: str) -> str:
    path = "/spec/containers/0/command/-"
    return as_yaml([{"op": "add", "path": path, "value": flag} for flag in flags])
