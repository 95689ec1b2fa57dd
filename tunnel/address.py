"""Where something listens: a host and a port, or a socket file."""

import ipaddress
import re
from functools import lru_cache

from msgspec import Struct

from tunnel.errors import UsageError

ALL_ADDRESSES = "::"
WILDCARDS = (ALL_ADDRESSES, "0.0.0.0")

_HOST_NAME = re.compile(r"(?=.{1,253}\Z)([a-z0-9_-]{1,63}\.)*(?!\d+\.?\Z)[a-z0-9_-]{1,63}\.?")
_PORT = re.compile(r"[0-9]{1,5}")


class Address(Struct, frozen=True, order=True, array_like=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class UnixAddress(Struct, frozen=True):
    path: str

    def __str__(self) -> str:
        return f"unix:{self.path}"


def parse_host(text: str) -> str:
    """An IP address or a host name, in the one spelling that compares equal."""
    host = text.strip().lower().removeprefix("[").removesuffix("]")
    if _HOST_NAME.fullmatch(host):
        return host.removesuffix(".")
    if (ip := as_ip(host)) and "%" not in host:
        return str(ip)
    raise UsageError(f"{text!r} is not an IP address or a host name")


def parse_port(text: str) -> int:
    digits = text.strip()
    if not _PORT.fullmatch(digits) or not 1 <= int(digits) <= 65535:
        raise UsageError(f"{text!r} is not a port; use a number from 1 to 65535")
    return int(digits)


def parse_address(text: str) -> Address:
    host, colon, port = text.strip().rpartition(":")
    if not colon or not host or (":" in host and not host.endswith("]")):
        raise UsageError(f"{text!r} is not an address; write HOST:PORT or [IPV6]:PORT")
    return Address(parse_host(host), parse_port(port))


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """`host` as an IP address, or None for a name. A mapped IPv4 address counts as IPv4."""
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


@lru_cache  # it is asked about the source of each new connection
def is_loopback(host: str) -> bool:
    ip = as_ip(host)
    return ip.is_loopback if ip else host == "localhost"


def covers(listener: str, host: str) -> bool:
    """Whether a socket that is bound to `listener` gets the connections to `host`."""
    if listener == "localhost":  # a name is bound for IPv4 alone
        return host in (listener, "127.0.0.1")
    return listener in (host, ALL_ADDRESSES) or (listener == "0.0.0.0" and ":" not in host)


def overlap(one: Address | UnixAddress, other: Address | UnixAddress) -> bool:
    """Whether two listeners cannot both be bound."""
    if isinstance(one, UnixAddress) or isinstance(other, UnixAddress):
        return one == other
    return one.port == other.port and (covers(one.host, other.host) or covers(other.host, one.host))


def as_dialled(ip: str) -> str:
    """Where a connection to `ip` goes: the kernel reads a wildcard as loopback."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(ip, ip)


def of_socket(name: tuple[str, int] | tuple[str, int, int, int]) -> Address:
    """What `getpeername` and its kin return, without a dual-stack socket's IPv4 prefix."""
    host = name[0]
    return Address(host.removeprefix("::ffff:") if "." in host else host, name[1])
