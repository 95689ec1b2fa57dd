"""Container images made from programs on this machine, since the lab can pull none."""

import hashlib
import io
import json
import platform
import re
import subprocess
import tarfile
from pathlib import Path

from tests.lab import programs

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())


def write_image(archive: Path, tags, *names) -> Path:
    """An archive for `ctr images import`: busybox, and the named programs with their libraries."""
    layer = _layer(names)
    config = {
        "os": "linux",
        "architecture": ARCHITECTURE,
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "3600"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": list(tags), "Layers": ["layer.tar"]}]
    files = {
        "layer.tar": layer,
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    with tarfile.open(archive, "w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return archive


def _layer(names) -> bytes:
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as tar:
        for name in ("busybox", *names):
            tar.add(programs.find(name), f"bin/{name}")
        for library in {each for name in names for each in _libraries(programs.find(name))}:
            tar.add(library)
        applets = subprocess.check_output([programs.find("busybox"), "--list"], text=True)
        for applet in set(applets.split()) - {"busybox"}:
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    return layer.getvalue()


def _libraries(program):
    listed = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    return re.findall(r"(/\S+) \(0x", listed)
