"""Measurements as they are kept in results/, one file for each run of a row."""

import datetime
import importlib.metadata
import json
import os
import platform
import re
import ssl
import statistics
import subprocess
from pathlib import Path

import msgspec

from tests.lab import programs
from tunnel import __version__

FOLDER = Path(__file__).with_name("results")


class Result(msgspec.Struct, frozen=True):
    row: str
    quick: bool
    machine: str
    labels: tuple[str, ...]
    trials: dict[str, list[tuple[float, ...]]]  # by peer; a value for each label
    failures: dict[str, str]  # by peer

    def values(self, figure: int) -> dict[str, list[float]]:
        """By peer. A peer that failed even once has none, so that it cannot pass on the rest."""
        return {
            peer: [trial[figure] for trial in trials]
            for peer, trials in self.trials.items()
            if trials and peer not in self.failures
        }

    def medians(self, figure: int) -> dict[str, float]:
        return {peer: statistics.median(each) for peer, each in self.values(figure).items()}


def save(result: Result) -> None:
    FOLDER.mkdir(exist_ok=True)
    name = f"{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%f}-{result.row}.json"
    (FOLDER / name).write_text(json.dumps(msgspec.to_builtins(result)))  # keeps infinities


def newest_first() -> list[Result]:
    files = sorted(FOLDER.glob("*.json"), reverse=True)
    return [msgspec.convert(json.loads(file.read_text()), Result) for file in files]


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    congestion = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"Linux {platform.release().partition('-')[0]} with {congestion} as TCP's default; "
        f"tunnel {__version__} on Python {platform.python_version()}, "
        f"OpenSSL {ssl.OPENSSL_VERSION.split()[1]} "
        f"and aioquic {importlib.metadata.version('aioquic')}"
    )


def describe_peers() -> str:
    def version(name: str, flag: str) -> str:
        done = subprocess.run([programs.find(name), flag], capture_output=True, text=True)
        return re.findall(r"\d+\.[\d.p]+", done.stdout + done.stderr)[0]

    return (
        f"OpenSSH {version('ssh', '-V')}, wireguard-go {version('wireguard-go', '--version')} "
        f"and etcd {version('etcd', '--version')}"
    )
