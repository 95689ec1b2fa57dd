"""The lab's kubelet runs a real pod, and leaves this machine as it found it."""

from pathlib import Path

import pytest

from tests.lab.etcd import start_cluster
from tests.lab.kube_api import ApiServer
from tests.lab.kube_machine import CGROUPS, KERNEL_SETTINGS, Machine
from tests.lab.kube_node import run_pod, start_node
from tests.lab.lab import Lab
from tunnel.demo.pki import Authority

pytestmark = [pytest.mark.lab, pytest.mark.heavy]


def outside():
    settings = [Path("/proc/sys", each.split("=")[0]) for each in KERNEL_SETTINGS.split()]
    folders = ["/var/lib/kubelet", "/var/log/pods", "/etc/kubelet.d", "/run/containerd"]
    return [each.read_text() for each in settings], [Path(each).exists() for each in folders]


def test_a_pod_runs_and_nothing_of_it_is_left_outside():
    before = outside()
    with Lab() as lab:
        host, authority = lab.host("node"), Authority(lab.folder / "pki")
        (etcd,) = start_cluster([host], {"node": "https://127.0.0.1:2380"}, authority=authority)
        kubectl = ApiServer(host, authority, [etcd.url]).wait_until_ready().kubectl
        start_node(Machine(host), authority, "https://127.0.0.1:6443")
        run_pod(kubectl, "sleeper", "node", "sleep 600")

        assert kubectl("exec", "sleeper", "--", "echo", "inside").stdout == "inside\n"
        assert list(CGROUPS.rglob(f"{lab.folder.name}-node"))
    assert outside() == before
    assert not list(CGROUPS.rglob(f"{lab.folder.name}-node"))
