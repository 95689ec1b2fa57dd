"""A kubelet as the target: calls of /healthz."""

from collections.abc import Callable, Iterator

import httpx

from tunnel.bench.tally import Tally
from tunnel.bench.target import Load
from tunnel.bench.web import HttpConnection, Site, failures_as_one_line, require_success
from tunnel.errors import UsageError


class KubeletTarget:
    kind = "kubelet"

    def __init__(self, site: Site, load: Load) -> None:
        if load.bulk:
            raise UsageError("a kubelet has nothing to send in bulk; use --bulk on its node's name")
        self.name = str(site.url)
        self.bulk: Callable[[], Iterator[int]] | None = None
        self._site = site
        self.connect(Tally()).close()

    def connect(self, tally: Tally) -> HttpConnection:
        return HttpConnection(self._site, _check_health, tally)

    def close(self) -> None:
        """A health check changes nothing."""


def _check_health(client: httpx.Client) -> str:
    with failures_as_one_line():
        require_success(client.get("/healthz"))
    return "healthz"
