"""The settings that a relay and an agent share."""

import os
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Annotated

from msgspec import Struct

from tunnel.address import Address, UnixAddress, overlap
from tunnel.config.definition import Conflict, Setting
from tunnel.config.endpoints import parse_listener, parse_proxy
from tunnel.config.values import one_of, parse_duration, parse_path


def default_state(kind: str) -> Path:
    """The state directory of a `relay` or an `agent` that is given none."""
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(base, "tunnel", kind)


def state_setting(kind: str) -> Setting:
    return Setting(
        "DIR",
        parse_path,
        "Holds the key, the stored state and the admin socket.",
        f"~/.local/state/tunnel/{kind}",
    )


class Listener(Struct, frozen=True):
    field: str
    address: Address | UnixAddress


class CommonSettings(Struct, frozen=True, kw_only=True):
    proxy: Annotated[
        tuple[Address | UnixAddress, ...],
        Setting(
            "ADDRESS",
            parse_proxy,
            "Serve HTTP CONNECT on a loopback HOST:PORT or on unix:PATH.",
            collect=tuple,
        ),
    ] = ()
    metrics: Annotated[
        Address | None,
        Setting("HOST:PORT", parse_listener, "Serve /metrics, /healthz and /readyz here."),
    ] = None
    resume_window: Annotated[
        float,
        Setting(
            "DURATION",
            parse_duration,
            "How long flows wait for a lost peer before they are reset.",
            "30s",
        ),
    ] = 30.0
    log_format: Annotated[
        str, Setting("text|json", one_of("text", "json"), "The form of a log line.", "text")
    ] = "text"
    log_level: Annotated[
        str,
        Setting(
            "debug|info|warning|error",
            one_of("debug", "info", "warning", "error"),
            "The least severe event to log.",
            "info",
        ),
    ] = "info"

    def listeners(self) -> Iterator[Listener]:
        """Every address that these settings ask the process to listen on."""
        yield from (Listener("proxy", address) for address in self.proxy)
        if self.metrics:
            yield Listener("metrics", self.metrics)

    @property
    def tcp_addresses(self) -> frozenset[Address]:
        addresses = (listener.address for listener in self.listeners())
        return frozenset(address for address in addresses if isinstance(address, Address))

    def check(self) -> None:
        """Raise Conflict unless the settings fit together."""
        for one, other in combinations(self.listeners(), 2):
            if overlap(one.address, other.address):
                raise Conflict(
                    one.field,
                    f"{one.address} clashes with {other.field} {other.address}; "
                    "give each an address of its own",
                )
