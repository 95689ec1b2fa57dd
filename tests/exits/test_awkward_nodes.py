"""Agents that have no root, no capabilities and no writable file system."""

import shlex
import sys

from tests.entrances.clients import greet_on, greeting
from tests.lab.users import WITHOUT_CAPABILITIES, as_ordinary_user, has_no_capabilities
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
    agent.process.wait_for_log("cannot reach db: cannot enter network namespace")

    start_rootless_service(node, user, "second")
    wait_for(lambda: greeting(relay.host, address) == "second", "the new namespace")


def test_no_capabilities_and_a_read_only_root_are_enough(lab):
    relay, node = lab.relay(), lab.hidden_host("node")
    folder = shlex.quote(str(node.folder))
    node.run("sh", "-ec", f"mount --bind {folder} {folder}; mount -o remount,bind,ro /")
    assert node.run("test", "-w", "/etc", check=False).returncode
    greet_on(node, 30080, "node port")
    agent = relay.join(
        node, "--expose=np=127.0.0.1:30000-30099", "--mesh", under=WITHOUT_CAPABILITIES
    )
    address = agent.address_of("node", "np-30080")

    assert has_no_capabilities(agent.process)
    assert greeting(relay.host, address) == "node port"
    assert greeting(node, ("127.0.0.1", address.port)) == "node port"
