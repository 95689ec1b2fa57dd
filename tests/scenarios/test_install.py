"""Installed outside the checkout, with nothing but its declared dependencies, the demo runs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import programs

CHECKOUT = Path(__file__).parents[2]

pytestmark = pytest.mark.installs


def from_wheel(folder):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT]
    subprocess.run(build, check=True)
    return next(folder.glob("*.whl"))


def from_git(_):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_the_demo_runs_when_installed(tmp_path, source):
    venv, pins = tmp_path / "venv", tmp_path / "pins.txt"
    lock = (CHECKOUT / "requirements.lock").read_text()
    pins.write_text("\n".join(re.findall(r"^(\w.*?) \\$", lock, re.MULTILINE)))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    install = ["install", "--quiet", "--no-compile", "--constraint", pins, source(tmp_path)]
    subprocess.run([*pip, *install], check=True, cwd=tmp_path)

    env = {**os.environ, "PATH": programs.path("etcd", "ip", "nft"), "PYTHONPATH": ""}
    output = subprocess.check_output([venv / "bin/tunnel", "demo", "--json"], cwd=tmp_path, env=env)

    report = json.loads(output)
    assert report["service"] == "etcd"
    assert report["outcome"]["read"] == report["outcome"]["written"]
