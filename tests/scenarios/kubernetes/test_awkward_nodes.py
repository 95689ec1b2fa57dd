"""The failures reported from rootless nodes, and from nodes with a read-only file system."""

import pytest

from tests.lab import programs
from tests.lab.advice import Advice
from tests.lab.echo import echoes, serve_echo
from tests.lab.kube_advice import restart_with
from tests.lab.users import WITHOUT_CAPABILITIES, as_ordinary_user, has_no_capabilities

NODE_PORT = 30080


def test_rootless_etcd_refuses_localhost_and_is_reached_inside_its_namespace(lab):
    """The failure reported with Usernetes, which runs etcd in a nested network namespace."""
    relay, node = lab.relay(), lab.hidden_host("rootless")
    user = as_ordinary_user(node)
    agent = relay.join(node, "--mesh", under=user)
    plan = Advice(agent, "--via=mesh", "--no-tls", "--members=rootless").plan
    nested = ("unshare", "--map-root-user", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"')
    etcd = node.start(*user, *nested, "sh", programs.find("etcd"), *plan["flags"], name="etcd")
    etcd.wait_for_log("ready to serve client requests")

    with pytest.raises(ConnectionRefusedError):
        node.connect(("127.0.0.1", 2379))

    restart_with(agent, f"--netns={etcd.pid}")
    client = lab.hidden_host("client")
    relay.join(client, "--mesh").wait_until_online("rootless")
    etcdctl = (programs.find("etcdctl"), f"--endpoints={plan['client_urls'][0]}")
    client.run(*etcdctl, "put", "reached", "from afar")

    assert node.run(*etcdctl, "get", "reached", "--print-value-only").stdout == "from afar\n"
    assert has_no_capabilities(agent.process)


def test_node_ports_are_reached_on_a_node_whose_iptables_lock_is_read_only(lab):
    """The failure reported with kube-proxy, which cannot write its rules on such a node."""
    relay, node = lab.relay(), lab.hidden_host("node")
    pod_port = serve_echo(node, address="127.0.0.1")
    read_only = 'mount --bind "$0" "$0"; mount -o remount,bind,ro /; mount -t tmpfs -o ro run /run'
    node.run("sh", "-ec", read_only, node.folder)

    first_step = ("--wait", "--table=nat", "--new-chain=KUBE-NODEPORTS")
    iptables = node.run(programs.find("iptables-legacy"), *first_step, check=False)
    assert "can't open lock file /run/xtables.lock: Read-only file system" in iptables.stderr
    with pytest.raises(ConnectionRefusedError):
        node.router.connect((node.address, NODE_PORT))

    serve_echo(node, 8001, "127.0.0.1")
    exposed = [f"--expose=web=127.0.0.1:{pod_port}", "--expose=pods=127.0.0.1:8000-8009"]
    agent = relay.join(node, *exposed, role="worker", under=WITHOUT_CAPABILITIES)
    relay.address_of("node", "web")
    forward = f"--forward=127.0.0.1:{NODE_PORT}=node/web"
    client = lab.hidden_host("client")
    relay.join(client, forward).wait_until_online("node")

    assert echoes(client.connect(("127.0.0.1", NODE_PORT)))
    assert echoes(relay.host.connect(relay.address_of("node", "pods-8001")))
    assert has_no_capabilities(agent.process)
