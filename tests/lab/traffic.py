"""Connections that stay busy through a fault, and that know how they fared."""

import contextlib
import hashlib
import itertools
import random
import select
import socket
import threading
from time import monotonic

from tunnel.demo.processes import PATIENCE_SECONDS

# Seconds between messages, and their sizes in turn.
HEARTBEAT = (0.1, (64, 64, 64, 3000))  # stays on QUIC, where the last one fills whole packets
BULK = (0.05, (24_000,))  # 4 Mbit/s
LIGHT_BULK = (0.2, (24_000,))  # still earns a lane, and leaves the processor to other tests
MOST_IN_FLIGHT = 512 * 1024  # so that a long fault does not end in a long rush


class EchoService:
    """`endings` says of each connection whether it is `open`, was `closed` or was `reset`."""

    def __init__(self, host, port):
        self.endings = []
        self._listener = host.listen(port, "127.0.0.1")
        self._listener.settimeout(None)
        host.lab.cleanup.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            for number in itertools.count():
                connection, _ = self._listener.accept()
                self.endings.append("open")
                threading.Thread(target=self._echo, args=(connection, number), daemon=True).start()

    def _echo(self, connection, number):
        with connection:
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while data := connection.recv(1 << 18):
                    connection.sendall(data)
                self.endings[number] = "closed"
            except OSError:
                self.endings[number] = "reset"


class Stream:
    """Sends random bytes to an echo service at a steady pace, and checksums what comes back.

    `ending` goes from `open` to `intact`, `damaged` (a clean end, with other bytes) or `reset`.
    """

    def __init__(self, name, host, address, pace):
        self.name = name
        self.pace = pace
        self.ending = "open"
        self.ended_at = None
        self.sent = self.received = 0
        self._waits = []  # from when bytes were owed until some came
        self._owed_since = None
        self._finishing = False
        self._sent_sum, self._received_sum = hashlib.sha256(), hashlib.sha256()
        self._socket = host.connect(address)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setblocking(False)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def __repr__(self):
        return f"<{self.name}: {self.ending}, {self.received} of {self.sent} bytes back>"

    def stall(self, since):
        """The longest time after `since` for which it was owed bytes and got none."""
        owed_since = self._owed_since
        waits = self._waits + ([(owed_since, monotonic())] if owed_since else [])
        return max((end - max(start, since) for start, end in waits if end > since), default=0.0)

    def finish(self):
        self._finishing = True

    def wait_for_ending(self, timeout=PATIENCE_SECONDS):
        self._thread.join(timeout)
        return self.ending

    def _run(self):
        try:
            self._exchange()
            whole = self._finishing and self._sent_sum.digest() == self._received_sum.digest()
            ending = "intact" if whole else "damaged"
        except OSError:
            ending = "reset"
        self.ended_at, self.ending = monotonic(), ending
        self._socket.close()

    def _exchange(self):
        interval, sizes = self.pace[0], itertools.cycle(self.pace[1])
        source, poll = random.Random(self.name), select.poll()
        poll.register(self._socket, select.POLLIN)
        due_at, shut = monotonic(), False
        while True:
            if poll.poll(max(0.0, due_at - monotonic()) * 1000) and not self._receive():
                return
            if monotonic() < due_at:
                continue
            due_at = monotonic() + interval
            if self._finishing and not shut:
                self._socket.shutdown(socket.SHUT_WR)
                shut = True
            elif not shut and self.sent - self.received < MOST_IN_FLIGHT:
                self._send(source.randbytes(next(sizes)))

    def _send(self, data):
        with contextlib.suppress(BlockingIOError):
            count = self._socket.send(data)
            self._sent_sum.update(data[:count])
            self.sent += count
            self._owed_since = self._owed_since or monotonic()

    def _receive(self):
        data = self._socket.recv(1 << 18)
        if data:
            now = monotonic()
            self._waits.append((self._owed_since or now, now))
            self._received_sum.update(data)
            self.received += len(data)
            self._owed_since = now if self.received < self.sent else None
        return bool(data)


class Traffic:
    """A bulk transfer and a heartbeat connection on each route, a (host, address) by name."""

    def __init__(self, routes, paces=(BULK, HEARTBEAT)):
        kinds = {BULK: "bulk", LIGHT_BULK: "bulk"}
        self.streams = [
            Stream(
                f"{kinds.get(pace, 'heartbeat')} {name}",
                host,
                address,
                pace,
            )
            for name, (host, address) in routes.items()
            for pace in paces
        ]

    def caught_up(self):
        """A condition: all that was sent until now has come back, and a message more."""
        marks = [stream.sent + max(stream.pace[1]) for stream in self.streams]
        return lambda: all(
            stream.received >= mark or stream.ending != "open"
            for stream, mark in zip(self.streams, marks, strict=True)
        )

    def finish(self, timeout=PATIENCE_SECONDS):
        """End each connection cleanly, and return the set of their endings."""
        for stream in self.streams:
            stream.finish()
        return self.endings(timeout)

    def endings(self, timeout=PATIENCE_SECONDS):
        deadline = monotonic() + timeout
        return {stream.wait_for_ending(max(0, deadline - monotonic())) for stream in self.streams}

    def __repr__(self):
        return repr(self.streams)
