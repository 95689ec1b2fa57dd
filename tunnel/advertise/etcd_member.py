"""One etcd member's way across the tunnel, and the URLs, names and flags that follow from it."""

from collections.abc import Iterable, Iterator, Sequence

from tunnel.address import Address
from tunnel.admin.status import Status
from tunnel.advertise import etcd_certificates as certificates
from tunnel.advertise.cluster import proxies_of
from tunnel.advertise.etcd_urls import CLIENT, LOOPBACK, PEER, advertised, listening
from tunnel.errors import UsageError
from tunnel.protocol.directory import Directory, Node

_NEEDS_TLS = {
    "proxy": "HTTPS_PROXY carries only TLS",
    "network": "on the cluster network, members' pods could use an etcd that has no TLS",
}


def default_way(status: Status, directory: Directory, node: Node, tls: bool) -> str:
    """What the agent runs. Another member's agent stands in, since all use the same way."""
    agent = status.agent
    if node.network and tls:
        return "network"
    if not tls or (agent and agent.mesh):  # only the mesh keeps a plain etcd among its members
        return "mesh"
    if agent and node.node_ips and any(not p.startswith("unix:") for p in agent.proxy):
        return "proxy"
    # etcd does not leave the URL of a relay that has died silently.
    return "mesh" if len(directory.relays) > 1 else "relay"


class MemberConfig:
    def __init__(
        self, status: Status, directory: Directory, node: Node, via: str | None, tls: bool
    ) -> None:
        self.status, self.directory, self.node, self.name = status, directory, node, node.name
        self.way = via or default_way(status, directory, node, tls)
        if not tls and (why := _NEEDS_TLS.get(self.way)):
            raise UsageError(f"{why}; for a plain-HTTP etcd use --via mesh")
        self.key_pair = certificates.key_pair(node.name) if tls else None
        self.proxies = proxies_of(status, node.name)

    @property
    def environment(self) -> dict[str, str]:
        if self.way != "proxy":
            return {}
        listens_on = (address.host for address in self._listening(CLIENT, on_lan=True))
        return self.proxies.environment([*self.node.node_ips, *listens_on])

    def urls(self, service: str, *nodes: Node) -> tuple[str, ...]:
        """Those that `nodes` advertise."""
        return self._as_urls(
            address for n in nodes for address in advertised(self.directory, n, service, self.way)
        )

    def listen_urls(self, service: str, *, on_lan: bool = False) -> tuple[str, ...]:
        return self._as_urls(self._listening(service, on_lan))

    def certificate_hosts(self, *more: str) -> tuple[str, ...]:
        addresses = advertised(self.directory, self.node, PEER, self.way)
        addresses += self._listening(PEER, True) + self._listening(CLIENT, True)
        # Peers arrive from loopback, and etcd checks their source against their certificate.
        hosts = dict.fromkeys([*(a.host for a in addresses), *self.node.node_ips, *more, LOOPBACK])
        return tuple(host for host in hosts if host not in ("0.0.0.0", "::"))

    def identity_flags(self, cluster: Sequence[Node]) -> tuple[str, ...]:
        entries = [f"{each.name}={url}" for each in cluster for url in self.urls(PEER, each)]
        return (
            f"--name={self.name}",
            f"--initial-advertise-peer-urls={','.join(self.urls(PEER, self.node))}",
            *([f"--initial-cluster={','.join(entries)}"] if entries else []),
        )

    def serving_flags(self, *, on_lan: bool = False) -> Iterator[str]:
        yield f"--listen-peer-urls={','.join(self.listen_urls(PEER, on_lan=on_lan))}"
        yield f"--listen-client-urls={','.join(self.listen_urls(CLIENT, on_lan=on_lan))}"
        yield f"--advertise-client-urls={','.join(self.urls(CLIENT, self.node))}"
        yield "--pre-vote=true"  # off in 3.4; a member back from an outage forces no election
        if self.key_pair:
            for side in ("", "peer-"):
                yield f"--{side}cert-file={self.key_pair[0]}"
                yield f"--{side}key-file={self.key_pair[1]}"
                yield f"--{side}trusted-ca-file={certificates.CA_CERTIFICATE}"
                yield f"--{side}client-cert-auth=true"

    def requirement(self) -> str:
        """What its way asks of the tunnel."""
        if self.way in ("mesh", "network"):
            return f"The agent of every member must run with --{self.way}."
        if self.way == "proxy":
            return f"The agent of {self.name} must run with --proxy {self.proxies.address}."
        if self.key_pair:
            return "These URLs depend on the relay. With --mesh on the agents, they would not."
        return (
            "The relay must run with --allow members, which opens this etcd to all who share the "
            "public address of a member, and its bytes reach the relay unencrypted. "
            "`tunnel doctor` fails it as unsafe; prefer --via mesh."
        )

    def _listening(self, service: str, on_lan: bool) -> list[Address]:
        ips = list(self.node.node_ips) if on_lan or self.way == "proxy" else []
        if self.way == "network":
            ips += [a.host for a in advertised(self.directory, self.node, service, self.way)]
        return listening(self.status, self.node, service, ips)

    def _as_urls(self, addresses: Iterable[Address]) -> tuple[str, ...]:
        return tuple(f"{'https' if self.key_pair else 'http'}://{each}" for each in addresses)
