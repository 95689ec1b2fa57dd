"""Reads a YAML file into a tree of text, so that YAML's own typing can misread nothing."""

from pathlib import Path
from typing import Any

import yaml

from tunnel.config.limits import MAX_DEPTH, MAX_FILE_BYTES, MAX_VALUES
from tunnel.errors import UsageError

# libyaml, where PyYAML was built with it, is ten times as fast.
_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_HARMLESS_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "bool")))


def read_document(path: Path) -> yaml.Node | None:
    """The file's one document, or None if it holds only comments."""
    text = _read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    if not text.strip():
        # Most likely a write that failed or has not finished. On a reload it would undo everything.
        raise UsageError(f"{path}: the file is empty; for the defaults, put a comment in it")
    try:
        _check_events(path, text)
        root: yaml.Node | None = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except yaml.YAMLError:
        raise UsageError(f"{path}: holds control characters; save it as UTF-8 text") from None
    return root


def place(path: Path, node: yaml.Node | yaml.Event) -> str:
    assert node.start_mark
    return f"{path}:{node.start_mark.line + 1}"


def is_empty(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the config {path} ({error.strerror})") from None
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{path}: a config may be at most {MAX_FILE_BYTES // 1024} KiB")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def _check_events(path: Path, text: str) -> None:
    """Refuse a deep, huge or tagged tree before it is built."""
    values = characters = 0
    anchored: dict[str | None, tuple[int, int]] = {}  # the values and characters of each anchor
    opened: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(text, _Loader):
        if getattr(event, "tag", None) not in _HARMLESS_TAGS:
            raise UsageError(f"{place(path, event)}: YAML tags (!...) are not read; remove it")
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            anchored[anchor] = (values - values_before, characters - characters_before)
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchored[event.anchor] = (1, len(event.value))
            more_values, more_characters = anchored.get(event.anchor, (1, 0))
            values += more_values
            characters += more_characters
        if len(opened) > MAX_DEPTH:
            raise UsageError(f"{place(path, event)}: nested more than {MAX_DEPTH} levels deep")
        if values > MAX_VALUES or characters > MAX_FILE_BYTES:
            raise UsageError(
                f"{place(path, event)}: more than {MAX_VALUES:,} values or "
                f"{MAX_FILE_BYTES // 1024} KiB, with aliases expanded"
            )


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> UsageError:
    """PyYAML's own message quotes the line, which may hold the join token."""
    unfinished = error.context and any(word in error.context for word in ("quoted", "simple key"))
    mark = error.context_mark if unfinished else error.problem_mark
    number = mark.line if mark else 0
    line = "".join(text.splitlines()[number : number + 1])
    if "\t" in line:
        advice = "indent with spaces, not tabs"
    elif line.startswith("```"):
        advice = "remove the Markdown fence"
    elif "]:" in line:
        advice = 'put an IPv6 address in quotes, as in "[::1]:4433"'
    else:
        advice = "check the indentation, the quotes, and the space after each colon"
    problem = ", ".join(filter(None, (error.context, error.problem)))
    return UsageError(f"{path}:{number + 1}: not valid YAML ({problem}); {advice}")
