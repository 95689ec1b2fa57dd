"""Turns one setting's text into its value, and says where the text stood if it is wrong."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from tunnel.address import UnixAddress
from tunnel.config.definition import Definition
from tunnel.config.endpoints import check_socket_path
from tunnel.config.values import PathText, without_tokens
from tunnel.errors import UsageError


class Text(Struct, frozen=True):
    text: str
    origin: str  # `--listen`, `TUNNEL_LISTEN` or `relay.yaml:3: listen`


class Reading(Struct, frozen=True):
    value: Any
    origin: str
    entries: dict[str, str] = {}  # the origin of each named section


@contextmanager
def blamed_on(origin: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(without_tokens(f"{origin}: {error}")) from None


def read_setting(
    definition: Definition, key: str, texts: Sequence[Text], origin: str, base: Path
) -> Reading:
    """`key` is the spelling that was used. Relative paths start at `base`."""
    setting = definition.setting
    items = []
    for given in texts:
        is_list = setting.collect and not setting.pairs
        with blamed_on(given.origin):
            for part in given.text.split(",") if is_list else [given.text]:
                items.append(_anchored(setting.parse(part), base))
    if setting.collect:
        with blamed_on(origin):
            return Reading(setting.collect(items), origin)
    return Reading(items[-1] if key == definition.key else not items[-1], origin)


def _anchored(value: Any, base: Path) -> Any:
    match value:
        case Path():
            return (base / value).absolute()
        case PathText():
            return str((base / value).absolute())
        case UnixAddress(path):
            address = UnixAddress(str((base / path).absolute()))
            check_socket_path(address)
            return address
        case tuple():
            return tuple(_anchored(item, base) for item in value)
        case Struct():
            return type(value)(*_anchored(structs.astuple(value), base))
    return value
