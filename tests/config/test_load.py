"""How flags, variables and the file combine, and which combinations are refused."""

from ipaddress import ip_network
from pathlib import Path

import pytest

from tunnel.address import Address, UnixAddress
from tunnel.config.agent import AgentSettings, Exposed, Forward
from tunnel.config.effective import effective
from tunnel.config.endpoints import Allow
from tunnel.config.relay import RelaySettings
from tunnel.protocol.directory import Node, Role, Service, Target

KEY, OTHER_KEY = "sha256:" + "a" * 64, "sha256:" + "b" * 64


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    file, variables = "resume-window: 1s", {"TUNNEL_RESUME_WINDOW": "2s"}
    assert load(AgentSettings).resume_window == 30
    assert load(AgentSettings, file).resume_window == 1
    assert load(AgentSettings, file, variables).resume_window == 2
    assert load(AgentSettings, file, variables, resume_window=["3s"]).resume_window == 3


def test_a_list_from_a_flag_replaces_the_files(load):
    settings = load(AgentSettings, "expose: [kubelet]", expose=["apiserver"])
    assert settings.expose == (Exposed("apiserver"),)


def test_an_empty_variable_counts_as_unset(load):
    assert load(AgentSettings, "transport: tls", {"TUNNEL_TRANSPORT": ""}).transport == "tls"


def test_a_variable_holds_a_list(load):
    variables = {"TUNNEL_PUBLIC": "r", "TUNNEL_ALLOW": "10.0.0.0/8, members ::1"}
    networks = (ip_network("10.0.0.0/8"), ip_network("::1"))
    assert load(RelaySettings, "", variables).allow == Allow(networks, members=True)


@pytest.mark.parametrize(
    ("file", "variables"),
    [
        ("direct: no", {}),
        ("no-direct: true", {}),
        ("", {"TUNNEL_NO_DIRECT": "1"}),
        ("direct: true", {"TUNNEL_DIRECT": "false"}),
    ],
)
def test_a_switch_is_turned_off_under_either_spelling(load, file, variables):
    assert load(AgentSettings, file, variables).direct is False


@pytest.mark.parametrize(
    "file",
    [
        "forward:\n  127.0.0.1:6443: [a/api, b/api]",
        "forward:\n  127.0.0.1:6443: a/api, b/api",
        "forward:\n  - 127.0.0.1:6443: [a/api, b/api]",
        "forward:\n  - 127.0.0.1:6443=a/api,b/api",
        "forward: 127.0.0.1:6443=a/api,b/api",
    ],
)
def test_pairs_may_be_a_mapping_a_list_or_the_flags_text(load, file):
    targets = (Target("a", "api"), Target("b", "api"))
    assert load(AgentSettings, file).forward == (Forward(Address("127.0.0.1", 6443), targets),)


def test_a_range_of_ports_becomes_a_service_for_each(load):
    assert load(AgentSettings, expose=["rtp=[::1]:7000-7001"]).expose == (
        Exposed("rtp-7000", Address("::1", 7000)),
        Exposed("rtp-7001", Address("::1", 7001)),
    )


def test_a_relative_path_starts_at_the_file_that_names_it(load, tmp_path, monkeypatch):
    monkeypatch.chdir("/")
    relay = load(RelaySettings, "public: r\nstate: here", proxy=["unix:p.sock"])
    assert (relay.state, relay.key) == (tmp_path / "here", tmp_path / "here/key")
    assert relay.proxy == (UnixAddress("/p.sock"),)
    assert load(AgentSettings, "netns: ns/a").netns == str(tmp_path / "ns/a")
    assert load(AgentSettings, "netns: 4711").netns == "4711"


def test_the_default_states_are_the_users_own_and_differ(monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", "/home/u")
    assert RelaySettings(public="r").state == Path("/home/u/.local/state/tunnel/relay")
    assert AgentSettings().state == Path("/home/u/.local/state/tunnel/agent")


def test_the_public_port_is_the_listening_one_unless_given(load):
    assert load(RelaySettings, "public: r\nlisten: :443").public_address == Address("r", 443)
    assert load(RelaySettings, "public: r:8443\nlisten: :443").public_address == Address("r", 8443)


def test_a_declared_node_becomes_a_directory_entry(load):
    file = f"""
    public: r
    nodes:
      A: {{key: {KEY}, role: worker, ports: {{kubelet: 20000, web: 20001}},
          node-ip: [10.0.0.1], address: 192.0.2.1, revoked: yes}}
    """
    services = (Service("kubelet", 20000, 10250), Service("web", 20001))
    node = Node("a", Role.WORKER, KEY, True, services, ("10.0.0.1",), "192.0.2.1")
    assert load(RelaySettings, file).nodes == (node,)


@pytest.mark.parametrize(
    ("second", "says"),
    [
        (f"key: {KEY}", f"key {KEY} is already taken by node a"),
        (f"key: {OTHER_KEY}, node-ip: 10.0.0.1", "IP address 10.0.0.1 is already taken by node a"),
        (f"key: {OTHER_KEY}, address: 10.0.0.1", "IP address 10.0.0.1 is already taken by node a"),
        (f"key: {OTHER_KEY}, ports: {{y: 20000}}", "port 20000 is already taken by node a"),
        (f"key: {OTHER_KEY}, ports: {{y: 4433}}", "port 4433 is already taken by the relay"),
        (f"key: {OTHER_KEY}, node-ip: 127.0.0.1", "127.0.0.1 cannot stand for one node"),
        ("revoked: no", "needs `key: FINGERPRINT`"),
    ],
)
def test_declared_nodes_share_nothing(refusal, second, says):
    file = f"""public: r\nnodes:
      a: {{role: member, key: {KEY}, node-ip: 10.0.0.1, ports: {{x: 20000}}}}
      b: {{role: member, {second}}}"""
    assert refusal(RelaySettings, file).startswith(f"c.yaml:4: nodes.b: {says}")


@pytest.mark.parametrize(
    ("kind", "flags", "says"),
    [
        (RelaySettings, {"metrics": ["127.0.0.1:4433"]}, "--metrics: 127.0.0.1:4433 clashes with"),
        (RelaySettings, {"sni": [":1=a", "10.0.0.1:1=b"]}, "--sni: [::]:1 clashes with sni"),
        (RelaySettings, {"store_ca": ["ca"]}, "--store-ca: has no effect"),
        (RelaySettings, {"store": ["https://s:1"], "store_key": ["k"]}, "needs store-cert"),
        (AgentSettings, {"forward": ["0.0.0.0:1=a/b"], "proxy": ["127.0.0.1:1"]}, "clashes"),
        (AgentSettings, {"forward": ["localhost:1=a/b"], "proxy": ["127.0.0.1:1"]}, "clashes"),
        (AgentSettings, {"proxy": ["unix:/" + "p" * 107]}, "107 bytes"),
        (AgentSettings, {"expose": ["kubelet", "kubelet=h:1"]}, "kubelet is exposed 2 times"),
        (AgentSettings, {"expose": ["kublet"]}, "did you mean kubelet?"),
        (AgentSettings, {"expose": ["all=h:1-65535"]}, "an agent exposes at most"),
        (AgentSettings, {"expose": ["n" * 200 + "=h:1-4000"]}, "shorten their names"),
        (AgentSettings, {"relay_key": ["0" * 64]}, "a declared node needs name and relay"),
        (AgentSettings, {"relay_key": ["0" * 64], "join": ["t"]}, "one or the other"),
    ],
)
def test_settings_that_do_not_fit_are_refused(refusal, kind, flags, says):
    assert says in refusal(kind, "", {"TUNNEL_PUBLIC": "r"}, **flags)


def test_one_port_may_serve_on_two_addresses(load):
    assert len(load(RelaySettings, "public: r", sni=["10.0.0.1:1=a", "10.0.0.2:1=b"]).sni) == 2


def test_a_missing_setting_names_all_three_ways_to_give_it(refusal):
    assert refusal(RelaySettings) == (
        "public is not set; give --public HOST[:PORT], set TUNNEL_PUBLIC, "
        "or add `public:` to c.yaml"
    )


def test_a_wrong_variable_is_named(refusal):
    assert refusal(AgentSettings, "", {"TUNNEL_MESH": "maybe"}).startswith("TUNNEL_MESH: ")


def test_the_token_stays_out_of_reprs(load):
    settings = load(AgentSettings, "join: hunter2")
    assert settings.join == "hunter2"
    assert "hunter2" not in f"{settings} {settings!r} {effective(settings)}"
