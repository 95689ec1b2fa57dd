"""One aioquic stream between two processes on loopback, and nothing else.

`python bare_quic.py CERTIFICATE KEY WARMUP SECONDS` prints the rate in Mbit/s.
"""

import contextlib
import multiprocessing
import select
import socket
import ssl
import sys
import time
from collections.abc import Iterator

from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import HandshakeCompleted, QuicEvent, StreamDataReceived
from aioquic.tls import CipherSuite

_TOTAL = 256 << 20  # more than it can move in the time, so the sender never waits for data
_BUFFER = 4 << 20
_BATCH = 64


def _configuration(*, is_client: bool) -> QuicConfiguration:
    return QuicConfiguration(
        is_client=is_client,
        cipher_suites=[CipherSuite.AES_128_GCM_SHA256],
        congestion_control_algorithm="cubic",
        verify_mode=ssl.CERT_NONE,
    )


def _bind() -> socket.socket:
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER)
    sock.bind(("127.0.0.1", 0))
    return sock


def _events(connection: QuicConnection, sock: socket.socket, until: float) -> Iterator[QuicEvent]:
    while (now := time.monotonic()) < until:
        for datagram, peer in connection.datagrams_to_send(now):
            sock.sendto(datagram, peer)
        timer = connection.get_timer() or until
        select.select([sock], [], [], max(0.0, min(timer, until) - time.monotonic()))
        now = time.monotonic()
        with contextlib.suppress(BlockingIOError):
            for _ in range(_BATCH):
                connection.receive_datagram(*sock.recvfrom(65536, socket.MSG_DONTWAIT), now)
        if timer <= now:
            connection.handle_timer(now)
        yield from iter(connection.next_event, None)


def _send(connection: QuicConnection, until: float) -> None:
    for event in _events(connection, _bind(), until):
        if isinstance(event, HandshakeCompleted):
            connection.send_stream_data(0, bytes(_TOTAL), end_stream=True)


def main(certificate: str, key: str, warmup: float, seconds: float) -> None:
    sock = _bind()
    sender = QuicConnection(configuration=_configuration(is_client=True))
    sender.connect(sock.getsockname(), time.monotonic())
    configuration = _configuration(is_client=False)
    configuration.load_cert_chain(certificate, key)
    receiver = QuicConnection(
        configuration=configuration,
        original_destination_connection_id=sender.original_destination_connection_id,
    )
    until = time.monotonic() + warmup + seconds + 10
    multiprocessing.get_context("fork").Process(
        target=_send, args=(sender, until), daemon=True
    ).start()
    receiver.receive_datagram(*sock.recvfrom(65536), time.monotonic())
    timed_from, received = 0.0, 0
    for event in _events(receiver, sock, until):
        if isinstance(event, StreamDataReceived):
            now = time.monotonic()
            timed_from = timed_from or now + warmup
            received += len(event.data) if now > timed_from else 0
            if event.end_stream or now > timed_from + seconds:
                print(received * 8 / 1e6 / (now - timed_from))
                return
    sys.exit("the transfer stalled")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), float(sys.argv[4]))
