"""Which relays an agent belongs to: from its token, its settings, or what it stored."""

import hashlib
import math
from pathlib import Path

import msgspec
import trio

from tunnel.config.agent import AgentSettings
from tunnel.daemon.limits import SAVE_RETRY_SECONDS
from tunnel.errors import TunnelError, UsageError
from tunnel.events import Events
from tunnel.files import write_private
from tunnel.protocol.enrolment import Enrolment, KnownRelay
from tunnel.registry import token

ENROLMENT_FORMAT = 1


class _Versioned(msgspec.Struct):
    format: int


class _Stored(_Versioned):
    origin: str  # a hash of the token or the declaration that this grew from
    enrolment: Enrolment


class EnrolmentFile:
    """`enrolment.json`. It changes only once a relay has accepted the agent."""

    def __init__(self, settings: AgentSettings, events: Events) -> None:
        self._path = settings.state / "enrolment.json"
        self._events = events
        self._changed = trio.Event()
        self._unsaved: Enrolment | None = None
        given, stored = _given(settings), _read(self._path)
        if given and not (stored and stored.origin == _origin(given)):
            self._origin, self.initial = _origin(given), given
        elif stored:
            # What it has learnt since (more relays, a rotated key) beats a token already used.
            self._origin, self.initial = stored.origin, stored.enrolment
            if not (settings.state / "key").exists():
                raise TunnelError(
                    f"the key {settings.state / 'key'} is gone; restore it, or run `tunnel invite "
                    f"{self.initial.name}` on the relay and pass the new token to --join"
                )
        else:
            raise UsageError(
                f"no enrolment in {settings.state}; run `tunnel invite NAME --role ROLE` on the "
                "relay and pass its token to --join, or name the --state that this agent used"
            )

    def update(self, enrolment: Enrolment) -> None:
        self._unsaved = enrolment
        self._changed.set()

    async def keep_saved(self) -> None:
        try:
            while True:
                with trio.move_on_after(SAVE_RETRY_SECONDS if self._unsaved else math.inf):
                    await self._changed.wait()
                self._changed = trio.Event()
                await self.save()
        finally:
            with trio.CancelScope(shield=True):
                await self.save()

    async def save(self) -> None:
        if (enrolment := self._unsaved) is None:
            return
        content = msgspec.json.encode(_Stored(ENROLMENT_FORMAT, self._origin, enrolment))
        try:
            await trio.to_thread.run_sync(write_private, self._path, content + b"\n")
        except TunnelError as error:
            self._events.warn("enrolment_not_saved", str(error))
        else:
            if self._unsaved is enrolment:
                self._unsaved = None


def _given(settings: AgentSettings) -> Enrolment | None:
    if settings.join:
        invite = token.decode(settings.join)
        relays = tuple(KnownRelay(address, invite.pin) for address in invite.relays)
        return Enrolment(invite.name, relays, invite.secret)
    if settings.name and settings.relay_key:
        relays = tuple(KnownRelay(address, settings.relay_key) for address in settings.relay)
        return Enrolment(settings.name, relays)
    return None


def _origin(given: Enrolment) -> str:
    return hashlib.sha256(msgspec.json.encode(given)).hexdigest()


def _read(path: Path) -> _Stored | None:
    try:
        text = path.read_text("utf-8-sig")
        if msgspec.json.decode(text, type=_Versioned).format > ENROLMENT_FORMAT:
            raise TunnelError(f"{path} was written by a newer tunnel; upgrade this one")
        return msgspec.json.decode(text, type=_Stored)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise TunnelError(
            f"cannot read {path} ({error.strerror}); run the agent as the user who owns it"
        ) from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TunnelError(
            f"{path} is damaged ({error}); delete it and start with --join, "
            "where the token that this agent first used still works"
        ) from error
