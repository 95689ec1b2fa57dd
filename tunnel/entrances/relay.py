"""A relay's entrances: virtual addresses, shared SNI ports and the CONNECT proxy."""

import socket
from collections.abc import Callable
from functools import partial

from tunnel.address import Address, of_socket
from tunnel.config.relay import RelaySettings
from tunnel.entrances.admission import Admitted, SourceAdmission
from tunnel.entrances.client_hello import ClientHello, HelloParser
from tunnel.entrances.configured import ConfiguredListeners, OnAccept, Where
from tunnel.entrances.layout import Layout
from tunnel.entrances.names import AddressBook, node_for_server_name
from tunnel.entrances.opening import BadOpening, Openings
from tunnel.entrances.proxy import ConnectProxy
from tunnel.entrances.virtual import VirtualListeners
from tunnel.io.listening import reset
from tunnel.io.loop import Loop
from tunnel.io.own_addresses import OwnHost
from tunnel.io.switch import Switch
from tunnel.io.tasks import Tasks
from tunnel.protocol.directory import Directory, Role, Target
from tunnel.protocol.reasons import Refused


class RelayEntrances:
    def __init__(
        self, loop: Loop, tasks: Tasks, switch: Switch, roles_at: Callable[[str], set[Role]]
    ) -> None:
        own_host = OwnHost()
        self._events = loop.events
        self._switch = switch
        self._admission = SourceAdmission(tasks, own_host, roles_at)
        self._configured = ConfiguredListeners(loop, of_relay=True)
        self._virtual = VirtualListeners(
            loop, own_host, self._accept_virtual, self._report_taken, of_relay=True
        )
        self._layout: Layout | None = None
        self._proxy = ConnectProxy(loop, tasks, switch, own_host, own_node=None)
        self._hellos = Openings(loop)
        self._settings: RelaySettings | None = None
        self._book = AddressBook(Directory(), frozenset())

    def apply(self, settings: RelaySettings, directory: Directory) -> None:
        """Raises TunnelError if a configured address cannot be bound. Then apply the old ones."""
        if settings is not self._settings:
            self._configure(settings, directory)
        self._book = AddressBook(directory, frozenset([settings.listen.host]))
        self._proxy.apply(settings.proxy, self._book)
        self._place(directory, settings)

    def close(self) -> None:
        """Stop accepting. Open flows go on."""
        for part in (self._configured, self._virtual, self._proxy, self._hellos, self._admission):
            part.close()

    def _configure(self, settings: RelaySettings, directory: Directory) -> None:
        wanted: dict[Where, OnAccept] = dict.fromkeys(settings.proxy, self._proxy.accept)
        for sni in settings.sni:
            wanted[sni.address] = partial(self._accept_sni, sni.service)
        if old := self._settings:
            self._place(directory, old, settings)  # native ports make way for the new listeners
        self._configured.apply(wanted)
        self._admission.apply(settings)
        self._settings = settings

    def _place(self, directory: Directory, *settings: RelaySettings) -> None:
        before, self._layout = self._layout, Layout.of(directory, *settings)
        addresses_of = partial(self._layout.addresses_of, events=self._events)
        self._virtual.apply(directory.nodes, addresses_of, rules_changed=self._layout != before)

    def _accept_virtual(self, target: Target, sock: socket.socket, source: Address) -> None:
        # Whoever dials a node's own address and port must never get another node's service.
        if self._native_target(sock) in (None, target):
            self._accept(target, sock, source)
        else:
            reset(sock)

    def _native_target(self, sock: socket.socket) -> Target | None:
        book = self._book
        return book.native(of_socket(sock.getsockname())) if book.has_addresses else None

    def _accept(
        self, target: Target, sock: socket.socket, source: Address, head: bytes = b""
    ) -> None:
        if admitted := self._admit(sock, source, target.service, target.node):
            guarded = admitted is Admitted.IF_GUARDED
            self._switch.carry(sock, target, str(source), head=head, guarded=guarded)

    def _accept_sni(self, service: str, sock: socket.socket, source: Address) -> None:
        # An SNI port on all addresses also gets the connections to a node's own address.
        if target := self._native_target(sock):
            self._accept(target, sock, source)
        elif self._admit(sock, source, service, None):
            done = partial(self._route_hello, service, sock, source)
            self._hellos.read(sock, source.host, HelloParser(), done)

    def _route_hello(
        self, service: str, sock: socket.socket, source: Address, hello: ClientHello | BadOpening
    ) -> None:
        if isinstance(hello, BadOpening):
            why, reason = str(hello), str(hello.flaw)
        else:
            try:
                node = node_for_server_name(self._book.directory, hello.server_name)
            except Refused as refused:
                why, reason = str(refused), refused.reason.label
            else:
                # It is admitted anew, since the source's node may have been revoked meanwhile.
                self._accept(Target(node.name, service), sock, source, hello.received)
                return
        message = f"refused {source.host} at the SNI port for {service}: {why}"
        self._events.warn("bad_hello", message, source=source.host, reason=reason)
        reset(sock)

    def _admit(
        self, sock: socket.socket, source: Address, service: str, node: str | None
    ) -> Admitted | None:
        decision = self._admission.decide(source.host, service)
        if isinstance(decision, Admitted):
            return decision
        reset(sock)
        where = f"{node}/{service}" if node else f"the SNI port for {service}"
        self._events.warn(
            "source_refused",
            f"refused {source.host} at {where}: {decision}",
            source=source.host,
            service=service,
            reason=decision.reason.label,
            **({"target": Target(node, service)} if node else {}),
        )
        return None

    def _report_taken(self, target: Target, error: str) -> None:
        message = f"{target} is not served yet, and the relay keeps trying: {error}"
        self._events.warn("port_unavailable", message, node=target.node)
