"""Parsers for where to listen, whom to dial and whom to admit; each raises only UsageError."""

import ipaddress
import os
from collections.abc import Sequence

from msgspec import Struct

from tunnel.address import (
    ALL_ADDRESSES,
    WILDCARDS,
    Address,
    UnixAddress,
    as_ip,
    is_loopback,
    parse_address,
    parse_host,
    parse_port,
)
from tunnel.config.limits import MAX_SOCKET_PATH_BYTES
from tunnel.config.values import parse_path
from tunnel.errors import UsageError

LINK_PORT = 4433

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class Allow(Struct, frozen=True):
    networks: tuple[Network, ...] = ()
    members: bool = False  # a member's address may reach even a service that lets anyone in

    def words(self) -> tuple[str, ...]:
        return (*map(str, self.networks), *["members"] * self.members)


def parse_ip(text: str) -> str:
    ip = as_ip(parse_host(text))
    if ip is None or ip.is_unspecified or ip.is_multicast:
        raise UsageError(f"{text!r} is not the IP address of one host")
    return str(ip)


def parse_port_range(text: str) -> range:
    low, dash, high = text.partition("-")
    if not dash:
        raise UsageError(f"{text!r} is not a range of ports; write LOW-HIGH, as in 20000-29999")
    ports = range(parse_port(low), parse_port(high) + 1)
    if not ports:
        raise UsageError(f"the range {text!r} runs backwards; write the lower port first")
    return ports


def parse_listener(text: str) -> Address:
    """HOST:PORT, or :PORT for all addresses."""
    text = text.strip()
    if text.startswith(":") and text.count(":") == 1:
        return Address(ALL_ADDRESSES, parse_port(text[1:]))
    return parse_address(text)


def parse_link_address(text: str, port: int = LINK_PORT) -> Address:
    """Like a listener, but the port may be left out."""
    text = text.strip()
    if text.isdigit():
        raise UsageError(f"{text!r} is only a port; write :{text} or HOST:{text}")
    if "://" in text:
        raise UsageError(f"{text!r}: write HOST or HOST:PORT, not a URL")
    if ":" not in text or text.endswith("]") or as_ip(text):
        return Address(parse_host(text), port)
    return parse_listener(text)


def parse_relay(text: str, port: int = LINK_PORT) -> Address:
    address = parse_link_address(text, port)
    if address.host in WILDCARDS:
        raise UsageError(f"nobody can dial {text!r}; give the relay's public IP address or name")
    return address


def parse_public(text: str) -> str:
    """HOST or HOST:PORT, in the one spelling that compares equal."""
    address = parse_relay(text, port=0)
    return str(address) if address.port else address.host


def parse_socket(text: str) -> Address | UnixAddress:
    scheme, _, path = text.strip().partition(":")
    if scheme.lower() == "unix":
        return UnixAddress(str(parse_path(path.removeprefix("//"))))
    return parse_address(text)


def parse_proxy(text: str) -> Address | UnixAddress:
    address = parse_socket(text)
    if isinstance(address, Address) and not is_loopback(address.host):
        raise UsageError(
            f"other hosts could use a proxy on {address}; use 127.0.0.1:{address.port} or unix:PATH"
        )
    return address


def check_socket_path(address: UnixAddress) -> None:
    if len(os.fsencode(address.path)) > MAX_SOCKET_PATH_BYTES:
        raise UsageError(
            f"{address} is longer than the {MAX_SOCKET_PATH_BYTES} bytes that the kernel allows; "
            "choose a shorter path"
        )


def parse_store_url(text: str) -> str:
    scheme, _, rest = text.strip().partition("://")
    if "@" in text:
        raise UsageError("a store URL takes no password; use store-cert and store-key")
    if scheme.lower() not in ("http", "https"):
        raise UsageError(f"{text!r} is not an etcd client URL; write https://HOST:PORT")
    address = parse_address(rest.removesuffix("/"))
    if scheme.lower() == "http" and not is_loopback(address.host):
        raise UsageError(
            f"{text!r} would let anyone on the way admit nodes; use https://, "
            "since http:// is only for loopback"
        )
    return f"{scheme.lower()}://{address}"


def parse_source(text: str) -> Network | None:
    """A network to admit, or None for `members`."""
    if text.strip().lower() == "members":
        return None
    try:
        interface = ipaddress.ip_interface(text.strip())
    except ValueError:
        raise UsageError(f"{text!r} is not an IP address, a CIDR range or `members`") from None
    if interface.ip != interface.network.network_address:
        raise UsageError(
            f"{text!r} is ambiguous; write {interface.network} for the network "
            f"or {interface.ip} for the one host"
        )
    return interface.network


def collect_sources(sources: Sequence[Network | None]) -> Allow:
    return Allow(tuple(network for network in sources if network is not None), None in sources)
