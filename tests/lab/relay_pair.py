"""Two relays on one registry, of either kind, and nodes behind a NAT each."""

import signal

import yaml

from tests.lab.etcd import start_member
from tests.lab.testbed import ECHO_PORT, FORWARDED
from tests.lab.traffic import EchoService, Traffic
from tunnel.demo.daemons import Agent
from tunnel.demo.pki import Authority
from tunnel.demo.processes import wait_for
from tunnel.identity import Identity

REGISTRIES = ("etcd", "yaml")
_SERVICES = ("etcd-peer", "etcd-client", "echo")


class RelayPair:
    """Each node of `names` has an echo service, and forwards a port to that of the next."""

    def __init__(self, lab, registry, names="ab", *flags, rtts_ms=(20, 20)):
        self.lab, self.registry = lab, registry
        self.hosts = {name: lab.hidden_host(name) for name in names}
        self.agents = {}
        self._key = lab.folder / "relay.key"
        self._pin = Identity.load_or_create(self._key).fingerprint
        self._servers = [lab.host(name) for name in ("relay1", "relay2")]
        for server, rtt_ms in zip(self._servers, rtts_ms, strict=True):
            server.shape(rtt_ms=rtt_ms)
        if registry == "etcd":
            flags += self._start_store()
        else:
            flags += ("--config", "relay.yaml")
            for server in self._servers:
                self._declare(server)
        flags += ("--key", self._key, "--log-format", "json")
        self.relays = [lab.relay(server, *flags, wait=False) for server in self._servers]
        for relay in self.relays:
            relay.wait_until_ready()

    def _start_store(self):
        host, authority = self.lab.host("store"), Authority(self.lab.folder / "store-pki")
        self.store = start_member(
            *(host, "store", {"store": "https://127.0.0.1:2380"}),
            *("--heartbeat-interval=10", "--election-timeout=100", "--unsafe-no-fsync"),
            authority=authority,
        )
        self.store.wait_until_healthy()
        certificate, key = authority.issue("relay")
        return (
            *("--store", f"https://{host.address}:2379", "--store-ca", authority.certificate),
            *("--store-cert", certificate, "--store-key", key),
        )

    def _declare(self, server, revoked=None):
        ports = iter(range(20000, 30000))
        nodes = {
            name: {
                "key": Identity.load_or_create(host.folder / "agent" / "key").fingerprint,
                "role": "member",
                "ports": {service: next(ports) for service in _SERVICES},
                "revoked": name == revoked,
            }
            for name, host in self.hosts.items()
        }
        document = {"relays": [each.address for each in self._servers], "nodes": nodes}
        (server.folder / "relay.yaml").write_text(yaml.safe_dump(document))

    def start_agents(self, *flags):
        """An agent that has no token is told of the first relay alone."""
        names, first = list(self.hosts), self.relays[0]
        for name, following in zip(names, names[1:] + names[:1], strict=True):
            EchoService(self.hosts[name], ECHO_PORT)
            if self.registry == "etcd":
                entry = ("--join", first.invite(name))
            else:
                entry = ("--name", name, "--relay", first.host.address, "--relay-key", self._pin)
            self.agents[name] = Agent(
                *(self.hosts[name], *entry, "--log-format", "json", *flags),
                *("--expose", "etcd-peer", "--expose", "etcd-client"),
                *("--expose", f"echo=127.0.0.1:{ECHO_PORT}"),
                *("--forward", f"{FORWARDED}={following}/echo"),
            ).start(wait=False)
        self.wait_until_whole()
        return list(self.agents.values())

    def wait_until_whole(self):
        for daemon in (*self.relays, *self.agents.values()):
            daemon.wait_until_online(*self.agents)
        self.wait_for_relays(*self.relays)

    def wait_for_relays(self, *relays):
        """Wait until every agent has exactly these online."""
        wanted = {relay.host.address for relay in relays}
        for agent in self.agents.values():
            agent.wait_until(lambda status: online_relays(status) == wanted, f"relays {wanted}")

    def traffic(self, **options) -> Traffic:
        """From each node to the next. Returns once it flows."""
        routes = {f"from {name}": (host, FORWARDED) for name, host in self.hosts.items()}
        traffic = Traffic(routes, **options)
        wait_for(traffic.caught_up(), "the first echoes")
        return traffic

    def busiest_first(self, traffic):
        """The relays, by what they forward of the next few messages."""
        before = {relay: forwarded(relay) for relay in self.relays}
        for _ in range(2):
            wait_for(traffic.caught_up(), "more echoes")
        return sorted(self.relays, key=lambda relay: before[relay] - forwarded(relay))

    def revoke(self, name, *relays):
        """In a store, through the first of `relays`. In YAML, in the file of each."""
        relays = relays or self.relays
        if self.registry == "etcd":
            relays[0].cli("revoke", name)
            return
        for relay in relays:
            self._declare(relay.host, revoked=name)
            relay.process.signal(signal.SIGHUP)


def online_relays(status):
    return {each["address"].rpartition(":")[0] for each in status["relays"] if each["online"]}


def forwarded(relay):
    return sum(node["bytes_received"] for node in relay.status()["nodes"])


def wait_for_path(path, *agents):
    """Wait until each of `agents` reaches all the others that way."""
    names = {agent.status()["name"] for agent in agents}

    def on_it(status):
        there = {n["name"] for n in status["nodes"] if n["online"] and n["path"] == path}
        return there >= names - {status["name"]}

    for agent in agents:
        agent.wait_until(on_it, f"a {path} path")
