"""k3s's embedded etcd, played by real etcd with the URLs and join steps that k3s uses."""

import pytest
import yaml

from tests.lab.etcd import start_member
from tests.lab.kube_advice import advice, start_agent
from tunnel.demo.pki import Authority
from tunnel.demo.processes import wait_for

pytestmark = pytest.mark.heavy

K3S_TIMING = ("--heartbeat-interval=500", "--election-timeout=5000")


def test_a_second_server_joins_at_its_private_address_only_through_the_tunnel(lab):
    """The reported failure: servers behind NAT advertise IP:2380, and never meet."""
    relay, authority = lab.relay(), Authority(lab.folder / "pki")
    hosts = [lab.hidden_host(f"s{n}", subnet=f"192.168.{n}") for n in (1, 2, 3)]
    peer_urls, environments = {}, {}
    for host in hosts:
        token = relay.invite(host.name, "--node-ip", host.address)
        recipe = advice(relay, host.name, "k3s")
        # The socket is for the API server, which has no part here.
        flags = [flag for flag in recipe["flags"]["tunnel agent"] if "unix:" not in flag]
        start_agent(relay, host, token, *flags)
        config = yaml.safe_load(recipe["files"]["/etc/rancher/k3s/config.yaml.d/tunnel.yaml"])
        peer_urls[host.name] = f"https://{config['node-ip']}:2380"
        environments[host.name] = recipe["environment"]["k3s server"]

    def start(count, env):
        host, cluster = hosts[count - 1], dict(list(peer_urls.items())[:count])
        state = f"--initial-cluster-state={'existing' if count > 1 else 'new'}"
        return start_member(
            host, host.name, cluster, state, *K3S_TIMING, authority=authority, env=env
        )

    first = start(1, environments["s1"])
    first.wait_until_healthy()

    def change_membership(*arguments):
        """etcd refuses for a while after each change, and until a learner has caught up."""

        def attempt():
            return first.etcdctl("member", *arguments, check=False).stdout

        return wait_for(attempt, f"member {arguments[0]}", timeout=60)

    members = [first]
    for count, host in enumerate(hosts[1:], 2):
        url = peer_urls[host.name]
        member_id = change_membership("add", host.name, "--learner", f"--peer-urls={url}").split()[
            1
        ]
        if count == 2:
            without_the_tunnel = start(count, env={}).process
            assert without_the_tunnel.wait() != 0
            assert "192.168.1.10:2380: i/o timeout" in without_the_tunnel.log()
        members.append(start(count, environments[host.name]))
        change_membership("promote", member_id)

    members[2].wait_until_healthy()
    members[2].put("written-on", "s3")
    assert [member.get("written-on") for member in members] == ["s3"] * 3
    listed = first.call("cluster/member/list")["members"]
    assert {each["name"]: each["peerURLs"][0] for each in listed} == peer_urls
    assert not any(each.get("isLearner") for each in listed)
