"""Real `kubeadm init` and `join` across NATs, with real kubelets running the static pods."""

import json
import re
import shlex

import pytest
import yaml

from tests.lab import programs
from tests.lab.kube_advice import advice, paste_files, start_agent
from tests.lab.kube_api import Kubectl
from tests.lab.kube_image import write_image
from tests.lab.kube_machine import Machine
from tests.lab.kube_node import (
    IMAGE,
    KUBELET_CONFIG,
    run_pod,
    runtime_path,
    start_containerd,
    start_kubelet,
)
from tests.lab.lab import Lab

pytestmark = [pytest.mark.lab, pytest.mark.heavy, pytest.mark.timeout(600)]

ETCD_TAG = "3.5.16-0"  # kubeadm would write flags for 3.6, which the lab does not have
CONTROL_PLANE = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
KUBEADM_SECONDS = 150
# The machine may be small, or lack its kernel's configuration.
NOT_CHECKED = "--ignore-preflight-errors=SystemVerification,NumCPU,Mem,Swap"


class Kubeadm:
    def __init__(self, lab, via):
        self.lab, self.via = lab, via
        self.relay = lab.relay()
        self.machines = {}
        self.ips_on_relay = {}
        self._tokens = {}
        kubeadm = programs.find("kubeadm")
        self._version = self.relay.host.run(kubeadm, "version", "-oshort").stdout.strip()
        images = ("config", "images", "list", f"--kubernetes-version={self._version}")
        listed = self.relay.host.run(kubeadm, *images).stdout
        tags = [IMAGE, *re.sub(r"/etcd:\S+", f"/etcd:{ETCD_TAG}", listed).split()]
        self._images = {
            "member": write_image(lab.folder / "member.tar", tags, *CONTROL_PLANE),
            "worker": write_image(lab.folder / "worker.tar", tags),
        }

    def invite(self, name, role):
        """A new machine behind a NAT of its own."""
        host = self.lab.hidden_host(name, subnet=f"192.168.{len(self.machines) + 1}")
        host.sysctl("net.ipv4.ip_forward", 1)
        self.machines[name] = Machine(host)
        invite = ["--node-ip", host.address]
        if self.via == "relay" and role == "member":
            self.ips_on_relay[name] = self.relay.host.add_public_address()
            invite += ["--address", self.ips_on_relay[name]]
        self._tokens[name] = self.relay.invite(name, *invite, role=role)

    def prepare(self, name, role):
        """Write the recipe's files, and start containerd but no agent yet."""
        machine = self.machines[name]
        paste_files(machine, self.relay, name, "kubeadm", f"--via={self.via}")
        start_containerd(machine, self._images[role])
        return advice(self.relay, name, "kubeadm", f"--via={self.via}")

    def start_agent(self, name, recipe):
        flags = recipe["flags"]["tunnel agent"]
        start_agent(self.relay, self.machines[name], self._tokens[name], *flags)

    def start(self, name, recipe, command, *flags):
        program = f"kubeadm {command}"
        env = {"PATH": runtime_path(), **recipe["environment"].get(program, {})}
        argv = [programs.find("kubeadm"), command, *recipe["flags"][program], NOT_CHECKED, *flags]
        return self.machines[name].start(*argv, env=env)

    def finish(self, name, recipe, kubeadm):
        """Start the kubelet when kubeadm has configured it, as systemd would."""
        machine = self.machines[name]
        kubeadm.wait_for_log("[kubelet-start] Starting the kubelet", KUBEADM_SECONDS)
        assert machine.read(KUBELET_CONFIG)
        written = machine.read("/var/lib/kubelet/kubeadm-flags.env").partition("=")[2]
        start_kubelet(
            machine,
            "--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf",
            "--kubeconfig=/etc/kubernetes/kubelet.conf",
            *" ".join(shlex.split(written)).split(),
            *recipe["flags"]["kubelet"],
        )
        assert kubeadm.wait(KUBEADM_SECONDS) == 0, kubeadm.log()

    def init(self, name):
        recipe = self.prepare(name, "member")
        self.start_agent(name, recipe)
        file = recipe["flags"]["kubeadm init"][0].removeprefix("--config=")
        init, cluster = yaml.safe_load_all(self.machines[name].read(file))
        cluster["kubernetesVersion"] = self._version
        cluster["etcd"]["local"]["imageTag"] = ETCD_TAG
        self.machines[name].write(file, yaml.safe_dump_all([init, cluster]))
        kubeadm = self.start(name, recipe, "init", "--upload-certs", "--skip-phases=addon")
        self.finish(name, recipe, kubeadm)
        printed = kubeadm.log().split()
        self.credentials, self.certificate_key = (
            [f"{flag}={printed[printed.index(flag) + 1]}" for flag in flags]
            for flags in (["--token", "--discovery-token-ca-cert-hash"], ["--certificate-key"])
        )
        self.kubectl = Kubectl(self.machines[name], "/etc/kubernetes/admin.conf")

    def join_control_plane(self, name):
        recipe = self.prepare(name, "member")
        self.start_agent(name, recipe)
        kubeadm = self.start(name, recipe, "join", *self.credentials, *self.certificate_key)
        self.finish(name, recipe, kubeadm)

    def container(self, name, program):
        manifest = self.machines[name].read(f"/etc/kubernetes/manifests/{program}.yaml")
        return yaml.safe_load(manifest)["spec"]["containers"][0]

    def etcdctl(self, name, *arguments):
        pki = "/etc/kubernetes/pki/etcd"
        tls = (f"--cacert={pki}/ca.crt", f"--cert={pki}/peer.crt", f"--key={pki}/peer.key")
        return self.machines[name].run(programs.find("etcdctl"), *tls, *arguments).stdout

    def voters(self, name):
        members = json.loads(self.etcdctl(name, "member", "list", "-w", "json"))["members"]
        return {each["name"]: each["peerURLs"] for each in members if not each.get("isLearner")}


@pytest.fixture(scope="class")
def kubeadm(request):
    lab = Lab()
    request.addfinalizer(lab.cleanup.close)  # after a failure's report, which shows the logs
    kubeadm = Kubeadm(lab, request.cls.via)
    for name in ("cp-1", *request.cls.joining):
        kubeadm.invite(name, "member")
    kubeadm.init("cp-1")
    for name in request.cls.joining:
        kubeadm.join_control_plane(name)
    return kubeadm


class TestThroughTheProxy:
    via, joining = "proxy", ["cp-2", "cp-3"]

    def test_members_join_with_their_private_urls_unchanged(self, kubeadm):
        kubeadm.etcdctl("cp-3", "put", "written-on", "cp-3")

        assert kubeadm.voters("cp-2") == {
            f"cp-{number}": [f"https://192.168.{number}.10:2380"] for number in (1, 2, 3)
        }
        assert kubeadm.etcdctl("cp-1", "get", "written-on", "--print-value-only") == "cp-3\n"

    def test_etcd_alone_gets_the_proxy(self, kubeadm):
        def proxy_of(program):
            env = kubeadm.container("cp-2", program)["env"]
            return [each.get("value") for each in env if each["name"] == "HTTPS_PROXY"]

        assert proxy_of("etcd") == ["http://127.0.0.1:3128"]
        assert not any(value for program in CONTROL_PLANE[1:] for value in proxy_of(program))

    def test_a_worker_cannot_join_at_localhost_until_its_agent_is_that_balancer(self, kubeadm):
        """The failure reported with kubespray, whose balancer is a pod that is not yet up."""
        kubeadm.invite("worker", "worker")
        recipe = kubeadm.prepare("worker", "worker")
        refused = kubeadm.start("worker", recipe, "join", *kubeadm.credentials, "-v=5")
        refused.wait_for_log("dial tcp 127.0.0.1:6443: connect: connection refused")
        refused.kill()

        kubeadm.start_agent("worker", recipe)
        kubeadm.finish(
            "worker", recipe, kubeadm.start("worker", recipe, "join", *kubeadm.credentials)
        )

        run_pod(kubeadm.kubectl, "joined", "worker", "echo hello from $(hostname); sleep 600")
        assert kubeadm.kubectl("logs", "joined").stdout == "hello from worker\n"


class TestWithAnIpPerNodeOnTheRelay:
    via, joining = "relay", ["cp-2"]

    def test_a_member_joins_on_the_native_ports(self, kubeadm):
        kubeadm.etcdctl("cp-2", "put", "written-on", "cp-2")

        assert kubeadm.voters("cp-1") == {
            name: [f"https://{ip}:2380"] for name, ip in kubeadm.ips_on_relay.items()
        }
        assert kubeadm.etcdctl("cp-1", "get", "written-on", "--print-value-only") == "cp-2\n"

    def test_the_kubelet_probes_its_apiserver_without_the_relay(self, kubeadm):
        probe = kubeadm.container("cp-2", "kube-apiserver")["livenessProbe"]["httpGet"]

        assert (probe["host"], probe["path"]) == ("192.168.2.10", "/livez")
