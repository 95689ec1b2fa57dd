"""Asking the kernel which socket listens at an endpoint, without connecting to it."""

import os
import socket
import struct
from contextlib import suppress

from msgspec import Struct

from tunnel.exits.endpoint import IP_BIND_ADDRESS_NO_PORT, ServiceEndpoint
from tunnel.exits.namespace import Kind, Namespace, NamespaceError

_NETLINK_SOCK_DIAG = 4
_DIAGNOSTICS = Kind(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)

# See sock_diag(7). Asked for one socket, the kernel looks it up as it would for a new connection.
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_LISTEN = 10
_NO_COOKIE = 2**64 - 1
_REQUEST = struct.Struct("=IHH8x BB2xI 2s2x16s16x4xQ")
_REPLY = struct.Struct("=4xH10x xB2x 40xQ 20x")
_LONGEST_REPLY = 4096
_ATTRIBUTE = struct.Struct("=HHxB2x")  # its length, its type and its second byte
_INET_DIAG_SOCKOPT = 22  # since Linux 5.10
_BIND_ADDRESS_NO_PORT_BIT = 1


class Instance(Struct, frozen=True):
    identity: tuple[int, ...]  # differs after the service has restarted
    is_relay: bool = False


def mark_as_relay(listener: socket.socket) -> None:
    """Keep an agent on this host from taking `listener` for a service, and dialling it in a loop.

    The option does nothing on a socket that has a port, and any user can read it back.
    """
    listener.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)


def instance_at_hand(namespace: Namespace, endpoint: ServiceEndpoint) -> Instance | None:
    """None if nothing listens there, or if that cannot be seen without waiting."""
    with suppress(OSError, struct.error):
        if isinstance(endpoint.name, str):
            file = os.stat(endpoint.name)
            return Instance((file.st_dev, file.st_ino, file.st_ctime_ns))
        if endpoint.local and (diagnostics := namespace.socket_at_hand(_DIAGNOSTICS)):
            with diagnostics:  # one that was kept could describe a namespace that is replaced
                return _ask(diagnostics, endpoint.kind.family, *endpoint.name)
    return None


async def find_instance(namespace: Namespace, endpoint: ServiceEndpoint) -> Instance | None:
    """None if nothing listens there, or if that cannot be seen."""
    if endpoint.local:
        with suppress(OSError, NamespaceError):
            await namespace.restock(_DIAGNOSTICS)
    return instance_at_hand(namespace, endpoint)


def _ask(diagnostics: socket.socket, family: int, host: str, port: int) -> Instance | None:
    diagnostics.send(
        _REQUEST.pack(
            *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
            *(family, socket.IPPROTO_TCP, 1 << _TCP_LISTEN),
            *(port.to_bytes(2), socket.inet_pton(family, host), _NO_COOKIE),
        )
    )
    reply = diagnostics.recv(_LONGEST_REPLY)
    answer, state, cookie = _REPLY.unpack_from(reply)
    if (answer, state) != (_SOCK_DIAG_BY_FAMILY, _TCP_LISTEN):
        return None
    # A cookie is never given twice, not even in another namespace.
    return Instance((cookie,), _is_marked(reply[_REPLY.size :]))


def _is_marked(attributes: bytes) -> bool:
    while len(attributes) >= _ATTRIBUTE.size:
        length, kind, options = _ATTRIBUTE.unpack_from(attributes)
        if kind == _INET_DIAG_SOCKOPT:
            return bool(options & _BIND_ADDRESS_NO_PORT_BIT)
        attributes = attributes[length + -length % 4 :]  # they are aligned to four bytes
    return False
