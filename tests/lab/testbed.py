"""The stage for faults: a relay, and the nodes `a` and `b` behind a NAT each.

Faults go on the line of `a`. That is the only hop of a flow from the relay's port, the first hop
of a flow from `a` to `b`, and the second of one from `b` to `a`.
"""

import json

from tests.lab.echo import echoes
from tests.lab.traffic import HEARTBEAT, LIGHT_BULK, EchoService, Traffic
from tunnel.address import Address
from tunnel.demo.processes import wait_for

ECHO_PORT = 7000
FORWARDED = Address("127.0.0.1", 7001)
FROM_THE_RELAY = ("relay to a",)
BETWEEN_AGENTS = ("a to b", "b to a")
ALL_ROUTES = FROM_THE_RELAY + BETWEEN_AGENTS


class Testbed:
    """It makes the hosts at once and the daemons at `start`, so a fault can come first."""

    __test__ = False

    def __init__(self, lab, rtt_ms=20):
        self.lab = lab
        self.public = lab.host("relay")
        self.site, self._other_site = lab.hidden_host("a"), lab.hidden_host("b")
        self.site.shape(rtt_ms=rtt_ms)
        self.services = [EchoService(host, ECHO_PORT) for host in (self.site, self._other_site)]
        self.daemons = ()

    def start(self, *agent_flags, relay_env=None, agent_env=None):
        def join(host, other, *flags, env=None):
            return self.relay.join(
                *(host, "--no-direct", "--log-format", "json", *flags),
                *("--expose", f"echo=127.0.0.1:{ECHO_PORT}"),
                *("--forward", f"{FORWARDED}={other}/echo"),
                env=env,
                wait=False,
            )

        self.relay = self.lab.relay(self.public, "--log-format", "json", env=relay_env)
        self.b = join(self._other_site, "a")
        self.a = join(self.site, "b", *agent_flags, env=agent_env)
        self.daemons = (self.relay, self.a, self.b)
        self.wait_until_whole()
        self._routes = {
            "relay to a": (self.public, self.relay.address_of("a", "echo")),
            "a to b": (self.site, FORWARDED),
            "b to a": (self._other_site, FORWARDED),
        }
        return self

    def routes(self, names=ALL_ROUTES):
        return {name: self._routes[name] for name in names}

    def wait_until_whole(self):
        for daemon in self.daemons:
            daemon.wait_until_online("a", "b")

    def traffic(self, names=ALL_ROUTES, paces=(LIGHT_BULK, HEARTBEAT)) -> Traffic:
        """Returns once it flows."""
        traffic = Traffic(self.routes(names), paces)
        wait_for(traffic.caught_up(), "the first echoes")
        return traffic

    def answers(self, name) -> bool:
        """Whether a new connection on that route is echoed."""
        host, address = self._routes[name]
        try:
            with host.connect(address) as connection:
                return echoes(connection)
        except ConnectionError:
            return False

    def uplink(self):
        """The link of `a`, as its status has it."""
        return self.a.status()["relays"][0]

    def wait_for_transport(self, transport, timeout=30):
        def on_it(_):
            return self.uplink()["transport"] == self.relay.node("a")["transport"] == transport

        self.a.wait_until(on_it, f"a link over {transport}", timeout)

    def wait_for_lanes(self, count):
        self.a.wait_until(lambda _: self.uplink()["lanes"] >= count, f"{count} lanes")

    def internal_errors(self):
        return [
            each for d in self.daemons for each in logged(d, "internal_error", "protocol_violation")
        ]

    def wait_until_no_flows(self):
        for daemon in self.daemons:
            daemon.wait_until(lambda status: status["flows"] == 0, "the last flow to end")


def logged(daemon, *events):
    """The records of these events in a daemon's JSON log."""
    records = [json.loads(line) for line in daemon.log().splitlines() if line.startswith("{")]
    return [record for record in records if record.get("event") in events]
