"""The corporate proxy that `HTTPS_PROXY` names: whether to use it, and what to say to it."""

import base64
import ipaddress
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from tunnel.address import Address, as_ip
from tunnel.errors import UsageError


@dataclass(frozen=True)
class Proxy:
    address: Address
    credentials: str = field(repr=False)
    exceptions: str  # NO_PROXY

    @classmethod
    def from_environment(cls, own: Sequence[Address]) -> "Proxy | None":
        """`own` are this process's CONNECT entrances; a node's whole environment may name one."""
        url = _variable("https_proxy")
        if not url:
            return None
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            address = Address(parts.hostname or "", parts.port or 80)
            if parts.scheme != "http" or not address.host:
                raise ValueError
        except ValueError:
            # The value is not shown, since it may hold a password.
            raise UsageError(
                "cannot use HTTPS_PROXY; write it as http://[USER:PASSWORD@]HOST:PORT"
            ) from None
        if _is_this_host(address.host) and any(address.port == each.port for each in own):
            return None
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        return cls(address, f"{user}:{password}" if user else "", _variable("no_proxy"))

    def is_used_for(self, target: Address) -> bool:
        from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

        if proxy_bypass_environment(str(target), {"no": self.exceptions}):
            return False
        ip = as_ip(target.host)
        for entry in self.exceptions.split(","):
            try:
                if ip and ip in ipaddress.ip_network(entry.strip(), strict=False):
                    return False
            except ValueError:
                continue
        return True


class ConnectRequest:
    def __init__(self, proxy: Proxy, target: Address) -> None:
        import h11

        self._proxy = proxy
        self._http = h11.Connection(h11.CLIENT)
        headers = [("Host", str(target))]
        if proxy.credentials:
            encoded = base64.b64encode(proxy.credentials.encode()).decode()
            headers.append(("Proxy-Authorization", f"Basic {encoded}"))
        request = h11.Request(method="CONNECT", target=str(target), headers=headers)
        self.head = self._http.send(request) + self._http.send(h11.EndOfMessage())

    def is_granted(self, data: bytes) -> bool:
        """False until the whole answer is in. Raises ConnectionError if it is a refusal."""
        import h11

        who = f"the proxy {self._proxy.address}"
        try:
            self._http.receive_data(data)
            while isinstance(answer := self._http.next_event(), h11.InformationalResponse):
                pass
        except h11.RemoteProtocolError as error:
            raise ConnectionError(f"{who} gave no HTTP answer; check HTTPS_PROXY") from error
        if not isinstance(answer, h11.Response):
            return False
        if answer.status_code == 407:
            raise ConnectionError(f"{who} answered 407; check the password in HTTPS_PROXY")
        if answer.status_code >= 300:
            raise ConnectionError(
                f"{who} answered {answer.status_code}; it may allow CONNECT only to port 443"
            )
        return True


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.upper(), "")).strip()


def _is_this_host(host: str) -> bool:
    ip = as_ip(host)
    return (ip.is_loopback or ip.is_unspecified) if ip else host.rstrip(".") == "localhost"
