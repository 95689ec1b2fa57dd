"""A file that follows a value in memory, without holding up whoever changes the value."""

from pathlib import Path

import msgspec
import trio

from tunnel.errors import TunnelError
from tunnel.events import Events
from tunnel.files import write_private
from tunnel.rate import RateLimiter

# A few changes are on disk at once. After those, etcd's disk gets one sync in this many seconds.
_BURST = 5
_PACE_SECONDS = 5.0


class SavedFile:
    def __init__(self, path: Path, events: Events) -> None:
        self.path = path
        self._events = events
        self._unsaved: object = None
        self._changed = trio.Event()
        self._writes = RateLimiter(1 / _PACE_SECONDS, _BURST)

    def set(self, value: object) -> None:
        self._unsaved = value
        self._changed.set()

    async def keep_saved(self) -> None:
        """Also tries again after a full disk, and once more when it is cancelled."""
        try:
            while True:
                if self._unsaved is None:
                    self._changed = trio.Event()
                    await self._changed.wait()
                await trio.sleep(self._writes.delay(trio.current_time()))
                self._writes.spend(trio.current_time())
                await self._save()
        finally:
            with trio.CancelScope(shield=True):
                await self._save()

    async def _save(self) -> None:
        if (value := self._unsaved) is None:
            return
        content = msgspec.json.encode(value) + b"\n"
        try:
            await trio.to_thread.run_sync(write_private, self.path, content)
        except TunnelError as error:
            self._events.warn(f"{self.path.stem}_not_saved", str(error))
        else:
            if self._unsaved is value:
                self._unsaved = None
