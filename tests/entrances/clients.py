"""What the clients of an entrance send, and a service that says who it is."""

import contextlib
import socket
import ssl
import threading


def client_hello(name, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.maximum_version = version
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def in_records(hello, size):
    message = hello[5:]
    fragments = [message[start : start + size] for start in range(0, len(message), size)]
    return b"".join(b"\x16\x03\x01" + len(each).to_bytes(2) + each for each in fragments)


def read_line(sock):
    """The next line without its end; empty after a reset or an end of file."""
    line = b""
    with contextlib.suppress(ConnectionError):
        while not line.endswith(b"\n") and (byte := sock.recv(1)):
            line += byte
    return line.decode().strip()


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


def ask_proxy(sock, target, early=b""):
    """Send what kube-apiserver's egress selector does. Returns the status and the reason."""
    sock.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode() + early)
    return read_status(sock)


def read_status(sock):
    _, status, reason = read_line(sock).split(" ", 2)
    while read_line(sock):
        pass
    return int(status), reason


def greeting(host, address):
    """What the service behind `address` calls itself; empty if the connection is refused."""
    try:
        with host.connect(address) as sock:
            return read_line(sock)
    except ConnectionError:
        return ""


def serve_greeting(listener, name):
    """Send `name` to each client and then echo, until the listener is shut down."""
    listener.settimeout(None)

    def greet(connection):
        with connection, contextlib.suppress(OSError):
            connection.sendall(f"{name}\n".encode())
            while data := connection.recv(1 << 16):
                connection.sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=greet, args=listener.accept()[:1], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return listener


def greet_on(host, port, name, address="127.0.0.1"):
    """Returns a function that stops the service. It also ends with the lab."""
    listener = serve_greeting(host.listen(port, address), name)

    def stop():
        with listener, contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)

    host.lab.cleanup.callback(stop)
    return stop
