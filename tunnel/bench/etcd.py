"""An etcd as the target: puts and linearizable reads in turn, through its JSON gateway."""

import itertools
import math
import os
import secrets
from collections.abc import Iterator

import httpx
import msgspec

from tunnel.bench.http import (
    HttpConnection,
    HttpEndpoint,
    failures_as_one_line,
    require_success,
    unreachable,
)
from tunnel.bench.limits import ETCD_PUT_OVERHEAD, MAX_ETCD_HISTORY
from tunnel.bench.recorder import Recorder
from tunnel.bench.target import Load
from tunnel.errors import TunnelError, UsageError

KEY_PREFIX = "/tunnel-bench/"
_LEASE_MARGIN = 60  # seconds
_MAX_LEASE_ID = 2**63 - 1


def is_etcd(endpoint: HttpEndpoint) -> bool:
    try:
        with endpoint.client() as client, failures_as_one_line():
            return b"etcdserver" in client.get("/version").content
    except UsageError:
        raise
    except TunnelError as error:
        raise unreachable(endpoint, error) from error


class EtcdTarget:
    """Every key hangs on one lease. So the keys go even if this process is killed, and a put
    that is still on its way at the end cannot bring one back."""

    kind = "etcd"

    def __init__(self, endpoint: HttpEndpoint, load: Load) -> None:
        history = load.requests // 2 * (load.size + ETCD_PUT_OVERHEAD)
        if history > MAX_ETCD_HISTORY:
            raise UsageError(
                f"this would add {history >> 20} MiB to etcd's history, and the limit is "
                f"{MAX_ETCD_HISTORY >> 20} MiB; lower --rate, --duration or --size"
            )
        self.name = str(endpoint.url)
        self._endpoint = endpoint
        self._value = os.urandom(load.size)
        self._lease = secrets.randbelow(_MAX_LEASE_ID) + 1
        self._prefix = f"{KEY_PREFIX}{self._lease:x}/"
        self._connection_numbers = itertools.count()
        # Twice the run, because a second target waits for the first.
        self._lifetime = math.ceil(2 * (load.duration + load.timeout)) + _LEASE_MARGIN
        try:
            with endpoint.client() as client:
                _call(client, "lease/grant", ID=str(self._lease), TTL=self._lifetime)
        except TunnelError as error:
            raise unreachable(endpoint, error) from error

    def connect(self, recorder: Recorder) -> HttpConnection:
        number = next(self._connection_numbers)
        key = f"{self._prefix}{number}".encode()
        turns = itertools.count(number)

        def exchange(client: httpx.Client) -> str:
            if next(turns) % 2:
                _call(client, "kv/range", key=key)
                return "read"
            _call(client, "kv/put", key=key, value=self._value, lease=str(self._lease))
            return "put"

        return HttpConnection(self._endpoint, exchange, recorder)

    def close(self) -> None:
        try:
            with self._endpoint.client() as client:
                _call(client, "kv/lease/revoke", ID=str(self._lease))
        except TunnelError as error:
            raise TunnelError(
                f"cannot remove the keys under {self._prefix} ({error}); "
                f"they expire by themselves within {self._lifetime} s"
            ) from error

    def bulk(self) -> Iterator[int]:
        with (
            self._endpoint.client() as client,
            failures_as_one_line(),
            client.stream("POST", "/v3/maintenance/snapshot", content=b"{}") as response,
        ):
            yield from map(len, require_success(response).iter_raw())


def _call(client: httpx.Client, method: str, **fields: bytes | str | int) -> None:
    # msgspec writes bytes as base64, which is what the gateway wants.
    with failures_as_one_line():
        require_success(client.post(f"/v3/{method}", content=msgspec.json.encode(fields)))
