"""Rows on a home line with a deep queue, which transfers share with each other or with TCP."""

import time
from functools import partial

from perf import generator, peers, sites
from perf.generator import Route
from perf.row import Figure, Row, Target, Trial
from tests.lab.testbed import FORWARDED

_MBIT = 20
_LINE = {"rtt_ms": 40, "mbit": _MBIT, "queue_ms": 300}
_HEAD_START = 5.0  # of one transfer over the other: it has filled the line by then
_SETTLING = 10.0  # about one of cubic's cycles on this line
_TRANSFERS = 8
_STAGGER = 0.4  # so that each transfer finds the others' queue when it starts


def beside_cubic(trial: Trial, *, reverse: bool, cubic_first: bool) -> tuple[float, ...]:
    site = sites.link(trial.lab, **_LINE)
    route = peers.reach(trial.peer, site)
    if reverse:
        rival = peers.direct(sites.Site(site.node, site.relay), generator.serve(site.relay))
    else:
        rival = peers.direct(site, generator.PORT)
    upload = partial(generator.start, mode="upload", seconds=trial.seconds(20), congestion="cubic")
    first = upload(rival if cubic_first else route, warmup=_HEAD_START + _SETTLING)
    time.sleep(_HEAD_START)
    second = upload(route if cubic_first else rival, warmup=_SETTLING)
    rates = [generator.finish(each).mbit_per_s for each in (first, second)]
    return (rates[cubic_first] / _MBIT * 100,)


def eight_to_one(trial: Trial) -> tuple[float, ...]:
    route = peers.reach(trial.peer, sites.link(trial.lab, **_LINE))
    return _beats_beside(trial, [route] * _TRANSFERS)


def eight_nodes(trial: Trial, mode: str) -> tuple[float, ...]:
    lab = trial.lab
    relay = lab.relay()
    relay.host.shape(**_LINE)
    routes = []
    for number in range(_TRANSFERS):
        node = lab.host(f"node{number}")
        relay.join(node, "--expose", f"{peers.SERVICE}=127.0.0.1:{generator.serve(node)}")
        routes.append(Route(relay.host, relay.address_of(node.name, peers.SERVICE)))
    return _beats_beside(trial, routes, mode)


def through_the_relay(trial: Trial) -> tuple[float, ...]:
    """Data and acknowledgements both cross the relay's line in both directions."""
    lab = trial.lab
    relay, a, b = lab.relay(), lab.hidden_host("a"), lab.hidden_host("b")
    relay.host.shape(**_LINE)
    relay.join(b, "--expose", f"{peers.SERVICE}=127.0.0.1:{generator.serve(b)}", "--no-direct")
    relay.address_of("b", peers.SERVICE)
    relay.join(a, "--forward", f"{FORWARDED}=b/{peers.SERVICE}").wait_until_online("b")
    return _beats_beside(trial, [Route(a, FORWARDED)])[:3]


def _beats_beside(trial: Trial, routes: list[Route], mode: str = "upload") -> tuple[float, ...]:
    idle = generator.run(routes[0], "heartbeat", rate=20, seconds=0.3).percentile(50)
    warmup, seconds = 5.0, trial.seconds(20)
    transfers = []
    for left, route in reversed(list(enumerate(routes, 1))):
        lead = left * _STAGGER
        transfers.append(generator.start(route, mode, warmup=warmup + lead, seconds=seconds))
        time.sleep(_STAGGER)
    beats = generator.run(routes[0], "heartbeat", rate=20, warmup=warmup, seconds=seconds)
    rates = [generator.finish(each).mbit_per_s for each in transfers]
    return (
        beats.percentile(50) - idle,
        beats.percentile(99) - idle,
        sum(rates) / _MBIT * 100,
        min(rates) / max(rates),
    )


def _cubic_row(name: str, label: str, least: float, **how: bool) -> Row:
    figure = Figure(f"{label}, % of the link", (Target("at least", least),))
    return Row(name, "sharing", ("direct", "tunnel"), partial(beside_cubic, **how), (figure,))


def _beat_figures(where: str) -> tuple[Figure, ...]:
    return (
        Figure(f"heartbeat p50 above idle, 8 transfers {where}, ms", (Target("at most", 15),)),
        Figure("p99, ms"),
        Figure("the transfers' share of the link, %", (Target("at least", 85),)),
        Figure("the slowest over the fastest", (Target("at least", 0.5),)),
    )  # fmt: skip


ROWS = (
    _cubic_row("cubic-first", "a transfer that joins a cubic one", 35,
               reverse=False, cubic_first=True),
    _cubic_row("cubic-later", "one that a cubic one joins", 35,
               reverse=False, cubic_first=False),
    _cubic_row("reverse-first", "one that starts against a cubic one", 80,
               reverse=True, cubic_first=True),
    _cubic_row("reverse-later", "one that a cubic one starts against", 80,
               reverse=True, cubic_first=False),
    Row("eight-flows", "sharing", ("direct", "tunnel"), eight_to_one, _beat_figures("to one node")),
    Row("to-eight", "sharing", ("tunnel",), partial(eight_nodes, mode="upload"),
        _beat_figures("to 8 nodes")),
    Row("from-eight", "sharing", ("tunnel",), partial(eight_nodes, mode="download"),
        _beat_figures("from 8 nodes")),
    Row("via-relay", "sharing", ("tunnel",), through_the_relay, (
        Figure("heartbeat p50 above idle, a transfer between two agents, ms",
               (Target("at most", 15),)),
        Figure("p99, ms"),
        Figure("its share of the relay's line, %"),
    )),
)  # fmt: skip
