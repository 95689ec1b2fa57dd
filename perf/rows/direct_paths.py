"""What direct paths gain when the members are near each other and the relay is far."""

from perf import generator, sites
from perf.generator import Route
from perf.peers import SERVICE
from perf.row import Figure, Row, Target, Trial
from perf.ssh import SshServer
from tests.lab.etcd import start_cluster
from tests.lab.hosts import Host
from tunnel.address import Address
from tunnel.demo.processes import wait_for

_FLAGS = {"tunnel": (), "tunnel-no-direct": ("--no-direct",)}
_FORWARDED = Address("127.0.0.1", 8000)


def _peer_urls(trial: Trial, public: Host, hosts: list[Host]) -> dict[str, str]:
    if trial.peer == "ssh":
        server = SshServer(public)
        ports = dict(zip(hosts, range(20000, 20000 + len(hosts)), strict=True))
        for host, port in ports.items():
            server.forward(host, 2380, port)
        return {host.name: f"http://{server.address(port)}" for host, port in ports.items()}
    relay = trial.lab.relay(public)
    for host in hosts:
        relay.join(host, "--mesh", *_FLAGS[trial.peer])
    return {
        host.name: f"http://127.0.0.1:{relay.address_of(host.name, 'etcd-peer').port}"
        for host in hosts
    }


def put_latency(trial: Trial) -> tuple[float, ...]:
    public, *hosts = sites.triangle(trial.lab, "abc", to_relay_ms=40, apart_ms=5)
    members = start_cluster(hosts, _peer_urls(trial, public, hosts), "--unsafe-no-fsync")
    leader = wait_for(
        lambda: next((each for each in members if each.is_leader()), None), "a leader"
    )
    route = Route(leader.host, Address("127.0.0.1", 2379))
    return (generator.run(route, "puts", warmup=1, seconds=trial.seconds(2)).percentile(50),)


def bulk(trial: Trial) -> tuple[float, ...]:
    public, a, b = sites.triangle(trial.lab, "ab", to_relay_ms=40, apart_ms=5)
    sites.raise_buffers(public, a, b)
    relay, flags = trial.lab.relay(public), _FLAGS[trial.peer]
    relay.join(b, "--expose", f"{SERVICE}=127.0.0.1:{generator.serve(b)}", *flags)
    relay.address_of("b", SERVICE)
    sender = relay.join(a, "--forward", f"{_FORWARDED}=b/{SERVICE}", *flags)
    sender.wait_until_online("b")
    route = Route(a, _FORWARDED)
    generator.start(route, "heartbeat", rate=10, seconds=60)
    if not flags:
        sender.wait_until(lambda _: sender.node("b")["path"] == "direct", "a direct path")
    return (generator.run(route, "upload", warmup=2, seconds=trial.seconds(3)).mbit_per_s,)


ROWS = (
    Row("near-puts", "direct-paths", ("ssh", "tunnel-no-direct", "tunnel"), put_latency, (
        Figure("etcd's median put, ms", (Target("at most", 0.25, times=("ssh",)),)),
    )),
    Row("near-bulk", "direct-paths", ("tunnel-no-direct", "tunnel"), bulk, (
        Figure("bulk between two members, Mbit/s", (Target("at least", 1, ("tunnel-no-direct",)),)),
    )),
)  # fmt: skip
