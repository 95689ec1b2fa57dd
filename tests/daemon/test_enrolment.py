import json
import socket
from pathlib import Path

import pytest
import trio

from tests.daemon.site import get, reload
from tunnel.address import Address
from tunnel.config.agent import AgentSettings
from tunnel.daemon.enrolment import EnrolmentFile
from tunnel.demo.daemons import Agent, free_ports
from tunnel.errors import TunnelError, UsageError
from tunnel.events import Events
from tunnel.identity import Identity
from tunnel.protocol.directory import Directory, Node, Role
from tunnel.protocol.enrolment import Enrolment, KnownRelay
from tunnel.registry.token import Token, encode

PIN = Identity().fingerprint
TOKEN = encode(Token("a", (Address("192.0.2.1", 4433),), PIN, bytes(16)))
LEARNT = Enrolment("a", (KnownRelay(Address("192.0.2.2", 4433), Identity().fingerprint),))


def open_file(state, token=None, **settings):
    return EnrolmentFile(AgentSettings(state=state, join=token, **settings), Events())


async def save(file):
    """As a process does when it stops."""
    with trio.move_on_after(0):
        await file.keep_saved()


@pytest.fixture
async def enrolled(tmp_path):
    Identity().save(tmp_path / "key")
    file = open_file(tmp_path, TOKEN)
    file.update(LEARNT)
    await save(file)
    return tmp_path


def test_no_token_and_no_enrolment_says_how_to_join(tmp_path):
    with pytest.raises(UsageError, match=r"tunnel invite.*--join"):
        open_file(tmp_path)


async def test_a_lost_key_names_an_invite_that_works_as_printed(enrolled):
    (enrolled / "key").unlink()
    with pytest.raises(TunnelError, match="`tunnel invite a --role ROLE`"):
        open_file(enrolled)


async def test_what_was_learnt_beats_the_token_that_it_grew_from(enrolled):
    for token in (None, TOKEN, f' "{TOKEN}"\n'):
        assert open_file(enrolled, token).initial == LEARNT


async def test_a_file_saved_by_an_editor_reads_the_same(enrolled):
    path = enrolled / "enrolment.json"
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert open_file(enrolled).initial == LEARNT


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{"format": 2}', "newer tunnel"), (b'{"form', "damaged"), (b"\xff", "damaged")],
)
def test_a_file_that_cannot_be_understood_is_named_and_kept(tmp_path, content, cause):
    (tmp_path / "enrolment.json").write_bytes(content)
    with pytest.raises(TunnelError, match=cause):
        open_file(tmp_path, TOKEN)
    assert (tmp_path / "enrolment.json").read_bytes() == content


async def test_the_last_directory_is_kept_for_the_token_that_led_to_it(enrolled):
    newest = Directory(7, {"b": Node("b", Role.MEMBER, PIN, revoked=True)})
    file = open_file(enrolled)
    file.update_directory(newest)
    await save(file)
    assert open_file(enrolled).directory == open_file(enrolled, TOKEN).directory == newest
    another = encode(Token("a", (Address("192.0.2.1", 4433),), PIN, b"another secret"))
    assert open_file(enrolled, another).directory == Directory()
    (enrolled / "directory.json").write_text('{"form')
    assert open_file(enrolled).directory == Directory()


async def test_a_busy_cluster_causes_few_writes_and_the_last_is_not_lost(
    enrolled, mock_clock, monkeypatch
):
    writes = []
    monkeypatch.setattr("tunnel.io.saved.write_private", lambda _, text: writes.append(text))
    file = open_file(enrolled)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(file.keep_saved)
        for version in range(1, 101):
            file.update_directory(Directory(version))
            await trio.testing.wait_all_tasks_blocked(0.002)
            mock_clock.jump(0.5)
        nursery.cancel_scope.cancel()
    assert 2 <= len(writes) <= 5 + 10 + 1
    assert json.loads(writes[-1])["directory"]["version"] == 100


async def test_relay_adds_an_address_under_the_key_that_is_pinned_now(enrolled):
    moved = Address("relay.test", 4433)
    for token in (None, TOKEN):
        relays = open_file(enrolled, token, relay=(moved, LEARNT.relays[0].address)).initial.relays
        assert relays == (KnownRelay(moved, LEARNT.relays[0].pin), *LEARNT.relays)


async def test_a_reusable_token_takes_the_hosts_name_once(tmp_path, monkeypatch):
    secret = b"a reusable secret"
    token = encode(Token("", (Address("192.0.2.1", 4433),), PIN, secret, "ephemeral"))
    monkeypatch.setattr(socket, "gethostname", lambda: "not_a_name")
    with pytest.raises(UsageError, match="pass --name"):
        open_file(tmp_path, token)
    assert open_file(tmp_path, token, name="given").initial.name == "given"
    monkeypatch.setattr(socket, "gethostname", lambda: "Worker-7")
    Identity().save(tmp_path / "key")
    file = open_file(tmp_path, token)
    file.update(file.initial)
    await save(file)
    assert json.loads((tmp_path / "enrolment.json").read_text())["enrolment"]["rejoin"] == ""
    monkeypatch.setattr(socket, "gethostname", lambda: "renamed")
    assert open_file(tmp_path, token).initial == Enrolment(
        "worker-7", file.initial.relays, b"", secret
    )


def test_the_enrolment_that_format_1_stored_still_belongs_to_its_token(tmp_path):
    """Never remake this file: it stands for the state that users have on their disks."""
    Identity().save(tmp_path / "key")
    old = Path(__file__).parent / "format1-enrolment.json"
    (tmp_path / "enrolment.json").write_bytes(old.read_bytes())
    token = (old.parent.parent / "registry/format1/token").read_text()
    enrolment = open_file(tmp_path, token).initial
    assert (enrolment.secret, enrolment.relays[-1].address.host) == (b"", "learnt.test")


async def test_a_lost_key_is_not_silently_replaced(enrolled):
    (enrolled / "key").unlink()
    with pytest.raises(TunnelError, match="tunnel invite a"):
        open_file(enrolled, TOKEN)


def test_an_agent_restarts_with_its_used_token_or_with_none(site):
    for flags in (site.agent.flags, site.agent.flags[2:]):
        assert site.agent.stop() == 0
        site.agent.flags = flags
        site.agent.start()
        site.flow().close()


def test_a_revoked_agent_says_so_and_comes_back_with_a_new_token(site):
    address = site.relay.address_of("a", "echo")
    site.relay.cli("revoke", "a")
    site.agent.wait_until(lambda status: not status["ready"], "the refusal")
    assert "revoked" in site.agent.status()["relays"][0]["error"]
    assert site.agent.stop() == 0
    site.agent.flags[1] = site.relay.invite("a")
    site.agent.start()
    assert site.flow().getpeername() == (address.host, address.port)


def test_a_failed_join_harms_nothing_and_a_good_one_moves_the_agent(site):
    host, agent = site.host, site.agent
    assert agent.stop() == 0
    stored = {path: path.read_bytes() for path in agent.state.iterdir()}
    listen = ("--listen", f"127.0.0.1:{free_ports(1)[0]}", "--ports", "30000-30100")
    other = host.lab.relay(host, *listen, state=host.folder / "other")
    superseded, token = other.invite("b"), other.invite("b")

    agent.flags = ["--join", superseded]
    assert agent.start(wait=False).process.wait() == 1
    assert "token" in agent.log().splitlines()[-1]
    assert {path: path.read_bytes() for path in agent.state.iterdir()} == stored

    agent.flags = ["--join", token]
    assert agent.start().stop() == 0
    agent.flags = []
    assert agent.start().status()["name"] == "b"
    other.wait_until_online("b")


def test_an_agent_started_before_its_relay_waits_and_is_not_ready(loopback):
    relay, port = loopback.lab.relay(loopback), free_ports(1)[0]
    token = relay.invite("a")
    relay.stop()
    agent = Agent(loopback, "--join", token, "--metrics", f"127.0.0.1:{port}").start(wait=False)
    agent.wait_until(lambda status: status["relays"][0]["error"], "a failed dial")
    assert get(loopback, port, "/healthz") == (200, "ok\n")
    assert get(loopback, port, "/readyz") == (503, "no link to a relay\n")
    relay.start()
    agent.wait_until_ready()
    assert get(loopback, port, "/readyz") == (200, "ok\n")


def test_a_node_declared_by_a_reload_needs_no_token(loopback):
    config = loopback.folder / "relay.yaml"
    config.write_text("log-level: info\n")
    relay = loopback.lab.relay(loopback, "--config", config)
    status = relay.status()
    with pytest.raises(UsageError, match="`tunnel relays` on a relay"):
        open_file(loopback.folder, name="a", relay=(Address("192.0.2.1", 4433),))
    assert status["key"] in relay.cli("relays").stdout
    agent = Agent(loopback, "--name", "a", "--relay", status["name"], "--relay-key", status["key"])
    key = Identity.load_or_create(agent.state / "key").fingerprint
    config.write_text(
        f"nodes:\n  a:\n    role: worker\n    key: {key}\n    ports: {{kubelet: 20000}}\n"
    )
    reload(relay)
    assert agent.start().status()["agent"]["exposed"] == {"kubelet": None}


def test_a_new_token_is_spent_by_an_agent_that_keeps_its_key(site):
    assert site.agent.stop() == 0
    site.agent.flags[1] = token = site.relay.invite("a")
    site.agent.start()
    thief = Agent(site.host, "--join", token, state=site.host.folder / "thief").start(wait=False)
    assert thief.process.wait() == 1
    assert "already used" in thief.log().splitlines()[-1]
    site.flow().close()
