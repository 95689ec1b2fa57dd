"""Matches the keys of a YAML mapping to the definitions of a section."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml
from msgspec import Struct

from tunnel.config.definition import Definition, definitions
from tunnel.config.document import is_empty, place
from tunnel.config.reading import Reading, Text, blamed_on, read_setting
from tunnel.config.values import near_miss
from tunnel.errors import UsageError


class Pair(Struct, frozen=True):
    name: str  # stripped, and in lower case
    place: str
    value: yaml.Node

    @property
    def key(self) -> str:
        return self.name.replace("_", "-")


def read_section(
    path: Path, node: yaml.Node | None, section: type[Struct], prefix: str = ""
) -> dict[str, Reading]:
    known = {key: definition for definition in definitions(section) for key in definition.keys}
    readings: dict[str, Reading] = {}
    for pair in pairs_of(path, node, prefix):
        if pair.key not in known:
            raise _unknown_key(pair, prefix, known)
        definition = known[pair.key]
        name = prefix + pair.key
        origin = f"{pair.place}: {name}"
        if earlier := readings.get(definition.field):
            raise UsageError(f"{origin}: already set at {earlier.origin}; keep one")
        if definition.setting.entries:
            readings[definition.field] = _read_entries(path, pair, definition)
        else:
            texts = list(_texts(path, pair.value, definition, name, origin))
            reading = read_setting(definition, pair.key, texts, origin, path.parent)
            readings[definition.field] = reading
    return readings


def pairs_of(path: Path, node: yaml.Node | None, prefix: str = "") -> Iterator[Pair]:
    if node is None or is_empty(node):
        return
    if not isinstance(node, yaml.MappingNode):
        within = f" {prefix.removesuffix('.')}:" if prefix else ""
        raise UsageError(
            f"{place(path, node)}:{within} expected `key: value` lines, a space after each colon"
        )
    seen: dict[str, int] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{place(path, key)}: a key must be text; put it in quotes")
        pair = Pair(key.value.strip().lower(), place(path, key), value)
        if pair.name in seen:
            raise UsageError(
                f"{pair.place}: {prefix}{pair.name}: duplicate key, first on line "
                f"{seen[pair.name]}; keep one"
            )
        seen[pair.name] = key.start_mark.line + 1
        yield pair


def _unknown_key(pair: Pair, prefix: str, known: dict[str, Definition]) -> UsageError:
    # Only the first word: with a colon or space missing, the "key" holds the value too.
    word = re.split(r"[\s:=]", pair.key)[0][:32]
    if guess := near_miss(word, known):
        advice = f"did you mean {guess}?"
    else:
        advice = "the keys here are " + ", ".join(sorted({each.key for each in known.values()}))
    return UsageError(f"{pair.place}: {prefix}{word}: unknown key; {advice}")


def _read_entries(path: Path, pair: Pair, definition: Definition) -> Reading:
    section = definition.setting.entries
    assert section
    values, origins = [], {}
    for entry in pairs_of(path, pair.value, f"{pair.key}."):
        origin = origins[entry.name] = f"{entry.place}: {pair.key}.{entry.name}"
        readings = read_section(path, entry.value, section, f"{pair.key}.{entry.name}.")
        for each in definitions(section):
            if each.required and each.field not in readings:
                raise UsageError(f"{origin}: needs `{each.key}: {each.setting.metavar}`")
        fields = {field: reading.value for field, reading in readings.items()}
        with blamed_on(origin):
            values.append(definition.setting.parse(entry.name, section(**fields)))
    return Reading(tuple(values), f"{pair.place}: {pair.key}", origins)


def _texts(
    path: Path, node: yaml.Node, definition: Definition, name: str, origin: str
) -> Iterator[Text]:
    """The value as it would be written after the flag, once for each time the flag is given."""
    setting = definition.setting
    if not setting.collect:
        yield Text(_scalar(node, origin, setting.metavar or "true or false"), origin)
    elif not is_empty(node):
        for item in _items(node):
            if setting.pairs and isinstance(item, yaml.MappingNode):
                yield from (_joined(pair, name) for pair in pairs_of(path, item, f"{name}."))
            else:
                where = f"{place(path, item)}: {name}"
                yield Text(_scalar(item, where, setting.metavar), where)


def _joined(pair: Pair, name: str) -> Text:
    origin = f"{pair.place}: {name}.{pair.name}"
    if is_empty(pair.value):
        return Text(pair.name, origin)
    right = ",".join(_scalar(item, origin, "text") for item in _items(pair.value))
    return Text(f"{pair.name}={right}", origin)


def _items(node: yaml.Node) -> list[yaml.Node]:
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]


def _scalar(node: yaml.Node, origin: str, expected: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise UsageError(
            f"{origin}: expected one value ({expected}); put it in quotes if it starts with ["
        )
    # A node may be called null, but nobody means a directory of that name.
    if (is_empty(node) and expected != "NAME") or not node.value.strip():
        raise UsageError(f"{origin}: has no value; give one ({expected}) or remove the line")
    return str(node.value)
