"""Whether `tunnel bench` reports what the independent generator does, on the same link."""

import json
import signal
import time
from functools import partial

from perf import generator, sites
from perf.generator import Route
from perf.peers import SERVICE
from perf.row import Figure, Row, Target, Trial
from tunnel.demo.daemons import TUNNEL
from tunnel.errors import TunnelError

_LOAD = {"rate": 100, "connections": 4, "size": 256}
_PERCENTILES = (50, 90, 99)
_SECONDS = 4  # a pause of 1 s then holds up a quarter of the requests, and so sets p90 too


def latency(trial: Trial, *, pause: float) -> tuple[float, ...]:
    site = sites.link(trial.lab, rtt_ms=40)
    relay = trial.lab.relay(site.relay)
    agent = relay.join(site.node, "--expose", f"{SERVICE}=127.0.0.1:{generator.serve(site.node)}")
    route = Route(site.relay, relay.address_of("node", SERVICE))
    if trial.peer == "generator":
        process = generator.start(route, "heartbeat", seconds=_SECONDS, **_LOAD)
    else:
        process = site.relay.start(
            *(*TUNNEL, "bench", "node", "--state", relay.state, "--json", "--duration", _SECONDS),
            *(f"--{name}={value}" for name, value in _LOAD.items()),
            name="bench",
        )
    if pause:
        relay.wait_until(lambda status: status["flows"] >= _LOAD["connections"], "the load")
        time.sleep(1)
        agent.process.signal(signal.SIGSTOP)
        time.sleep(pause)
        agent.process.signal(signal.SIGCONT)
    if trial.peer == "generator":
        return tuple(map(generator.finish(process).percentile, _PERCENTILES))
    if process.wait():
        raise TunnelError(process.log().strip().rpartition("\n")[2])
    report = json.loads(next(line for line in process.log().splitlines() if line.startswith("{")))
    return tuple(report["latency_ms"][f"p{percentile}"] for percentile in _PERCENTILES)


_AGREES = (
    Target("at least", 0.95, times=("generator",), of="tunnel-bench"),
    Target("at most", 1.05, times=("generator",), of="tunnel-bench"),
)
_TOOLS = ("generator", "tunnel-bench")
ROWS = (
    Row("bench", "bench", _TOOLS, partial(latency, pause=0), (
        Figure("p50 on a 40 ms link, ms", _AGREES),
        Figure("p90, ms", _AGREES),
        Figure("p99, ms", _AGREES),
    )),
    Row("bench-pause", "bench", _TOOLS, partial(latency, pause=1), (
        Figure("p50 with the agent stopped for 1 s in 4, ms", _AGREES),
        Figure("p90, ms", _AGREES),
        Figure("p99, ms", (*_AGREES, Target("at least", 950, of="tunnel-bench"))),
    ), once=True),
)  # fmt: skip
