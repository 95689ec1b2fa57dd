"""The IP addresses of this host."""

import socket
import time
from collections.abc import Collection
from ipaddress import IPv4Network, IPv6Network, ip_address
from math import inf

import psutil

from tunnel.address import is_loopback

LOOPBACK = ("127.0.0.1", "::1")
# Ours, and those that CNI plugins and container runtimes make. A packet sent to such an address
# stays on its sender's host, or comes through a tunnel.
OVERLAY_DEVICES = (
    "tunnel0",
    "cni",
    "flannel",
    "cali",
    "tunl",
    "vxlan",
    "cilium",
    "kube-",
    "docker",
)
_LIST_LIFE = 1.0  # a flood of connections must not list the interfaces for each


def own_addresses(
    *, without_devices: tuple[str, ...] = (), without: Collection[IPv4Network | IPv6Network] = ()
) -> list[str]:
    """Those of the caller's network namespace, but for link-local IPv6 ones.

    `without_devices` holds prefixes of names. The list is empty when the kernel cannot be asked:
    out of descriptors, or in a sandbox without netlink. Too few addresses is the safe mistake.
    """
    try:
        devices = psutil.net_if_addrs()
    except OSError:
        return []
    return [
        entry.address
        for device, entries in devices.items()
        if not device.startswith(without_devices)
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        if not any(ip_address(entry.address) in network for network in without)
    ]


class OwnHost:
    """`own_addresses`, cheap enough to ask for each connection."""

    def __init__(self) -> None:
        self._addresses: frozenset[str] = frozenset()
        self._listed_at = -inf

    def __contains__(self, ip: str) -> bool:
        return is_loopback(ip) or ip in self.addresses()

    def addresses(self) -> frozenset[str]:
        if time.monotonic() - self._listed_at > _LIST_LIFE:
            self._listed_at = time.monotonic()
            self._addresses = frozenset(own_addresses())
        return self._addresses
