"""`tunnel demo` makes the most of the machine that it finds, and says what that was."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.lab import programs
from tunnel.demo.daemons import TUNNEL

pytestmark = pytest.mark.usefixtures("lab_is_possible")

SHELL_TOOLS = "sh cat env rm sleep unshare nsenter prlimit setpriv true".split()  # noqa: SIM905


@pytest.fixture
def lab_is_possible(lab):
    return lab.internet


def demo(tmp_path, *arguments, etcd=True, under=()):
    folder = tmp_path / "bin"
    folder.mkdir()
    tools = [*map(shutil.which, SHELL_TOOLS), programs.find("ip"), programs.find("nft")]
    for tool in [*tools, *([programs.find("etcd")] if etcd else [])]:
        (folder / Path(tool).name).symlink_to(tool)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    env = {**os.environ, "PATH": str(folder), "TMPDIR": str(scratch)}
    command = [*under, *TUNNEL, "demo", *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert not list(scratch.iterdir())
    folders = [each.info["cwd"] or "" for each in psutil.process_iter(["cwd"])]
    assert not [each for each in folders if each.startswith(str(scratch))]
    return done


def test_a_user_without_privileges_gets_etcd_behind_real_nat(tmp_path):
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    report = json.loads(demo(tmp_path, "--json", under=as_user).stdout)
    assert (report["network"], report["service"]) == ("nat", "etcd")
    assert {node["private_address"] for node in report["nodes"]} == {"192.168.1.10"}
    assert len({node["public_address"] for node in report["nodes"]}) == 3
    assert report["outcome"]["read"] == report["outcome"]["written"]


def test_where_namespaces_are_refused_it_runs_on_loopback_and_says_so(tmp_path, loopback):
    # Root with no capabilities, as in a default container.
    contained = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    output = demo(tmp_path, under=contained).stdout
    assert "Operation not permitted" in output and "on loopback" in output
    assert "median put through a" in output


def test_without_etcd_it_carries_a_built_in_service_and_says_so(tmp_path):
    output = demo(tmp_path, etcd=False).stdout
    assert "no etcd" in output and "behind a real NAT" in output
    assert "median echo from a to c" in output
