"""Agents that have no root, no capabilities and no writable file system."""

import shlex
import sys
from pathlib import Path

from tests.entrances.clients import greet_on, greeting
from tunnel.demo.processes import wait_for

PORT = 23792  # other tests' hosts are searched too, and none of them uses it
SERVE = f"""
import socket, sys
listener = socket.create_server(("127.0.0.1", {PORT}))
print("listening", flush=True)
while True:
    with listener.accept()[0] as client:
        client.sendall(sys.argv[1].encode() + b"\\n")
"""


def has_no_capabilities(process):
    return "CapEff:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text()


def as_ordinary_user(host):
    """A command prefix. The user lives in a user namespace, so it can read this checkout."""
    user = ("unshare", "--map-user=1000", "--map-group=1000")
    session = host.start(*user, "sh", "-c", "echo ready; exec sleep infinity", name="user")
    session.wait_for_log("ready")
    return ("nsenter", f"--target={session.pid}", "--user", "--preserve-credentials")


def start_rootless_service(host, user, name):
    script = 'ip link set lo up; echo $$ > service.pid; exec "$@"'
    nested = ("unshare", "--map-root-user", "--net", "sh", "-ec", script, "sh")
    service = host.start(*user, *nested, sys.executable, "-c", SERVE, name, name=name)
    service.wait_for_log("listening")
    return service


def test_ordinary_user_reaches_into_a_namespace_of_its_own_also_after_it_is_made_anew(lab):
    relay, node = lab.relay(), lab.hidden_host("node")
    user = as_ordinary_user(node)
    service = start_rootless_service(node, user, "first")
    agent = relay.join(node, f"--expose=db=127.0.0.1:{PORT}", "--netns=service.pid", under=user)
    address = relay.address_of("node", "db")
    assert has_no_capabilities(agent.process)
    assert greeting(relay.host, address) == "first"

    service.kill()
    assert greeting(relay.host, address) == ""
    agent.process.wait_for_log("cannot enter network namespace service.pid")

    start_rootless_service(node, user, "second")
    wait_for(lambda: greeting(relay.host, address) == "second", "the new namespace")


def test_no_capabilities_and_a_read_only_root_are_enough(lab):
    relay, node = lab.relay(), lab.hidden_host("node")
    folder = shlex.quote(str(node.folder))
    node.run("sh", "-ec", f"mount --bind {folder} {folder}; mount -o remount,bind,ro /")
    assert node.run("test", "-w", "/etc", check=False).returncode
    greet_on(node, 30080, "node port")
    powerless = ("setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs")
    agent = relay.join(node, "--expose=np=127.0.0.1:30000-30099", "--mesh", under=powerless)
    address = agent.address_of("node", "np-30080")

    assert has_no_capabilities(agent.process)
    assert greeting(relay.host, address) == "node port"
    assert greeting(node, ("127.0.0.1", address.port)) == "node port"
