"""The sockets on which an agent meets other agents."""

import socket
from contextlib import suppress

from tunnel.address import ALL_ADDRESSES, Address, of_socket
from tunnel.errors import TunnelError
from tunnel.io.driver import Driver
from tunnel.io.listener import LinkListener
from tunnel.io.listening import bind, is_reserved
from tunnel.io.network import Network
from tunnel.io.own_addresses import OVERLAY_DEVICES, own_addresses
from tunnel.limits import BIRTHDAY_SOCKETS
from tunnel.link.connection import DirectPort
from tunnel.routing.agent import AgentCore
from tunnel.routing.birthday import CloseSpares, OpenSpares, SendProbes
from tunnel.routing.direct import ClosePort, OpenPort

_ANY_PORT = Address(ALL_ADDRESSES, 0)
_PROBE = b"\0"  # QUIC ignores it


class DirectPorts:
    def __init__(self, network: Network, driver: Driver, core: AgentCore) -> None:
        self._loop = network.loop
        self._ports = network.ports
        self._driver = driver
        self._core = core
        self._spares: list[socket.socket] = []  # one attempt at a time has any
        driver.handle(OpenPort, self._open)
        driver.handle(ClosePort, self._close)
        driver.handle(OpenSpares, self._open_spares)
        driver.handle(CloseSpares, lambda _: self._close_spares())
        driver.handle(SendProbes, self._send_probes)

    def _open(self, action: OpenPort) -> None:
        port, now = action.port, self._loop.now
        try:
            listener = LinkListener(
                self._loop, self._driver, _ANY_PORT, port, with_tcp=action.with_tcp
            )
        except TunnelError as error:
            self._core.on_port(port, error, now)
            return
        self._ports[port], port.number = listener, listener.quic.udp.port
        hosts = own_addresses(without_devices=OVERLAY_DEVICES, without=action.avoid)
        self._core.on_port(port, hosts, now)

    def _close(self, action: ClosePort) -> None:
        if listener := self._ports.pop(action.port, None):
            listener.close()

    def _send_probes(self, action: SendProbes) -> None:
        udp = self._ports[action.port].quic.udp
        for target in action.targets:
            udp.send(_PROBE, udp.name_of(target), [])

    def _open_spares(self, action: OpenSpares) -> None:
        name = self._ports[action.port].quic.udp.name_of(action.target)
        with suppress(OSError):  # fewer sockets only lengthen the search
            for _ in range(BIRTHDAY_SOCKETS):
                self._add_spare(sock := bind(_ANY_PORT, socket.SOCK_DGRAM), action)
                sock.sendto(_PROBE, name)
                if is_reserved(sock):
                    break

    def _add_spare(self, sock: socket.socket, action: OpenSpares) -> None:
        def on_readable() -> None:
            with suppress(OSError):
                if of_socket(sock.recvfrom(1)[1]) == action.target:
                    self._keep(sock, action.port)

        self._spares.append(sock)
        self._loop.watch(sock, on_readable, None)

    def _keep(self, sock: socket.socket, port: DirectPort) -> None:
        self._spares.remove(sock)
        self._close_spares()
        self._ports[port].replace_udp(sock)
        self._core.on_spare_found(port, self._loop.now)

    def _close_spares(self) -> None:
        while self._spares:
            self._loop.watch(self._spares[-1], None, None)
            self._spares.pop().close()
