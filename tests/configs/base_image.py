"""The files of a base image, taken from this machine, so that a build needs no image registry."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.lab import programs
from tests.lab.packages import Unavailable

# What a manylinux wheel may expect of the system, beyond what Python itself links.
WHEEL_LIBRARIES = ("libgcc_s.so.1", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1")
LEFT_OUT = ("site-packages", "test", "idlelib", "tkinter", "_tkinter*", "config-3*", "*.opt-?.pyc")


def lay_out_base(root: Path) -> None:
    """This Python with its libraries, and busybox."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    shutil.copytree(library, inside(root, library), ignore=shutil.ignore_patterns(*LEFT_OUT))
    linked = subprocess.check_output(
        ["ldd", python, *inside(root, library).glob("lib-dynload/*.so")], text=True
    )
    files = {python, *map(Path, re.findall(r"(/\S+) \(0x", linked))}
    libc = next(file for file in files if file.name == "libc.so.6")
    files |= {libc.with_name(name) for name in WHEEL_LIBRARIES}
    files |= set(Path("/usr/share/python-wheels").glob("*.whl"))  # Debian's ensurepip
    for file in files:
        shutil.copy(file, inside(root, file))
    busybox = shutil.copy(programs.find("busybox"), inside(root, Path("/bin/busybox")))
    for name in subprocess.check_output([busybox, "--list"], text=True).split():
        if name != "busybox":
            (root / "bin" / name).symlink_to("busybox")
    (root / "bin/python3").symlink_to(python)
    for folder in ("dev", "proc", "sys", "tmp"):
        (root / folder).mkdir(exist_ok=True)
    (root / "tmp").chmod(0o1777)


def locked_wheels() -> Path:
    """A folder with every package of the lock, which stands in for the package index."""
    folder = programs.CACHE / "wheels"
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--require-hashes"]
    download += ["-r", "requirements.lock", "--dest", folder, "--find-links", folder]
    for source in (["--no-index"], []):
        done = subprocess.run([*download, *source], capture_output=True, text=True)
        if not done.returncode:
            return folder
    raise Unavailable(f"cannot download the lock's packages: {done.stderr[-300:]}")


def inside(root: Path, path: Path) -> Path:
    placed = root / path.relative_to("/")
    placed.parent.mkdir(parents=True, exist_ok=True)
    return placed
