"""The anonymous request against a real kube-apiserver and a real kubelet."""

import pytest
import trio
import yaml

from tests.lab.kube_api import start_lone_apiserver
from tests.lab.kube_machine import Machine
from tests.lab.kube_node import KUBELET_CONFIG, start_containerd, start_kubelet
from tunnel.demo.processes import wait_for
from tunnel.exits.anonymous import ask_anonymously

pytestmark = pytest.mark.heavy


def verdict(host, port, service):
    return trio.run(ask_anonymously, host.connect(("127.0.0.1", port)), service)


def test_apiserver_is_guarded_until_anonymous_clients_may_read(lab):
    server = start_lone_apiserver(lab)
    assert verdict(server.host, 6443, "apiserver").evidence.endswith("with 403")

    binding = ("clusterrolebinding", "open", "--clusterrole=system:aggregate-to-view")
    server.kubectl("create", *binding, "--user=system:anonymous")
    wait_for(lambda: verdict(server.host, 6443, "apiserver").evidence.endswith("with 200"), "200")


def test_kubelet_is_guarded_only_without_anonymous_auth(lab):
    host = lab.hidden_host("node")
    machine = Machine(host)
    start_containerd(machine)
    for anonymous, status in ((False, 401), (True, 200)):
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": anonymous}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
        }
        machine.write(KUBELET_CONFIG, yaml.safe_dump(config))
        kubelet = start_kubelet(machine)
        host.wait_for_port(10250)
        found = verdict(host, 10250, "kubelet")
        assert (found.guarded, found.evidence[-3:]) == (not anonymous, str(status))
        kubelet.kill()
        wait_for(lambda: not host.run("ss", "-Hltn", "sport = 10250").stdout, "the port to close")
