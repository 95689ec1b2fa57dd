"""A relay and two honest members, whose flows must outlive whatever a test does."""

import re
from contextlib import contextmanager

from tests.daemon.site import get
from tests.lab.echo import serve_echo
from tests.lab.traffic import Traffic
from tunnel.address import Address
from tunnel.demo.processes import wait_for

FORWARDED = Address("127.0.0.1", 7001)
RELAY_METRICS, AGENT_METRICS = 9101, 9102


class Site:
    def __init__(self, lab, public, a, b, **relay_options):
        self.lab = lab
        self.relay = lab.relay(public, "--metrics", f"127.0.0.1:{RELAY_METRICS}", **relay_options)
        self.a = self.relay.join(
            *(a, "--expose", f"echo=127.0.0.1:{serve_echo(a)}"),
            *("--metrics", f"127.0.0.1:{AGENT_METRICS}"),
            name="a",
            wait=False,
        )
        self.b = self.relay.join(b, "--no-direct", "--forward", f"{FORWARDED}=a/echo", name="b")
        self.b.wait_until_online("a")
        self.a.wait_until_online("b")
        self.echo = self.relay.address_of("a", "echo")

    @contextmanager
    def unharmed_flows(self):
        routes = {"relay to a": (self.relay.host, self.echo), "b to a": (self.b.host, FORWARDED)}
        traffic = Traffic(routes)
        wait_for(traffic.caught_up(), "the first echoes")
        yield traffic
        assert traffic.finish() == {"intact"}, traffic
        for daemon in (self.relay, self.a, self.b):
            assert daemon.process.running
            assert "internal_error" not in daemon.log()

    def metrics(self, daemon):
        port = RELAY_METRICS if daemon is self.relay else AGENT_METRICS
        return get(daemon.host, port, "/metrics")[1]

    def count(self, event, reason="", daemon=None):
        """The metric of that event, by default the relay's."""
        series = f'tunnel_events_total{{event="{event}",reason="{reason}"}}'
        found = re.search(rf"{series} (\S+)", self.metrics(daemon or self.relay))
        return float(found[1]) if found else 0
