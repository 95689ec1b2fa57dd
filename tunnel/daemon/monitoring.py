"""The HTTP server behind --metrics: /metrics, /healthz and /readyz."""

import socket
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import h11
import trio

from tunnel.address import Address
from tunnel.daemon import limits
from tunnel.daemon.metrics import CONTENT_TYPE, Snapshot
from tunnel.events import Events
from tunnel.io.tasks import Tasks


class Monitoring:
    def __init__(
        self,
        tasks: Tasks,
        events: Events,
        snapshot: Callable[[], Snapshot | None],
        not_ready: Callable[[], str | None],
    ) -> None:
        self._tasks = tasks
        self._events = events
        self._snapshot = snapshot
        self._not_ready = not_ready
        self._open: list[trio.CancelScope] = []
        self._one_at_a_time = trio.Lock()

    def accept(self, sock: socket.socket, source: Address) -> None:
        # The oldest makes room, so that idle connections cannot fail a liveness probe.
        if len(self._open) >= limits.HTTP_CONNECTIONS:
            self._open.pop(0).cancel()
        scope = trio.move_on_after(limits.HTTP_SECONDS)
        self._open.append(scope)
        self._tasks.start(self._serve, sock, source, scope)

    async def _serve(self, sock: socket.socket, source: Address, scope: trio.CancelScope) -> None:
        with (
            scope,
            suppress(OSError, trio.BrokenResourceError),
            trio.socket.from_stdlib_socket(sock) as client,
        ):
            await self._exchange(trio.SocketStream(client), source)
        if scope.cancelled_caught:
            self._refused(source, "timeout" if scope in self._open else "limit")
        if scope in self._open:
            self._open.remove(scope)

    async def _exchange(self, stream: trio.SocketStream, source: Address) -> None:
        http = h11.Connection(h11.SERVER, max_incomplete_event_size=limits.HTTP_REQUEST_BYTES)
        method, content_type = b"GET", "text/plain; charset=utf-8"
        try:
            while (request := http.next_event()) is h11.NEED_DATA:
                room = limits.HTTP_REQUEST_BYTES + 1 - len(http.trailing_data[0])
                http.receive_data(await stream.receive_some(room))
        except h11.RemoteProtocolError as error:
            status, body = HTTPStatus(error.error_status_hint), b"bad request\n"
            too_large = status is HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
            self._refused(source, "too_large" if too_large else "malformed")
        else:
            if not isinstance(request, h11.Request):
                return
            method, path = request.method, request.target.partition(b"?")[0]
            status, body = await self._answer(method, path)
            if (status, path) == (HTTPStatus.OK, b"/metrics"):
                content_type = CONTENT_TYPE
        headers = [
            ("Content-Type", content_type),
            ("Content-Length", str(len(body))),
            ("Allow", "GET, HEAD"),
            ("Connection", "close"),
        ]
        head = http.send(h11.Response(status_code=status, reason=status.phrase, headers=headers))
        await stream.send_all(head if method == b"HEAD" else head + body)

    async def _answer(self, method: bytes, path: bytes) -> tuple[HTTPStatus, bytes]:
        if method not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b"use GET\n"
        if path == b"/metrics":
            return await self._metrics()
        if path == b"/readyz" and (why := self._not_ready()):
            return HTTPStatus.SERVICE_UNAVAILABLE, f"{why}\n".encode()
        if path in (b"/healthz", b"/readyz"):
            return HTTPStatus.OK, b"ok\n"
        return HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n"

    async def _metrics(self) -> tuple[HTTPStatus, bytes]:
        try:
            async with self._one_at_a_time:
                if snapshot := self._snapshot():
                    # In a thread: with many nodes it takes longer than a heartbeat may wait.
                    return HTTPStatus.OK, await trio.to_thread.run_sync(snapshot.render)
        except Exception as error:
            self._events.fault(error)
            return HTTPStatus.INTERNAL_SERVER_ERROR, b"see the log\n"
        return HTTPStatus.SERVICE_UNAVAILABLE, b"starting\n"

    def _refused(self, source: Address, reason: str) -> None:
        self._events.info("metrics_refused", "cut off a request", source=source, reason=reason)
