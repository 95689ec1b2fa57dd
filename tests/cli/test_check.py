"""`tunnel check` tells a relay's config from an agent's, and shows what it means."""

import json

import pytest
from click.testing import CliRunner

from tunnel.address import Address
from tunnel.cli.check import command
from tunnel.errors import UsageError
from tunnel.registry import token

TOKEN = token.encode(token.Token("a", (Address("r", 1),), "sha256:" + "a" * 64, b"secret"))


@pytest.fixture
def check(tmp_path):
    def check(text, *arguments, **variables):
        (path := tmp_path / "c.yaml").write_text(text)
        runner = CliRunner(env=variables, catch_exceptions=False)
        return runner.invoke(command, [str(path), *arguments]).stdout

    return check


@pytest.mark.parametrize(
    ("text", "kind"), [("public: r", "relay"), ("mesh: on", "agent"), ("# nothing", "agent")]
)
def test_the_keys_tell_the_kind(check, text, kind):
    assert check(text).endswith(f"a valid {kind} config\n")


def test_a_misspelt_key_still_tells_the_kind(check):
    with pytest.raises(UsageError, match="yaml:1: pubilc: unknown key; did you mean public"):
        check("pubilc: r")


def test_the_kind_can_be_given_and_variables_apply(check):
    assert "relay config" in check("log-level: info", "--as", "relay", TUNNEL_PUBLIC="r")


def test_json_holds_the_effective_settings_but_no_token(check):
    output = check(f"join: {TOKEN}\nexpose: [kubelet, web=h:80]", "--json", TUNNEL_MESH="yes")
    settings = json.loads(output)["settings"]
    assert (settings["expose"], settings["mesh"]) == (["kubelet", "web=h:80"], True)
    assert (settings["resume-window"], settings["join"]) == ("30s", "<secret>")


def test_json_reads_back_as_the_same_settings(check):
    text = "public: r\nports: 1-9\nallow: [members, 10.0.0.0/8]\nsni: :443=kubelet"
    first = json.loads(check(text, "--json"))
    given = {key: value for key, value in first["settings"].items() if value}
    assert json.loads(check(json.dumps(given), "--json")) == first


def test_a_damaged_token_is_found(check):
    with pytest.raises(UsageError, match="join: the token is mistyped"):
        check(f"join: {TOKEN[:-3]}")
