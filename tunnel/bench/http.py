"""HTTP requests to the target's URL, with every failure as one line."""

import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from tunnel.address import is_loopback
from tunnel.bench.recorder import Recorder
from tunnel.bench.target import HttpCredentials
from tunnel.errors import TunnelError, UsageError

_QUOTED_BODY = 120  # characters of an error's body: enough for etcd's and the kubelet's messages


class HttpEndpoint:
    """Where the requests go, and as whom."""

    def __init__(self, text: str, credentials: HttpCredentials, timeout: float) -> None:
        self.url = _parse_url(text)
        self._timeout = timeout
        self._tls = _tls_context(credentials)
        self._headers = _authorisation(credentials.token_file, self.url)

    def client(self) -> httpx.Client:
        """A client that holds one connection."""
        try:
            return httpx.Client(
                base_url=self.url.copy_with(path="/"),
                headers=self._headers,
                verify=self._tls,
                timeout=self._timeout,
                limits=httpx.Limits(keepalive_expiry=None),
                trust_env=not is_loopback(self.url.host),  # like etcd, for HTTPS_PROXY
            )
        except (ValueError, ImportError, httpx.InvalidURL) as error:
            raise UsageError("the proxy variables must hold a URL like http://HOST:PORT") from error


class HttpConnection:
    """Makes one request at a time. `exchange` makes it, and names the operation that it was."""

    def __init__(
        self, endpoint: HttpEndpoint, exchange: Callable[[httpx.Client], str], recorder: Recorder
    ) -> None:
        self._client = endpoint.client()
        self._exchange = exchange
        self._recorder = recorder
        try:
            exchange(self._client)
        except TunnelError as error:
            self.close()
            raise unreachable(endpoint, error) from error

    def request(self, due: float) -> None:
        try:
            self._recorder.answered(self._exchange(self._client), due)
        except TunnelError as error:
            self._recorder.failed(str(error))

    def close(self) -> None:
        self._client.close()


@contextmanager
def failures_as_one_line() -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException as error:
        raise TunnelError("timed out") from error
    except (httpx.HTTPError, OSError) as error:
        raise TunnelError(str(error) or type(error).__name__) from error


def require_success(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    raise TunnelError(f"HTTP {response.status_code} {response.text[:_QUOTED_BODY]}".strip())


def unreachable(endpoint: HttpEndpoint, error: TunnelError) -> TunnelError:
    return TunnelError(
        f"cannot use {endpoint.url} ({error}); check the URL, and --cacert, --cert and --key"
    )


def _parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL as error:
        raise UsageError(f"the target is not a URL ({error}); write https://HOST:PORT") from error
    if url.userinfo:
        raise UsageError("a password in the URL is not supported; use --cert or --token-file")
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 65536:
        raise UsageError(f"{text!r} is not an etcd or kubelet URL; write https://HOST:PORT")
    if url.path not in ("/", "/healthz") or url.query:
        raise UsageError(f"{text!r} has a path; leave it out, or use /healthz for a kubelet")
    return url


def _tls_context(credentials: HttpCredentials) -> ssl.SSLContext:
    if credentials.key and not credentials.cert:
        raise UsageError("--key needs --cert")
    try:
        context = ssl.create_default_context(cafile=credentials.cacert)
    except OSError as error:
        raise UsageError(f"--cacert {credentials.cacert} holds no PEM certificate") from error
    if credentials.cert:
        try:
            context.load_cert_chain(credentials.cert, credentials.key, password="")
        except OSError as error:
            raise UsageError(
                f"--cert {credentials.cert} and --key must be a PEM certificate "
                "and its unencrypted key"
            ) from error
    if credentials.insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _authorisation(token_file: Path | None, url: httpx.URL) -> dict[str, str]:
    if token_file is None:
        return {}
    if url.scheme != "https":
        raise UsageError("--token-file needs an https URL, or the token would travel in the clear")
    token = token_file.read_text("utf-8-sig", errors="replace").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise UsageError(f"--token-file {token_file} must hold one token on one line")
    return {"Authorization": f"Bearer {token}"}
