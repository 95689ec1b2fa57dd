"""The one definition of a setting, which yields its flag, YAML key, variable and help."""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

from msgspec import Struct, structs

from tunnel.errors import UsageError


class Setting(Struct, frozen=True):
    """Annotates a field of a settings Struct. The field gives the name, type and default."""

    metavar: str  # empty for a switch
    parse: Callable[..., Any]
    help: str
    default: str = ""  # the field's default, as a user would write or understand it
    collect: Callable[[Sequence[Any]], Any] | None = None  # makes it repeatable: items -> value
    pairs: bool = False  # an item is LEFT=RIGHT, which YAML may write as a mapping
    entries: type[Struct] | None = None  # YAML only: named sections, each parse(name, section)


class Definition(Struct, frozen=True):
    field: str
    setting: Setting
    required: bool

    @property
    def key(self) -> str:
        return self.field.replace("_", "-")

    @property
    def is_switch(self) -> bool:
        return not self.setting.metavar

    @property
    def keys(self) -> tuple[str, ...]:
        """Its spellings. A switch is turned off by `--no-NAME`, so that is a key too."""
        return (self.key, f"no-{self.key}") if self.is_switch else (self.key,)


class Conflict(UsageError):
    """Values that parse but do not fit together. The loader adds where `field` was set."""

    def __init__(self, field: str, message: str, *, entry: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.entry = entry


def definitions(section: type[Struct]) -> list[Definition]:
    hints = get_type_hints(section, include_extras=True)
    return [
        Definition(field.name, hints[field.name].__metadata__[0], field.required)
        for field in structs.fields(section)
    ]


def variable(key: str) -> str:
    return "TUNNEL_" + key.upper().replace("-", "_")
