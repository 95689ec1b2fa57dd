"""A kubelet as the target: calls of /healthz."""

from collections.abc import Iterator

import httpx

from tunnel.bench.http import HttpConnection, HttpEndpoint, failures_as_one_line, require_success
from tunnel.bench.recorder import Recorder
from tunnel.bench.target import Load
from tunnel.errors import UsageError

_NO_BULK = "a kubelet has nothing to send in bulk; use --bulk on its node's name"


class KubeletTarget:
    kind = "kubelet"

    def __init__(self, endpoint: HttpEndpoint, load: Load) -> None:
        if load.bulk:
            raise UsageError(_NO_BULK)
        self.name = str(endpoint.url)
        self._endpoint = endpoint
        self.connect(Recorder()).close()

    def connect(self, recorder: Recorder) -> HttpConnection:
        return HttpConnection(self._endpoint, _check_health, recorder)

    def bulk(self) -> Iterator[int]:
        raise UsageError(_NO_BULK)

    def close(self) -> None:
        """A health check changes nothing."""


def _check_health(client: httpx.Client) -> str:
    with failures_as_one_line():
        require_success(client.get("/healthz"))
    return "healthz"
