"""A relay, two members and a worker behind NAT, with every kind of entrance open."""

import socket

from tests.entrances.clients import ask_proxy, greet_on, read_line
from tunnel.demo.daemons import Agent

PROXY = ("127.0.0.1", 3128)


class Cluster:
    """Member `a` serves. Its services greet by name, so none of them counts as guarded."""

    def __init__(self, lab):
        self.lab = lab
        public = lab.host("relay")
        self.address_of_a = public.add_public_address()
        self.socket_file = public.folder / "run" / "proxy.sock"
        self.relay = lab.relay(
            public,
            *("--proxy", f"unix:{self.socket_file}", "--proxy", "127.0.0.1:3128"),
            *("--sni", ":10250=kubelet", "--sni", f"{public.address}:2379=etcd-client"),
        )
        self.a = lab.hidden_host("a", subnet="192.168.1")
        self.b = lab.hidden_host("b", subnet="192.168.2")
        self.worker = lab.hidden_host("worker", subnet="192.168.3")
        for host in (self.a, self.b, self.worker):
            for service, port in (("etcd-client", 2379), ("kubelet", 10250), ("apiserver", 6443)):
                greet_on(host, port, f"{host.name}/{service}", "0.0.0.0")
        self.agents = {
            "a": self._join(
                self.a,
                *(f"--expose={each}" for each in ("etcd-client", "etcd-peer", "kubelet")),
                *("--expose=apiserver", "--expose=web=localhost:8080"),
                *("--expose=range=127.0.0.1:30000-30002", f"--expose=file=unix:{self.a.folder}/s"),
                invite=["--address", self.address_of_a],
            ),
            "b": self._join(self.b, "--forward=127.0.0.1:7000=a/etcd-client"),
            "worker": self._join(
                self.worker,
                "--forward=127.0.0.1:7000=a/etcd-client",
                "--forward=127.0.0.1:7001=a/etcd-client,b/etcd-client",
                "--forward=127.0.0.1:7002=a/apiserver",
                # Its claims on what others use must get it nothing.
                *("--expose=kubelet", "--expose=grab=127.0.0.1:20000"),
                role="worker",
                invite=["--address", public.add_public_address()],
            ),
        }
        for agent in self.agents.values():
            agent.wait_until_online("a")
            agent.address_of("a", "web")

    def _join(self, host, *flags, role="member", invite=()) -> Agent:
        flags = (*flags, "--mesh", "--proxy=127.0.0.1:3128")
        invite = [*invite, "--node-ip", host.address]
        return self.relay.join(host, *flags, role=role, invite=invite, wait=False)

    def egress(self):
        sock = self.relay.host.socket(socket.AF_UNIX)
        sock.settimeout(30)
        sock.connect(str(self.socket_file))
        return sock


def via_proxy(host, target):
    """The service's greeting, or else the proxy's status and reason."""
    with host.connect(PROXY) as sock:
        status, reason = ask_proxy(sock, target)
        return read_line(sock) if status == 200 else f"{status} {reason}"
