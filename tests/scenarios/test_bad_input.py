"""Each mistake at the command line gets one line that names it, and harms nothing stored."""

import re
import time

import pytest

from tests.lab.echo import echoes, serve_echo
from tests.lab.lab import free_port
from tunnel.demo.daemons import Agent


@pytest.fixture
def relay(loopback):
    return loopback.lab.relay(loopback)


def complaint(host, *arguments, status):
    """The last line of a command that must fail. A daemon may log its start before it."""
    done = host.tunnel(*arguments, check=False)
    assert (done.returncode, done.stdout) == (status, "")
    assert "Traceback" not in done.stderr
    [line] = [line for line in done.stderr.splitlines() if line.startswith("tunnel: ")]
    assert done.stderr.endswith(f"{line}\n")
    return line


def failed_join(host, token, status=1):
    line = complaint(host, "agent", "--state", "other", "--join", token, status=status)
    assert token not in line
    return line


def test_a_mistyped_token_is_named_and_the_right_one_still_works(relay):
    token = relay.invite("a")
    typo = token[:20] + ("a" if token[20].lower() != "a" else "b") + token[21:]

    for wrong in (typo, token[:-5]):
        assert "token" in failed_join(relay.host, wrong, status=2)

    Agent(relay.host, "--join", token, state=relay.host.folder / "other").start()


def test_a_token_pasted_with_spaces_quotes_and_a_line_break_works(relay):
    Agent(relay.host, "--join", f' "{relay.invite("a")}" \r\n').start()
    relay.wait_until_online("a")


def test_a_used_token_is_refused_and_its_first_user_stays(relay):
    token = relay.invite("a")
    first = Agent(relay.host, "--join", token).start()

    assert re.search("used|already", failed_join(relay.host, token))

    assert relay.node("a")["online"]
    first.stop()
    first.start()


def test_an_expired_token_is_refused(relay):
    token = relay.invite("a", "--expires", "1s")
    time.sleep(2)
    assert "expired" in failed_join(relay.host, token)
    assert not relay.node("a")["joined"]


def test_a_relay_with_another_key_is_refused_and_the_token_is_not_spent(relay):
    token = relay.invite("a")
    relay.stop()
    other = type(relay)(relay.host, *relay.flags, state=relay.host.folder / "new-relay").start()

    assert "key" in failed_join(relay.host, token)

    other.stop()
    relay.start()
    Agent(relay.host, "--join", token, state=relay.host.folder / "other").start()


def test_a_port_in_use_is_named(loopback):
    address = f"127.0.0.1:{loopback.listen(0, '127.0.0.1').getsockname()[1]}"
    flags = ["--state", "state", "--public", "127.0.0.1", "--listen", address]
    line = complaint(loopback, "relay", *flags, status=1)
    assert address in line and "in use" in line


@pytest.mark.parametrize(
    ("text", "named"),
    [("public: [unclosed", "not valid YAML"), ("public: a.test\nprots: 1-2", "prots")],
)
def test_a_malformed_config_is_named_before_anything_is_stored(loopback, text, named):
    (loopback.folder / "bad.yaml").write_text(text)
    line = complaint(loopback, "relay", "--state", "state", "--config", "bad.yaml", status=2)
    assert "bad.yaml" in line and named in line
    assert not (loopback.folder / "state").exists()


def test_nothing_listening_at_the_exit_resets_the_client_and_is_logged(relay):
    port = free_port()
    agent = relay.join(relay.host, "--expose", f"echo=127.0.0.1:{port}", name="a")
    address = relay.address_of("a", "echo")

    with pytest.raises(ConnectionResetError):
        relay.host.connect(address).recv(1)

    agent.process.wait_for_log(f"127.0.0.1:{port} (connection refused)")
    serve_echo(relay.host, port, "127.0.0.1")
    assert echoes(relay.host.connect(address))


def test_an_agent_started_before_its_relay_waits_for_it(relay):
    token = relay.invite("a")
    relay.stop()

    agent = Agent(relay.host, "--join", token).start(wait=False)
    agent.wait_until(lambda status: any(each["error"] for each in status["relays"]), "a failure")
    relay.start()

    agent.wait_until_ready()
