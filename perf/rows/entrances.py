"""What each kind of entrance costs, between hosts with no delay."""

import contextlib
import ssl

from perf import generator, sites
from perf.generator import Route
from perf.peers import SERVICE
from perf.row import Figure, Row, Trial
from tunnel.address import Address

_ENTRANCE = Address("127.0.0.1", 8443)
_RELAY_FLAGS = {"sni": ("--sni", f"{_ENTRANCE}={SERVICE}"), "connect": ("--proxy", _ENTRANCE)}
_AGENT_FLAGS = {"mesh": ("--mesh",), "forward": ("--forward", f"{_ENTRANCE}=node/{SERVICE}")}


def _enter(trial: Trial) -> Route:
    kind, site = trial.peer.removeprefix("tunnel-"), sites.link(trial.lab)
    port = generator.serve(site.node)
    relay = trial.lab.relay(site.relay, *_RELAY_FLAGS.get(kind, ()))
    relay.join(site.node, "--expose", f"{SERVICE}=127.0.0.1:{port}")
    virtual = relay.address_of("node", SERVICE)
    if kind in _AGENT_FLAGS:
        client = trial.lab.host("client")
        relay.join(client, *_AGENT_FLAGS[kind]).wait_until_online("node")
        address = Address("127.0.0.1", virtual.port) if kind == "mesh" else _ENTRANCE
        client.wait_for_port(address.port)
        return Route(client, address)
    if kind == "sni":
        return Route(site.relay, _ENTRANCE, preamble=_client_hello("node"))
    if kind == "connect":
        head = f"CONNECT node:{port} HTTP/1.1\r\nHost: node:{port}\r\n\r\n"
        return Route(site.relay, _ENTRANCE, preamble=head.encode())
    return Route(site.relay, virtual)


def _client_hello(server_name: str) -> bytes:
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=server_name).do_handshake()
    return outgoing.read()


def entrance(trial: Trial) -> tuple[float, ...]:
    route = _enter(trial)
    quiet = generator.run(route, "heartbeat", rate=10, seconds=trial.seconds(1))
    busy = generator.run(route, "pingpong", warmup=0.4, seconds=trial.seconds(0.5))
    churn = generator.run(route, "churn", rate=1e6, seconds=trial.seconds(0.7))
    return churn.per_second, busy.percentile(50) * 1000, quiet.percentile(50) * 1000


_KINDS = tuple(f"tunnel-{kind}" for kind in ("port", *_RELAY_FLAGS, *_AGENT_FLAGS))
ROWS = (
    Row("entrances", "entrances", _KINDS, entrance, (
        Figure("new connections a second"),
        Figure("a busy connection's median round trip, µs"),
        Figure("a quiet one's, µs"),
    )),
)  # fmt: skip
