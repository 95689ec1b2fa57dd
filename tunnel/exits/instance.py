"""Telling one run of a service from the next, by the identity of its listening socket."""

import os
import socket
import struct

from tunnel.exits.namespace import Kind
from tunnel.exits.route import Route

_NETLINK_SOCK_DIAG = 4
DIAGNOSTICS = Kind(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)

# See sock_diag(7). Asked for one socket, the kernel looks it up as it would for a new connection.
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_LISTEN = 10
_NO_COOKIE = 2**64 - 1
_REQUEST = struct.Struct("=IHH8x BB2xI 2s2x16s16x4xQ")
_REPLY = struct.Struct("=4xH10x xB2x 40xQ")


def instance_at(route: Route, diagnostics: socket.socket | None) -> tuple[int, ...] | None:
    """What differs after the service at `route` has restarted, or None if that cannot be seen.

    `diagnostics` is a socket of kind DIAGNOSTICS, from the namespace of `route`. It is used up:
    one that was kept could go on describing a namespace that has been replaced.
    """
    try:
        if isinstance(route.name, str):
            file = os.stat(route.name)
            return file.st_dev, file.st_ino, file.st_ctime_ns
        if diagnostics is None or not route.local:
            return None
        host, port = route.name
        family = route.kind.family
        diagnostics.send(
            _REQUEST.pack(
                *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
                *(family, socket.IPPROTO_TCP, 1 << _TCP_LISTEN),
                *(port.to_bytes(2), socket.inet_pton(family, host), _NO_COOKIE),
            )
        )
        answer, state, cookie = _REPLY.unpack_from(diagnostics.recv(4096))
    except (OSError, struct.error):
        return None
    finally:
        if diagnostics:
            diagnostics.close()
    # A cookie is never given twice, not even in another namespace.
    return (cookie,) if (answer, state) == (_SOCK_DIAG_BY_FAMILY, _TCP_LISTEN) else None
