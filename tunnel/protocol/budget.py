"""The memory that windows may grow into, shared among flows."""

from tunnel.limits import FIRST_WINDOW, MAX_WINDOW


class Budget:
    __slots__ = ("_parent", "left")

    def __init__(self, size: int, parent: "Budget | None" = None) -> None:
        self.left = size
        self._parent = parent

    def resize(self, window: int, wish: int) -> int:
        """The size that `window` gets. Every flow has its first window for nothing."""
        change = min(max(wish, FIRST_WINDOW), MAX_WINDOW) - window
        parent = self._parent
        left = min(self.left, parent.left) if parent else self.left
        # No window takes more than a quarter of what is left, so latecomers get their part.
        change = min(change, max(0, (left - 3 * (window - FIRST_WINDOW)) // 4))
        self.left -= change
        if parent:
            parent.left -= change
        return window + change
