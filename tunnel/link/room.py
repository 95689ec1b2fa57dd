"""Connections that have yet to finish something, and which of them gives way when it is full."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Room(Generic[T]):
    """The source with the most loses its oldest, so idlers lock nobody else out."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.sources: dict[T, str] = {}
        self._by_source: dict[str, dict[T, None]] = {}

    def enter(self, connection: T, source: str) -> None:
        self.sources[connection] = source
        self._by_source.setdefault(source, {})[connection] = None

    def leave(self, connection: T) -> None:
        source = self.sources.pop(connection)
        del self._by_source[source][connection]
        if not self._by_source[source]:
            del self._by_source[source]

    def must_give_way(self) -> T | None:
        """The one that has to leave before another may enter."""
        if len(self.sources) < self.size:
            return None
        busiest = max(self._by_source.values(), key=len)
        return next(iter(busiest))
