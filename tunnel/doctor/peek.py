"""What is at the other end of a socket, as a client without credentials can see it."""

import socket
from contextlib import suppress
from enum import Enum, auto

import trio
from cryptography import x509
from OpenSSL import SSL, crypto

from tunnel.doctor import limits

_READ_SIZE = 65536


class Conduct(Enum):
    ANSWERED = auto()
    SILENT = auto()
    HUNG_UP = auto()


async def peek_certificate(sock: socket.socket) -> x509.Certificate | Conduct:
    """Begin a TLS handshake, and close `sock`. ANSWERED means by something other than TLS."""
    shown: list[x509.Certificate] = []

    # A callback, because TLS 1.2 ends the handshake of a client with no certificate.
    def note(_: SSL.Connection, certificate: crypto.X509, __: int, depth: int, ___: int) -> bool:
        if depth == 0:
            shown.append(certificate.to_cryptography())
        return True

    context = SSL.Context(SSL.TLS_CLIENT_METHOD)
    context.set_verify(SSL.VERIFY_NONE, note)
    tls = SSL.Connection(context)
    tls.set_connect_state()
    with trio.socket.from_stdlib_socket(sock) as stream, trio.move_on_after(limits.PATIENCE):
        try:
            while True:
                with suppress(SSL.WantReadError):
                    tls.do_handshake()
                with suppress(SSL.WantReadError):
                    await stream.send(tls.bio_read(_READ_SIZE))
                if shown:
                    return shown[0]
                if not (received := await stream.recv(_READ_SIZE)):
                    return Conduct.HUNG_UP
                tls.bio_write(received)
        except (SSL.Error, ValueError):
            return shown[0] if shown else Conduct.ANSWERED
        except OSError:
            return shown[0] if shown else Conduct.HUNG_UP
    return Conduct.SILENT


async def provoke(sock: socket.socket, request: bytes, patience: float) -> Conduct:
    """Send `request`, wait for one byte, and close `sock`. Only a reset counts as HUNG_UP."""
    with trio.socket.from_stdlib_socket(sock) as stream, trio.move_on_after(patience):
        try:
            if request:
                await stream.send(request)
            await stream.recv(1)
        except OSError:
            return Conduct.HUNG_UP
        return Conduct.ANSWERED
    return Conduct.SILENT
