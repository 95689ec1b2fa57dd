"""What the load generator asks of the thing it measures."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from tunnel.bench.tally import Tally


class Load(Struct, frozen=True):
    rate: float  # requests a second, over all connections
    duration: float
    connections: int
    size: int
    timeout: float
    bulk: bool

    @property
    def requests(self) -> int:
        return max(1, round(self.rate * self.duration))


class Credentials(Struct, frozen=True):
    cacert: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    token_file: Path | None = None
    insecure: bool = False


class Connection(Protocol):
    def request(self, due: float) -> None:
        """Make one request. Its outcome reaches the tally exactly once, now or later."""

    def close(self) -> None:
        """Return once every outcome has reached the tally."""


class BenchTarget(Protocol):
    """Its methods raise TunnelError when the target cannot be reached."""

    name: str
    kind: str
    # Runs one snapshot-like transfer, and yields the size of each piece that arrived.
    bulk: Callable[[], Iterator[int]] | None

    def connect(self, tally: Tally) -> Connection:
        """A connection that has already answered once, so that no handshake is timed."""

    def close(self) -> None:
        """Remove whatever the requests left behind."""
