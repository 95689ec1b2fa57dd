"""A running etcd member, and requests to it from its own host."""

import base64
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from tunnel.demo.host import Host
from tunnel.demo.processes import PATIENCE_SECONDS

REQUEST_SECONDS = 10.0  # past etcd's own 7 s, whose error says more


class Member:
    """With `pki`, a folder of ca.crt, NAME.crt and NAME.key, requests use mutual TLS."""

    def __init__(
        self,
        host: Host,
        name: str,
        *argv: object,
        port: int = 2379,
        address: str = "127.0.0.1",
        pki: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.host = host
        self.name = name
        self.argv = list(argv)
        self.env = env
        self.pki = pki
        self.url = f"{'https' if pki else 'http'}://{address}:{port}"
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if pki:
            context.load_verify_locations(pki / "ca.crt")
            context.load_cert_chain(pki / f"{name}.crt", pki / f"{name}.key")
        self._client = httpx.Client(
            base_url=self.url, verify=context, trust_env=False, timeout=REQUEST_SECONDS
        )
        self.start()

    def start(self) -> None:
        self.process = self.host.start(*self.argv, name=f"etcd {self.name}", env=self.env)

    def get_page(self, path: str, timeout: float = REQUEST_SECONDS) -> str:
        with self.host.inside():
            return self._client.get(path, timeout=timeout).raise_for_status().text

    def call(self, method: str, **fields: object) -> dict[str, Any]:
        """One request to etcd's JSON gateway, such as `kv/put`."""
        with self.host.inside():
            response = self._client.post(f"/v3/{method}", json=fields)
        reply: dict[str, Any] = response.raise_for_status().json()
        return reply

    def put(self, key: str, value: str) -> None:
        self.call("kv/put", key=encode(key), value=encode(value))

    def get(self, key: str, *, serializable: bool = False) -> str | None:
        found = self.call("kv/range", key=encode(key), serializable=serializable).get("kvs")
        return base64.b64decode(found[0]["value"]).decode() if found else None

    def healthy(self) -> bool:
        """Whether it is part of a quorum that has a leader."""
        try:
            return '"true"' in self.get_page("/health", timeout=1.0)
        except httpx.HTTPError:
            return False

    def wait_until_healthy(self, timeout: float = PATIENCE_SECONDS) -> None:
        self.process.wait_for(self.healthy, "a quorum", timeout)


def encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
