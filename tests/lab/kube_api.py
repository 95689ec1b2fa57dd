"""A real kube-apiserver, and kubectl to talk to it."""

import json
import subprocess

import yaml

from tests.lab import programs
from tests.lab.etcd import start_cluster
from tunnel.demo.pki import Authority

START_SECONDS = 90  # an API server needs about 5 s of a processor


def write_kubeconfig(path, authority: Authority, server, user="admin", group="system:masters"):
    certificate, key = authority.issue(path.stem + "-" + user, organization=group)
    credentials = {"client-certificate": str(certificate), "client-key": str(key)}
    cluster = {"server": server, "certificate-authority": str(authority.certificate)}
    config = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": credentials}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    path.write_text(yaml.safe_dump(config))
    return path


class Kubectl:
    """Call it with kubectl's arguments, and the options of `Host.run`."""

    def __init__(self, host, kubeconfig):
        self.host = host
        self.command = [programs.find("kubectl"), f"--kubeconfig={kubeconfig}"]
        self.env = {"HOME": str(host.folder)}  # for its cache

    def __call__(self, *arguments, **options):
        return self.host.run(*self.command, *arguments, env=self.env, **options)

    def start(self, *arguments):
        """Its output goes to the process's log, and `popen.stdin` is its input."""
        return self.host.start(
            *self.command, *arguments, name="kubectl", env=self.env, stdin=subprocess.PIPE
        )

    def get(self, *arguments):
        """The object as a dict, which is empty if there is none or the request failed."""
        return json.loads(self("get", *arguments, "-o", "json", check=False).stdout or "{}")


class ApiServer:
    """One `authority` vouches for etcd, API servers, kubelets and users alike."""

    def __init__(self, host, authority: Authority, etcd_urls, *flags, port=6443):
        self.host = host
        name = f"apiserver-{host.name}-{port}"
        self.certificate, key = authority.issue(name, host.address, organization="system:masters")
        ca = authority.certificate
        self.argv = [
            programs.find("kube-apiserver"),
            *(f"--secure-port={port}", f"--etcd-servers={','.join(etcd_urls)}"),
            *(f"--etcd-cafile={ca}", f"--etcd-certfile={self.certificate}"),
            *(f"--etcd-keyfile={key}", f"--client-ca-file={ca}"),
            *(f"--tls-cert-file={self.certificate}", f"--tls-private-key-file={key}"),
            f"--kubelet-certificate-authority={ca}",
            *(f"--kubelet-client-certificate={self.certificate}", f"--kubelet-client-key={key}"),
            f"--service-account-key-file={self.certificate}",
            f"--service-account-signing-key-file={key}",
            *("--service-account-issuer=https://lab.test", "--authorization-mode=RBAC"),
            "--service-cluster-ip-range=10.96.0.0/24",
            *("--advertise-address=192.0.2.1", "--endpoint-reconciler-type=none"),  # never dialled
            "--disable-admission-plugins=ServiceAccount",  # no controller makes the accounts
            *flags,
        ]
        server = f"https://127.0.0.1:{port}"
        kubeconfig = write_kubeconfig(host.folder / f"{name}.conf", authority, server)
        self.kubectl = Kubectl(host, kubeconfig)
        self.start()

    def start(self):
        self.process = self.host.start(*self.argv)

    def wait_until_ready(self):
        def ready():
            answer = self.kubectl("get", "--raw=/readyz", "--request-timeout=5s", check=False)
            return answer.returncode == 0

        self.process.wait_for_log("Serving securely", START_SECONDS)
        self.process.wait_for(ready, "readiness", START_SECONDS)
        return self


def start_lone_apiserver(lab, *flags) -> ApiServer:
    """An API server and its etcd on one unplugged host, ready for `.kubectl(...)`."""
    host = lab.unplugged_host("apiserver")
    authority = Authority(host.folder / "pki")
    (etcd,) = start_cluster([host], {host.name: "https://127.0.0.1:2380"}, authority=authority)
    return ApiServer(host, authority, [etcd.url], *flags).wait_until_ready()
