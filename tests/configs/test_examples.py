"""Every example config loads, also when it is saved as people really save files."""

import re
from pathlib import Path

import pytest
import yaml

from tunnel.config.definition import definitions, variable
from tunnel.config.kind import KINDS, kind_of
from tunnel.config.load import load_settings

CONFIGS = Path("configs")
EXAMPLES = sorted(path for kind in KINDS for path in CONFIGS.glob(f"{kind}*.yaml"))
SAVED = {
    "byte order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "spaces around colons": lambda text: text.replace(": ", " :   "),
    "no-break spaces": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
    "indented": lambda text: re.sub(r"(?m)^", "  ", text),
    "capitals but for paths": lambda text: re.sub(
        r"\S+", lambda word: word[0] if "/" in word[0] else word[0].upper(), text
    ),
    "all in quotes": lambda text: yaml.safe_dump(
        yaml.safe_load(text), default_style='"', sort_keys=False
    ),
}


def load(path, text):
    path.write_bytes(text.encode())
    return load_settings(KINDS[kind_of(path)], path, {}, {})


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_reads_the_same_however_it_is_saved(example, tmp_path):
    copy, text = tmp_path / "copy.yaml", example.read_text()
    settings = load(copy, text)
    assert isinstance(settings, KINDS[example.stem.partition("-")[0]])
    for way, save in SAVED.items():
        assert load(copy, save(text)) == settings, way


@pytest.mark.parametrize(
    ("kind", "fields"), [("relay", ("allow", "sni", "proxy")), ("agent", ("expose", "forward"))]
)
def test_the_commented_settings_work_when_uncommented(kind, fields, tmp_path):
    text = (CONFIGS / f"{kind}.yaml").read_text()
    plain = load(tmp_path / "c.yaml", text)
    full = load(tmp_path / "c.yaml", re.sub(r"(?m)^# (?=[a-z]+:(\s|$)|  [-\w])", "", text))
    for field in fields:
        assert getattr(full, field) != getattr(plain, field)


def test_the_declared_agent_is_one_of_the_declared_relays_nodes():
    relay, agent = (
        load_settings(KINDS[kind], CONFIGS / f"{kind}-declared.yaml", {}, {})
        for kind in ("relay", "agent")
    )
    assert agent.name in [node.name for node in relay.nodes]
    assert agent.relay == relay.relays


@pytest.mark.parametrize("kind", KINDS)
def test_the_compose_file_runs_each_kind_confined_with_real_variables(kind):
    compose = yaml.safe_load((CONFIGS / "compose.yaml").read_text())
    service = compose["services"][kind]
    assert service["command"] == [kind]
    assert set(service["environment"]) <= {variable(each.key) for each in definitions(KINDS[kind])}
    assert service["read_only"] and service["cap_drop"] == ["ALL"]
    volume, _, state = service["volumes"][0].partition(":")
    assert volume in compose["volumes"]
    assert f"TUNNEL_STATE={state}\n" in Path("Dockerfile").read_text()
