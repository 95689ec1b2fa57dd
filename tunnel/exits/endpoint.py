"""One place at which a service may listen, and connecting to it by callbacks or from a task."""

import errno
import socket
from collections.abc import Callable, Iterable

import trio
from msgspec import Struct

from tunnel.address import Address, UnixAddress, as_dialled, as_ip, of_socket
from tunnel.exits import limits
from tunnel.exits.namespace import Kind, Namespace
from tunnel.io.connect import Connect, Name, connect, family_of, os_error
from tunnel.io.listening import keep_alive
from tunnel.io.loop import Loop
from tunnel.io.resolver import Resolver

BROKE_OFF = (errno.ECONNRESET, errno.EPIPE)  # it had accepted, so it must not be dialled again

IP_BIND_ADDRESS_NO_PORT = 24
_LOOPBACK: dict[int, str] = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


class ServiceEndpoint(Struct, frozen=True):
    kind: Kind
    name: Name
    local: bool = False  # an address of the namespace in which it is dialled
    from_loopback: bool = False

    def __str__(self) -> str:
        return str(UnixAddress(self.name) if isinstance(self.name, str) else Address(*self.name))


def tcp_endpoint(
    ip: str, port: int, *, local: bool = False, from_loopback: bool = False
) -> ServiceEndpoint:
    return ServiceEndpoint(Kind(family_of(ip)), (ip, port), local, from_loopback)


async def resolve(address: Address) -> list[str]:
    """The IP addresses that a connection to `address` may go to. Raises OSError."""
    found = await trio.socket.getaddrinfo(address.host.encode(), None, type=socket.SOCK_STREAM)
    return _as_dialled(str(entry[4][0]) for entry in found)


async def resolve_or_recall(resolver: Resolver, host: str) -> list[str]:
    """Like `resolve`, but the last answer stands in while the name server fails or is slow."""
    if ip := as_ip(host):
        return [as_dialled(str(ip))]
    send, receive = trio.open_memory_channel[list[str] | OSError](1)
    resolver.look_up(host, send.send_nowait)
    if isinstance(found := await receive.receive(), OSError):
        raise found
    return _as_dialled(found)


def _as_dialled(ips: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(as_dialled(of_socket((ip, 0)).host) for ip in ips))


def connect_soon(
    loop: Loop,
    sock: socket.socket,
    endpoint: ServiceEndpoint,
    done: Callable[[socket.socket | OSError], None],
) -> None:
    try:
        _prepare(sock, endpoint)
    except OSError as error:
        done(error)
    else:
        Connect(loop, sock, done).start(endpoint.name, limits.DIAL_TIMEOUT)


async def connect_first(
    namespace: Namespace, endpoints: list[ServiceEndpoint]
) -> tuple[socket.socket, ServiceEndpoint]:
    """A non-blocking socket to the first that accepts. If all fail, raises the first OSError."""
    errors: list[OSError] = []
    for endpoint in endpoints:
        patience = limits.DIAL_TIMEOUT if endpoint is endpoints[-1] else limits.CANDIDATE_TIMEOUT
        try:
            with trio.move_on_after(patience):
                sock = await namespace.new_socket(endpoint.kind)
                _prepare(sock, endpoint)
                return await connect(sock, endpoint.name), endpoint
            errors.append(timed_out())
        except OSError as error:
            if error.errno in BROKE_OFF:
                raise
            errors.append(error)
    raise errors[0] if errors else OSError(errno.EADDRNOTAVAIL, "no address to try")


def timed_out() -> OSError:
    return os_error(errno.ETIMEDOUT)


def _prepare(sock: socket.socket, endpoint: ServiceEndpoint) -> None:
    try:
        if endpoint.from_loopback:
            # Without this, bind() picks a port that no connection at all uses, and they run out.
            sock.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)
            sock.bind((_LOOPBACK[endpoint.kind.family], 0))
        if not endpoint.local and endpoint.kind.family != socket.AF_UNIX:
            keep_alive(sock)
    except OSError:
        sock.close()
        raise
