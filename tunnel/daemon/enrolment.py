"""What an agent knows at its start: its relays, and the last directory that it had."""

import hashlib
import socket
from pathlib import Path
from typing import TypeVar

import msgspec
import trio
from msgspec.structs import replace

from tunnel.config.agent import AgentSettings
from tunnel.config.values import parse_name
from tunnel.errors import TunnelError, UsageError
from tunnel.events import Events
from tunnel.io.saved import SavedFile
from tunnel.protocol.directory import Directory
from tunnel.protocol.enrolment import Enrolment, KnownRelay
from tunnel.registry import token

ENROLMENT_FORMAT = 1
_REJOIN = "delete it and start with --join, where the token that this agent first used still works"

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


class _Stored(_Versioned):
    origin: str  # a hash of the token or the declaration that this grew from
    enrolment: Enrolment


class _StoredDirectory(_Versioned):
    origin: str
    directory: Directory


class EnrolmentFile:
    """`enrolment.json` and `directory.json`. They change only once a relay has accepted the agent.

    The directory is kept so that a stale relay cannot undo a revocation after a restart.
    """

    def __init__(self, settings: AgentSettings, events: Events) -> None:
        self._file = SavedFile(settings.state / "enrolment.json", events)
        self._directory_file = SavedFile(settings.state / "directory.json", events)
        given, stored = _given(settings), _read(self._file.path, _Stored, _REJOIN)
        if given and not (stored and stored.origin == _origin(given)):
            self._origin, known = _origin(given), replace(given, name=given.name or _host_name())
        elif stored:
            # What it has learnt since (more relays, a rotated key) beats a token already used.
            self._origin = stored.origin
            known = replace(stored.enrolment, rejoin=given.rejoin if given else b"")
            _check_joined(settings, known)
        elif settings.name and settings.relay:
            raise UsageError("a declared node needs relay-key; `tunnel relays` on a relay shows it")
        else:
            raise UsageError(
                f"no enrolment in {settings.state}; run `tunnel invite NAME --role ROLE` on the "
                "relay and pass its token to --join, or name the --state that this agent used"
            )
        self.initial = known if settings.relay_key else _with_relays(known, settings)
        self.directory = self._read_directory(events)

    def update(self, enrolment: Enrolment) -> None:
        without_secrets = Enrolment(enrolment.name, enrolment.relays)
        self._file.set(_Stored(ENROLMENT_FORMAT, self._origin, without_secrets))

    def update_directory(self, directory: Directory) -> None:
        if directory != self.directory:
            self.directory = directory
            self._directory_file.set(_StoredDirectory(ENROLMENT_FORMAT, self._origin, directory))

    async def keep_saved(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._file.keep_saved)
            nursery.start_soon(self._directory_file.keep_saved)

    def _read_directory(self, events: Events) -> Directory:
        """Another token may be for another registry, whose versions count for nothing here."""
        try:
            stored = _read(self._directory_file.path, _StoredDirectory, "the relays will resend it")
            if stored and stored.origin == self._origin:
                stored.directory.check()
                return stored.directory
        except TunnelError as error:
            events.warn("directory_not_read", f"starting without the last node list: {error}")
        return Directory()


def _given(settings: AgentSettings) -> Enrolment | None:
    """With a reusable token and no --name, the name is empty."""
    if settings.join:
        invite = token.decode_for_agent(settings.join, settings.name)
        relays = tuple(KnownRelay(address, invite.pin) for address in invite.relays)
        rejoin = invite.secret if invite.kind == "ephemeral" else b""
        return Enrolment(invite.name or settings.name or "", relays, invite.secret, rejoin)
    if settings.name and settings.relay_key:
        relays = tuple(KnownRelay(address, settings.relay_key) for address in settings.relay)
        return Enrolment(settings.name, relays)
    return None


def _host_name() -> str:
    try:
        return parse_name(socket.gethostname())
    except UsageError as error:
        raise UsageError(f"this host's name cannot be a node's ({error}); pass --name") from None


def _origin(given: Enrolment) -> str:
    fields = {"name": given.name, "relays": given.relays, "secret": given.secret}
    return hashlib.sha256(msgspec.json.encode(fields)).hexdigest()


def _check_joined(settings: AgentSettings, known: Enrolment) -> None:
    if not (settings.state / "key").exists():
        raise TunnelError(
            f"the key {settings.state / 'key'} is gone; restore it, or run `tunnel invite "
            f"{known.name} --role ROLE` on the relay and pass the new token to --join"
        )
    if settings.name not in (None, known.name):
        raise UsageError(
            f"this agent joined as {known.name}; drop --name, or give {settings.name} a --state "
            "directory of its own"
        )


def _with_relays(known: Enrolment, settings: AgentSettings) -> Enrolment:
    """The key is pinned, so a wrong address gets nothing from the agent."""
    listed = {relay.address for relay in known.relays}
    new = [KnownRelay(at, known.relays[0].pin) for at in settings.relay if at not in listed]
    return replace(known, relays=(*dict.fromkeys(new), *known.relays))


def _read(path: Path, kind: type[T], advice: str) -> T | None:
    try:
        text = path.read_text("utf-8-sig")
        if msgspec.json.decode(text, type=_Versioned).format > ENROLMENT_FORMAT:
            raise TunnelError(f"{path} was written by a newer tunnel; upgrade this one")
        return msgspec.json.decode(text, type=kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise TunnelError(
            f"cannot read {path} ({error.strerror}); run the agent as the user who owns it"
        ) from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TunnelError(f"{path} is damaged ({error}); {advice}") from error
