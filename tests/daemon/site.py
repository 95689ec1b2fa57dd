"""A relay and one agent with an echo service, on one host, each with a config file."""

import http.client
import signal

from tests.lab.echo import echoes, serve_echo
from tunnel.address import Address


class Site:
    def __init__(self, host, relay_flags=(), agent_flags=()):
        self.host = host
        self.echo = f"127.0.0.1:{serve_echo(host)}"
        self.relay_config = host.folder / "relay.yaml"
        self.relay_config.write_text("log-level: info\n")
        self.agent_config = host.folder / "agent.yaml"
        self.agent_config.write_text(f"expose:\n  echo: {self.echo}\n")
        self.relay = host.lab.relay(host, "--config", self.relay_config, *relay_flags)
        self.agent = self.relay.join(host, "--config", self.agent_config, *agent_flags, name="a")
        self.token = self.agent.flags[1]
        self.relay.address_of("a", "echo")

    def flow(self, service="echo"):
        connection = self.host.connect(self.relay.address_of("a", service))
        assert echoes(connection)
        return connection


def reload(daemon, outcome="reloaded"):
    """Sends SIGHUP, and returns what was logged up to the outcome."""
    start = len(daemon.log())
    daemon.process.signal(signal.SIGHUP)
    daemon.process.wait_for(lambda: outcome in daemon.log()[start:], outcome)
    return daemon.log()[start:]


def get(host, port, path):
    """The status and the body."""
    client = http.client.HTTPConnection("127.0.0.1")
    with host.connect(Address("127.0.0.1", port)) as client.sock:
        client.request("GET", path)
        response = client.getresponse()
        return response.status, response.read().decode()
