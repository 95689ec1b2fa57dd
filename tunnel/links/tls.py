"""A TLS 1.3 connection as one pipe.

OpenSSL works on memory, so that one system call moves many records.
"""

import socket
from collections import deque
from contextlib import suppress
from functools import cache

from OpenSSL import SSL

from tunnel.address import Address
from tunnel.identity import Identity, key_of
from tunnel.limits import KIB, MAX_CHUNK, MAX_HANDSHAKE_BYTES
from tunnel.links.connection import Connection
from tunnel.links.loop import Loop
from tunnel.protocol.frames import Frame, FrameReader

_RECORD = 16 * KIB
_RECORD_HEADER = 0x17_0303_0000  # application data, and a length to be added
_READ = MAX_CHUNK + _RECORD
# Fits the smallest MTU of IPv6, so a path that silently drops large packets cannot stall a lane.
_SEGMENT = 1220
_PARTIAL_WRITES = 0x1  # OpenSSL's SSL_MODE_ENABLE_PARTIAL_WRITE
_UNSENT = 2 * MAX_CHUNK


def server_context(identity: Identity) -> SSL.Context:
    context = _context()
    context.use_certificate(identity.certificate)
    context.use_privatekey(identity.private_key)
    return context


@cache
def client_context() -> SSL.Context:
    """Takes any certificate whose key the listener holds; the handshake then checks the pin."""
    return _context()


def _context() -> SSL.Context:
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_3_VERSION)
    context.set_tls13_ciphersuites(b"TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256")
    context.clear_mode(_PARTIAL_WRITES)  # one call then seals any number of records
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    return context


def tune(sock: socket.socket) -> None:
    """Call before connecting. Accepted sockets inherit all this from their listener."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT)
    with suppress(OSError):  # not every kernel has BBR, or lets every user choose it
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")


class TlsConnection(Connection):
    transport = "tls"

    def __init__(
        self, loop: Loop, sock: socket.socket, remote: Address, context: SSL.Context | None = None
    ) -> None:
        """With a `context` this is the listening side."""
        super().__init__(remote, loop.now)
        self._loop = loop
        self._sock = sock
        self._tls = SSL.Connection(context or client_context())
        self._secured = False
        self._unproven_bytes = 0
        self._reader = FrameReader()
        self._frames: deque[bytes] = deque()
        self._sealed: bytes | memoryview = b""  # encrypted, and not yet taken by the socket
        self._flush_due = False
        self._blocked = False
        loop.watch(sock, self._read, None)
        if context:
            self._tls.set_accept_state()
        else:
            self._tls.set_connect_state()
            self._shake_hands()

    def send(self, key: int, frame: Frame) -> None:
        data = frame.encode()
        self._frames.append(data)
        self.backlog += len(data)
        if not self._flush_due:
            self._flush_due = True
            self._loop.soon(self._flush)

    def _read(self) -> None:
        try:
            data = self._sock.recv(_READ)
            if not data:
                raise ConnectionError("closed by the other end")
            self.liveness.heard_at = self._loop.now
            self._tls.bio_write(data)
            if self.authenticated or self._admit(len(data)):
                self._open_records(data)
        except BlockingIOError:
            pass
        except SSL.Error as error:
            self.fail(ConnectionError(f"TLS failed: {error}"))
        except Exception as error:
            self.fail(error)

    def _admit(self, size: int) -> bool:
        self._unproven_bytes += size
        if self._unproven_bytes > MAX_HANDSHAKE_BYTES + self.max_payload:
            raise ConnectionError("too many bytes before the handshake")
        return self._secured or self._shake_hands()

    def _shake_hands(self) -> bool:
        with suppress(SSL.WantReadError):
            self._tls.do_handshake()
            self._secured = True
        with suppress(SSL.WantReadError):
            self._sealed = bytes(self._sealed) + self._tls.bio_read(MAX_HANDSHAKE_BYTES)
            self._loop.soon(self._flush)
        if self._secured:
            if certificate := self._tls.get_peer_certificate(as_cryptography=True):
                self.listener_key = key_of(certificate)
            self.on_secured(self)
        return self._secured

    def _open_records(self, arrived: bytes) -> None:
        # Most reads are one whole record; knowing so saves a call that would find nothing.
        just_one = int.from_bytes(arrived[:5]) == _RECORD_HEADER + len(arrived) - 5
        receive, feed = self._tls.recv, self._reader.feed
        frames = None
        try:
            while not self.closed:
                frames = feed(receive(_RECORD), self.max_payload)
                for frame in frames:
                    self.on_frame(self, frame)
                if just_one and frames:
                    break
        except SSL.WantReadError:
            if not frames:
                self.on_part(self)

    def _flush(self) -> None:
        if self.closed:
            return
        try:
            blocked = self._write()
        except (OSError, SSL.Error) as error:
            self.fail(ConnectionError(str(error)))
            return
        self._flush_due = blocked
        if blocked != self._blocked:
            self._blocked = blocked
            self._loop.watch(self._sock, self._read, self._flush if blocked else None)

    def _write(self) -> bool:
        """Send until nothing is left, or, and then say so, until the socket is full."""
        while self._sealed or self._frames:
            sealed = self._sealed or self._seal()
            try:
                count = self._sock.send(sealed)
            except BlockingIOError:
                count = 0
            if count < len(sealed):
                self._sealed = memoryview(sealed)[count:]
                return True
            self._sealed = b""
        return False

    def _seal(self) -> bytes:
        frames = self._frames
        data = frames.popleft()
        size = len(data)
        if frames and size < MAX_CHUNK:
            batch = [data]
            while frames and size < MAX_CHUNK:
                batch.append(frames.popleft())
                size += len(batch[-1])
            data = b"".join(batch)
        self.backlog -= size
        self._tls.send(data)
        return self._tls.bio_read(size + (size >> 8) + KIB)

    def _let_go(self) -> None:
        with suppress(OSError, SSL.Error):
            self._write()
        self._frames.clear()
        self._sealed = b""
        self._loop.watch(self._sock, None, None)
        self._sock.close()
