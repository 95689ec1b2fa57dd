"""Talks to an etcd through its JSON gateway, on whichever endpoint answers."""

import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import httpx
import msgspec
import trio

from tunnel.config.relay import RelaySettings
from tunnel.errors import UsageError
from tunnel.registry.limits import ETCD_PATIENCE_SECONDS, RETRY_SECONDS, WATCH_SECONDS
from tunnel.registry.store import StoreUnavailable

T = TypeVar("T")
_FAILURES = (httpx.HTTPError, OSError, trio.BrokenResourceError)
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Refusal(msgspec.Struct):
    message: str


class Gateway:
    def __init__(self, client: httpx.AsyncClient, endpoints: Sequence[str]) -> None:
        self._client = client
        self._endpoints = list(endpoints)  # the one that answered last comes first
        self._watching = trio.CancelScope()

    async def call(self, path: str, request: object, reply_type: type[T]) -> T:
        failures = []
        for endpoint in list(self._endpoints):
            try:
                reply = await self._client.post(
                    endpoint + path, content=msgspec.json.encode(request)
                )
                if reply.is_success:
                    return msgspec.json.decode(reply.content, type=reply_type)
                failures.append(f"{endpoint}: {_explain_refusal(reply)}")
            except (*_FAILURES, *_MALFORMED) as error:
                failures.append(f"{endpoint}: {_explain(error)}")
            self._endpoints.remove(endpoint)
            self._endpoints.append(endpoint)
            self._watching.cancel()  # so that the watch moves on too
        raise StoreUnavailable(
            f"cannot use the registry's store ({'; '.join(sorted(failures))}); check that its "
            "etcd runs with a quorum, and --store, --store-ca and --store-cert"
        )

    async def watch(self, key: bytes, on_event: Callable[[], None]) -> None:
        """Calls `on_event` when `key` changes, and whenever the watch is opened anew."""
        request = msgspec.json.encode({"create_request": {"key": key}})
        while True:
            with trio.move_on_after(WATCH_SECONDS) as self._watching:
                with suppress(*_FAILURES):
                    await self._stream(request, on_event)
                await trio.sleep(RETRY_SECONDS)

    async def _stream(self, request: bytes, on_event: Callable[[], None]) -> None:
        url = self._endpoints[0] + "/v3/watch"
        timeout = httpx.Timeout(ETCD_PATIENCE_SECONDS, read=None)
        async with self._client.stream("POST", url, content=request, timeout=timeout) as reply:
            reply.raise_for_status()
            async for _ in reply.aiter_raw():
                on_event()


def make_client(settings: RelaySettings) -> httpx.AsyncClient:
    # Without trust_env=False, an HTTPS_PROXY that names this relay would be asked for its store.
    return httpx.AsyncClient(verify=_tls(settings), trust_env=False, timeout=ETCD_PATIENCE_SECONDS)


def _tls(settings: RelaySettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.store_ca)
    except OSError as error:
        raise UsageError(
            f"cannot load --store-ca {settings.store_ca} ({error.strerror}); give a PEM certificate"
        ) from error
    # etcd's own clients do not ask for the extensions that Python 3.13 began to require.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    try:
        if settings.store_cert:
            context.load_cert_chain(settings.store_cert, settings.store_key, password="")
    except OSError as error:
        raise UsageError(
            f"cannot load --store-cert {settings.store_cert} with --store-key {settings.store_key} "
            f"({error.strerror}); give a PEM certificate and its unencrypted key"
        ) from error
    return context


def _explain_refusal(reply: httpx.Response) -> str:
    if reply.status_code == httpx.codes.NOT_FOUND:
        return "no JSON gateway there; give etcd's client URL, and set its enable-grpc-gateway"
    try:
        return msgspec.json.decode(reply.content, type=_Refusal).message[:200]
    except _MALFORMED:
        return f"HTTP {reply.status_code} {' '.join(reply.text[:200].split())}"


def _explain(error: BaseException) -> str:
    if isinstance(error, httpx.TimeoutException):
        return f"no answer in {ETCD_PATIENCE_SECONDS:.0f} s"
    if isinstance(error, _MALFORMED):
        return "the answer is not etcd's"
    while True:  # the innermost error has the reason
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif isinstance(error, ssl.SSLError) or not (inner := error.__cause__ or error.__context__):
            return str(error) or type(error).__name__
        else:
            error = inner
