"""One test's world: an internet, the sites on it, and the processes that run there."""

import functools
import itertools
import socket
from contextlib import ExitStack

from tests.lab import hosts, programs
from tests.lab.hosts import Host, Router
from tests.lab.lines import Fault, Line
from tests.lab.packages import Unavailable
from tunnel.demo import network
from tunnel.demo.daemons import Relay, loopback_flags
from tunnel.demo.host import NamespacesRefused
from tunnel.demo.processes import ProcessGroup

LOG_LINES_SHOWN = 40


class Lab:
    """Use it in a `with` block. Labs share nothing, so any number may run at once."""

    open_labs: list["Lab"] = []  # noqa: RUF012 - a failing test shows the logs of them all

    def __init__(self):
        self.cleanup = ExitStack()
        self.group = ProcessGroup(programs.path("ip", "ss", "nft", "openssl"))
        self.folder = self.group.folder
        self.cleanup.callback(self.group.close)
        self.open_labs.append(self)
        self.cleanup.callback(self.open_labs.remove, self)
        self._public_numbers = itertools.count(1)
        self._line_numbers = itertools.count(1)
        self._router_numbers = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    @functools.cached_property
    def internet(self) -> Host:
        """The router between all sites."""
        internet = self.unplugged_host("internet")
        network.make_internet(internet)
        internet.sysctl("net.ipv6.conf.all.forwarding", 1)
        internet.ip("route add blackhole ::/0")
        return internet

    def unplugged_host(self, name) -> Host:
        """A host that has only loopback."""
        try:
            return Host(self, name)
        except NamespacesRefused as error:
            raise Unavailable(f"cannot make namespaces ({error}); try ./run test") from error

    def loopback(self, name="local") -> Host:
        """An unplugged host, or this machine where namespaces are refused."""
        try:
            return self.unplugged_host(name)
        except Unavailable:
            return Host(self, f"{name}-machine", isolated=False)

    def host(self, name, behind: Router | None = None, *, ipv4=True, ipv6=False) -> Host:
        """A host on the internet or on a router's LAN. Every LAN's first host is its .10."""
        host = self.unplugged_host(name)
        if behind:
            hosts.join(host, behind, ipv6=bool(behind.prefix6))
        else:
            number = self._plug_in(host, ipv4)
            if ipv6:
                host.address6 = f"2001:db8::{number}"
                host.line.add_address(host.address6)
        host.resolve(name, host.address)
        return host

    def nat(
        self, kind="port-preserving", *, subnet="192.168.1", behind=None, ipv4=True, ipv6=False
    ) -> Router:
        """A router. IPv6 is not translated, but firewalled. `behind` another makes double NAT."""
        _ = self.internet  # skips where namespaces are refused
        router = Router(self, f"router{next(self._router_numbers)}", kind, subnet)
        if behind:
            assert subnet != behind.subnet and not ipv6
            hosts.join(router, behind, ipv6=False)
        else:
            number = self._plug_in(router, ipv4)
            if ipv6:
                router.prefix6 = f"2001:db8:{number}::"
                router.sysctl("net.ipv6.conf.all.forwarding", 1)
                router.ip(f"address add {router.prefix6}1/64 dev lan nodad")
                router.line.add_prefix(f"{router.prefix6}/64")
        if ipv4:
            router.start_translating()
        return router

    def hidden_host(self, name, kind="port-preserving", **options) -> Host:
        """A host behind a router of its own, which is its `.router`."""
        return self.host(name, self.nat(kind, **options))

    def _plug_in(self, edge, ipv4):
        number = next(self._line_numbers)
        edge.line = Line(edge, self.internet, number, self.new_public_address() if ipv4 else None)
        self.cleanup.callback(edge.line.close)
        return number

    def new_public_address(self):
        return f"203.0.113.{next(self._public_numbers)}"

    def block_between(self, one: Host, other: Host) -> Fault:
        """Each drops what comes from the other's present addresses, by any route."""

        def sent_by(sender, receiver):
            same_site = sender.edge is receiver.edge
            addresses = [sender.public_address, sender.address6, same_site and sender.address]
            return [f"ip{'6' * (':' in each)} saddr {each}" for each in addresses if each]

        return Fault({one: sent_by(other, one), other: sent_by(one, other)})

    def relay(self, host: Host | None = None, *flags, public=None, wait=True, **options) -> Relay:
        """Start a relay, by default on a new public host called `relay`."""
        host = host or self.host("relay")
        if not host.pid:
            flags = (*loopback_flags(), *flags)
        relay = Relay(host, "--public", public or host.public_address, *flags, **options)
        return relay.start(wait=wait)

    def logs(self):
        """The name and the last lines of every process that wrote any."""
        for process in self.group.processes:
            if lines := process.log().splitlines()[-LOG_LINES_SHOWN:]:
                yield process.name, "\n".join(line[:400] for line in lines)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
