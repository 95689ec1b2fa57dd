"""systemd accepts the units, and rates them as well confined."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.lab import programs

UNITS = sorted(Path("configs/systemd").glob("*.service"))
each_unit = pytest.mark.parametrize("unit", UNITS, ids=lambda path: path.name)


def analyze(*arguments):
    command = [programs.find("systemd-analyze"), *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def verify(unit_name, text, root):
    """Verify in a root that holds only the unit and what an installation gives it."""
    for program in ("usr/local/bin/tunnel", "bin/kill"):
        (root / program).parent.mkdir(parents=True)
        shutil.copy("/bin/true", root / program)
    units = root / "etc/systemd/system"
    units.mkdir(parents=True)
    (units / "sysinit.target").write_text("[Unit]\nDefaultDependencies=no\n")
    (units / unit_name).write_text(text)
    done = analyze("verify", "--man=no", f"--root={root}", unit_name)
    return done.returncode, done.stdout


@each_unit
def test_a_unit_verifies_without_a_warning(unit, tmp_path):
    assert verify(unit.name, unit.read_text(), tmp_path) == (0, "")


def test_verification_notices_a_misspelt_directive(tmp_path):
    text = UNITS[0].read_text().replace("ProtectHome", "ProtectHom")
    assert "ProtectHom" in verify(UNITS[0].name, text, tmp_path)[1]


@each_unit
def test_a_unit_is_exposed_less_than_two_in_ten(unit):
    done = analyze("security", "--offline=yes", "--threshold=19", unit)
    assert done.returncode == 0, done.stdout
