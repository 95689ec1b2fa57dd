"""The Kubernetes manifests hold valid settings, and a real API server accepts them."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.lab.kube_api import start_lone_apiserver
from tunnel.config.kind import KINDS
from tunnel.config.load import load_settings

MANIFESTS = Path("configs/kubernetes").absolute()


def documents(kind):
    return list(yaml.safe_load_all((MANIFESTS / f"{kind}.yaml").read_text()))


def pod_spec(kind):
    return documents(kind)[-1]["spec"]["template"]["spec"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_pods_settings_load_and_its_probes_use_them(kind, tmp_path):
    [container] = pod_spec(kind)["containers"]
    config = tmp_path / "config.yaml"
    config.write_text(documents(kind)[0].get("data", {}).get(f"{kind}.yaml", "join: TOKEN"))
    variables = {each["name"]: each.get("value", "") for each in container["env"]}
    metrics = load_settings(KINDS[kind], config, variables, {}).metrics
    for probe in (container["livenessProbe"]["httpGet"], container["readinessProbe"]["httpGet"]):
        assert (probe["host"], probe["port"]) == (metrics.host, metrics.port)
    assert container["securityContext"]["readOnlyRootFilesystem"]


@pytest.mark.heavy
def test_the_api_server_accepts_the_manifests_and_their_pods(lab):
    kubectl = start_lone_apiserver(lab).kubectl
    strictly = ("--validate=strict", "--warnings-as-errors")
    kubectl("apply", *strictly, "-f", MANIFESTS / "namespace.yaml")
    kubectl("apply", *strictly, "-f", MANIFESTS)
    assert len(kubectl.get("-n", "tunnel", "deployments,daemonsets")["items"]) == 2

    kubectl("label", "namespace", "tunnel", "pod-security.kubernetes.io/warn=restricted")
    for kind in KINDS:
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": kind},
            "spec": pod_spec(kind),
        }
        warning = kubectl("create", "-n", "tunnel", "-f", "-", input=json.dumps(pod)).stderr
        broken = set(re.findall(r"(?:: |\), )([^():]+) \(", warning))
        assert broken == {"host namespaces", "restricted volume types", "probe or lifecycle host"}
