"""An echo service on a lab host, served by threads of the test process."""

import contextlib
import socket
import threading


def serve_echo(host, port=0, address="0.0.0.0") -> int:
    """Returns the port. The service ends with the lab."""
    listener = host.listen(port, address)
    listener.settimeout(None)
    host.lab.cleanup.callback(listener.shutdown, socket.SHUT_RDWR)

    def echo(connection):
        with connection, contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := connection.recv(1 << 18):
                connection.sendall(data)

    def hang_up(connection):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.ExitStack() as connections, contextlib.suppress(OSError):
            while True:
                connection, _ = listener.accept()
                connections.callback(hang_up, connection)
                threading.Thread(target=echo, args=(connection,), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return listener.getsockname()[1]


def echoes(connection, message=b"hello") -> bool:
    """Whether a short message comes back, as against a reset, an end or the socket's timeout."""
    received = b""
    with contextlib.suppress(OSError):
        connection.sendall(message)
        while len(received) < len(message) and (data := connection.recv(len(message))):
            received += data
    return received == message
