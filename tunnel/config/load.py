"""Combines a file, variables and flags into checked settings; a later one beats an earlier."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from tunnel.config.common import CommonSettings
from tunnel.config.definition import Conflict, Definition, definitions, variable
from tunnel.config.reading import Reading, Text, read_setting
from tunnel.errors import UsageError

Settings = TypeVar("Settings", bound=CommonSettings)


def load_settings(
    kind: type[Settings],
    path: Path | None,
    environment: Mapping[str, str],
    flags: Mapping[str, Sequence[str]],
) -> Settings:
    """`flags` holds, by field name, the text of each time that its flag was given."""
    readings = _read_file(path, kind) if path else {}
    for definition in definitions(kind):
        if definition.setting.entries:
            continue
        if texts := flags.get(definition.field):
            readings[definition.field] = _read(
                definition, definition.key, texts, "--" + definition.key
            )
        elif reading := _read_variable(definition, environment):
            readings[definition.field] = reading
        elif definition.required and definition.field not in readings:
            raise _missing(definition, path)
    settings = kind(**{field: reading.value for field, reading in readings.items()})
    try:
        settings.check()
    except Conflict as conflict:
        blamed = readings[conflict.field]
        raise UsageError(
            f"{blamed.entries.get(conflict.entry or '', blamed.origin)}: {conflict}"
        ) from None
    return settings


def _read_file(path: Path, kind: type[CommonSettings]) -> dict[str, Reading]:
    # Imported here, so that a process with no file does not pay for PyYAML.
    from tunnel.config.document import read_document
    from tunnel.config.sections import read_section

    return read_section(path, read_document(path), kind)


def _read_variable(definition: Definition, environment: Mapping[str, str]) -> Reading | None:
    """An empty variable counts as unset, which is what templates make of a missing value."""
    keys = [key for key in definition.keys if environment.get(variable(key), "").strip()]
    if not keys:
        return None
    if len(keys) > 1:
        raise UsageError(f"{' and '.join(map(variable, keys))} are both set; keep one")
    name = variable(keys[0])
    texts = [environment[name]]
    if definition.setting.collect:
        texts = ",".join(part.strip() for part in texts[0].split(",")).split()
    return _read(definition, keys[0], texts, name)


def _read(definition: Definition, key: str, texts: Sequence[str], origin: str) -> Reading:
    return read_setting(definition, key, [Text(text, origin) for text in texts], origin, Path())


def _missing(definition: Definition, path: Path | None) -> UsageError:
    key = definition.key
    return UsageError(
        f"{key} is not set; give --{key} {definition.setting.metavar}, set {variable(key)}, "
        f"or add `{key}:` to {path or 'a --config file'}"
    )
