"""Whether an address is one of this host's."""

import time

from tunnel.entrances import limits
from tunnel.exits.namespace_child import interface_addresses


class OwnHost:
    def __init__(self) -> None:
        self._addresses: frozenset[str] = frozenset()
        self._listed_at = float("-inf")

    def __contains__(self, ip: str) -> bool:
        return ip.startswith("127.") or ip == "::1" or ip in self.addresses()

    def addresses(self) -> frozenset[str]:
        if time.monotonic() - self._listed_at > limits.OWN_ADDRESSES_LIFE:
            self._listed_at = time.monotonic()
            try:
                self._addresses = frozenset(interface_addresses())
            except OSError:  # out of descriptors: too few addresses is the safe mistake
                self._addresses = frozenset()
        return self._addresses
