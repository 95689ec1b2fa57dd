"""The CONNECT entrance: a node's address becomes a flow, and any other is dialled directly."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus

import trio

from tunnel.address import Address, UnixAddress, overlap
from tunnel.entrances import limits
from tunnel.entrances.admission import admit_own_host
from tunnel.entrances.connect_http import ESTABLISHED, ConnectHead, ConnectParser, refusal
from tunnel.entrances.names import AddressBook
from tunnel.entrances.opening import BadOpening, Flaw, Openings
from tunnel.errors import describe
from tunnel.exits.endpoint import connect_first, resolve, tcp_endpoint
from tunnel.exits.namespace import Namespace
from tunnel.io.loop import Loop
from tunnel.io.own_addresses import OwnHost
from tunnel.io.pump import Pump
from tunnel.io.switch import Switch
from tunnel.io.tasks import Tasks
from tunnel.protocol.directory import Directory, Target
from tunnel.protocol.reasons import Reason, Refused

_STATUS_OF_FLAW = {
    Flaw.MALFORMED: HTTPStatus.BAD_REQUEST,
    Flaw.UNSUPPORTED: HTTPStatus.METHOD_NOT_ALLOWED,
    Flaw.OVERSIZED: HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
    Flaw.SLOW: HTTPStatus.REQUEST_TIMEOUT,
    Flaw.CROWDED: HTTPStatus.SERVICE_UNAVAILABLE,
}
_STATUS_OF_REASON = {
    Reason.FORBIDDEN: HTTPStatus.FORBIDDEN,
    Reason.UNGUARDED: HTTPStatus.FORBIDDEN,
    Reason.REVOKED: HTTPStatus.FORBIDDEN,
    Reason.NOT_EXPOSED: HTTPStatus.FORBIDDEN,
    Reason.UNKNOWN_NODE: HTTPStatus.NOT_FOUND,
    Reason.OFFLINE: HTTPStatus.SERVICE_UNAVAILABLE,
    Reason.LIMIT: HTTPStatus.SERVICE_UNAVAILABLE,
    Reason.SHUTDOWN: HTTPStatus.SERVICE_UNAVAILABLE,
    Reason.EXPIRED: HTTPStatus.GATEWAY_TIMEOUT,
}


class ConnectProxy:
    def __init__(
        self, loop: Loop, tasks: Tasks, switch: Switch, own_host: OwnHost, own_node: str | None
    ) -> None:
        """`own_node` is the agent's name, or None on a relay."""
        self.loop = loop
        self.tasks = tasks
        self.events = loop.events
        self.switch = switch
        self.waiting = 0  # requests that have named their target, and have no answer yet
        self._own_host = own_host
        self._own_node = own_node
        self._openings = Openings(loop)
        self._book = AddressBook(Directory(), frozenset())
        self._addresses: Sequence[Address | UnixAddress] = ()

    def apply(self, addresses: Sequence[Address | UnixAddress], book: AddressBook) -> None:
        self._addresses = addresses
        self._book = book

    def close(self) -> None:
        self._openings.close()

    def accept(self, sock: socket.socket, source: Address) -> None:
        on_file = source.host == "unix"
        if on_file or admit_own_host(self._own_host, self.events, sock, source, "--proxy"):
            opened = partial(self._opened, sock, "unix" if on_file else str(source))
            self._openings.read(sock, source.host, ConnectParser(), opened)

    def target_at(self, address: Address) -> Target | None:
        """None if `address` is to be dialled directly. Raises Refused."""
        book = self._book
        if self._own_node and not book.directory.relays:
            raise Refused(Reason.OFFLINE, "this agent has yet to reach a relay; see tunnel status")
        if target := book.virtual(address):
            return target
        node = book.node(address.host)
        if node is None:
            return None
        target = book.service(node, address.port)
        if node.name == self._own_node:
            # Its private address is local. Its name may not resolve, and --address is the relay's.
            local = address.host in node.node_ips
            return target if target and not local and node.role.may_reach(target.service) else None
        if target:
            return target
        if node.revoked:
            raise Refused(Reason.REVOKED, f"{node.name} is revoked")
        raise Refused(
            Reason.NOT_EXPOSED,
            f"{node.name} exposes nothing on port {address.port}; "
            f"start its agent with --expose NAME=HOST:{address.port}",
        )

    def is_own_native_port(self, address: Address, target: Target) -> bool:
        return target.node == self._own_node and not self._book.virtual(address)

    def listens_at(self, address: Address) -> bool:
        return any(overlap(address, own) for own in self._addresses)

    def _opened(self, sock: socket.socket, client: str, head: ConnectHead | BadOpening) -> None:
        if isinstance(head, BadOpening):
            message = f"refused a request to the proxy: {head}"
            self.events.warn("bad_request", message, source=client, reason=head.flaw)
            _answer_and_close(sock, refusal(_STATUS_OF_FLAW[head.flaw], str(head)))
        else:
            _ConnectRequest(self, sock, client, head).start()


class _ConnectRequest:
    """One CONNECT until its answer. Only a direct dial takes a task, which costs much more."""

    def __init__(
        self, proxy: ConnectProxy, sock: socket.socket, client: str, head: ConnectHead
    ) -> None:
        self._proxy = proxy
        self._sock = sock
        self._client = client
        self._head = head
        self._pump: Pump | None = None
        self._tried: Target | None = None
        self._answered = False
        self._timer = proxy.loop.call_later(limits.CONNECT_TIMEOUT, self._expire)
        proxy.waiting += 1

    def start(self) -> None:
        try:
            if self._proxy.waiting > limits.MAX_CONNECTS:
                detail = f"{limits.MAX_CONNECTS} requests are waiting for their targets; try again"
                raise Refused(Reason.LIMIT, detail)
            if not self._ask_node(self._head.address):
                self._proxy.tasks.start(self._dial_directly)
        except Refused as refused:
            self._refuse(refused)

    def _ask_node(self, address: Address) -> bool:
        target = self._proxy.target_at(address)
        if target is None or target == self._tried:
            return False
        self._tried = target
        on_verdict = partial(self._on_verdict, address, target)
        self._pump = self._proxy.switch.ask(target, self._client, on_verdict)
        return True

    def _on_verdict(self, address: Address, target: Target, refused: Refused | None) -> None:
        pump, self._pump = self._pump, None
        if refused is None:
            assert pump
            self._grant()
            pump.attach(self._sock, self._head.early)
        elif refused.reason is Reason.NOT_EXPOSED and self._proxy.is_own_native_port(
            address, target
        ):
            self._proxy.tasks.start(self._dial_directly)
        else:
            self._refuse(refused)

    async def _dial_directly(self) -> None:
        address = self._head.address
        try:
            with trio.move_on_after(limits.CONNECT_TIMEOUT):
                hosts = await resolve(address)
                # Any other name for a node's address must not be a way round the tunnel.
                if self._answered or any(self._ask_node(Address(h, address.port)) for h in hosts):
                    return
                endpoints = [tcp_endpoint(host, address.port) for host in hosts]
                server, endpoint = await connect_first(Namespace(), endpoints)
                self._splice(server, Address(hosts[endpoints.index(endpoint)], address.port))
        except OSError as error:
            reason = Reason.EXPIRED if isinstance(error, TimeoutError) else Reason.UNREACHABLE
            detail = f"cannot reach {address} directly ({describe(error)}), and it is no other node"
            self._refuse(Refused(reason, detail))
        except Refused as refused:
            self._refuse(refused)

    def _splice(self, server: socket.socket, reached: Address) -> None:
        if self._answered or self._proxy.listens_at(reached):
            server.close()
            raise Refused(Reason.FORBIDDEN, f"{self._head.address} is this proxy itself")
        message = f"dialled {self._head.address} directly, at {reached}"
        self._proxy.events.debug("connect_direct", message, source=self._client)
        self._grant()
        self._proxy.switch.splice(self._sock, server, self._head.early)

    def _expire(self) -> None:
        detail = f"{self._head.address} did not answer within {limits.CONNECT_TIMEOUT:g} s"
        self._refuse(Refused(Reason.EXPIRED, detail))
        if self._pump:
            self._pump.abort()

    def _grant(self) -> None:
        self._finish()
        with suppress(OSError):  # a client that has left is noticed by the first read
            self._sock.send(ESTABLISHED)

    def _refuse(self, why: Refused) -> None:
        if self._answered:
            return
        self._finish()
        message = f"refused CONNECT {self._head.address}: {why}"
        self._proxy.events.warn(
            "connect_refused", message, source=self._client, reason=why.reason.label
        )
        status = _STATUS_OF_REASON.get(why.reason, HTTPStatus.BAD_GATEWAY)
        _answer_and_close(self._sock, refusal(status, str(why)))

    def _finish(self) -> None:
        self._answered = True
        self._timer.cancel()
        self._proxy.waiting -= 1


def _answer_and_close(sock: socket.socket, response: bytes) -> None:
    with sock, suppress(OSError):
        sock.send(response)  # it is short, and the first thing sent, so it fits
        sock.shutdown(socket.SHUT_WR)  # an end of file arrives before any reset for unread bytes
